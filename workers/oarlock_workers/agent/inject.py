"""Copies the agent into a volume of the user's pod. An init container runs this from the operator's image."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from .protocol import INVALID_COMMAND

# Without `site` the agent can't be affected by the image's packages, an older oarlock among them.
_START = f"""\
for python in python python3; do
  command -v $python >/dev/null && $python -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' &&
    exec $python -S "${{0%/*}}/agent.py" "$@"
done
echo 'The image has no python or python3 of version 3.9 or later on its PATH' >&2
exit {INVALID_COMMAND}
"""
_AGENT = f"""\
import sys

if sys.version_info < (3, 9):
    sys.stderr.write("The image's Python is older than 3.9\\n")
    sys.exit({INVALID_COMMAND})
from oarlock_workers.agent.main import main

main()
"""


def inject(home: Path) -> None:
    package = home / "oarlock_workers"
    (package / "agent").mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").touch()
    for module in Path(__file__).parent.glob("*.py"):
        shutil.copyfile(module, package / "agent" / module.name)
    (home / "agent.py").write_text(_AGENT)
    (home / "start").write_text(_START)


if __name__ == "__main__":
    inject(Path(sys.argv[1]))
