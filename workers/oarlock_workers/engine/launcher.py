"""Runs vLLM and, if it fails, leaves the cause as the container's termination message.

vLLM's last lines only say "see root cause above", and Kubernetes keeps too little of the log to reach it. This file is
copied into the pod and runs on the vLLM image's Python, so it imports nothing but the standard library.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_ERROR_LINE = re.compile(r"(?:^|[\])] )((?:[\w.]*(?:Error|Exception)|[\w .]+: error): .+)")
_EXPLANATION = re.compile(r"(?:^|[\])] ) +(?:Value error|Assertion failed), (.+?)(?: \[type=.*)?$")
_ONLY_A_CONSEQUENCE = re.compile(r"root cause|EngineDeadError|Engine ?[Cc]ore initialization failed")
_RECENT_SECONDS = 60
_MAX_LINE_BYTES = 1 << 16


def error_in(line: str) -> str | None:
    line = re.sub(r"\x1b\[[0-9;]*m", "", line).rstrip()
    found = _EXPLANATION.search(line) or _ERROR_LINE.search(line)
    return found[1][:1000] if found and not _ONLY_A_CONSEQUENCE.search(line) else None


def run(command: list[str], message_file: Path) -> int:
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os.kill(child.pid, received))
    errors: collections.deque[tuple[float, str]] = collections.deque(maxlen=1)

    def copy_output() -> None:
        while child.stdout and (line := child.stdout.readline(_MAX_LINE_BYTES)):
            os.write(sys.stdout.fileno(), line)
            if (b"rror" in line or b"Exception" in line or b"failed" in line) and (
                error := error_in(line[:4096].decode(errors="replace"))
            ):
                errors.append((time.monotonic(), error))

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    while (ended := os.wait())[0] != child.pid:  # As process 1, this also collects orphans.
        pass
    copier.join(2)  # A worker that outlives vLLM keeps the pipe open.
    code = os.waitstatus_to_exitcode(ended[1])
    if code < 0:
        cause = f"vLLM was ended by {signal.Signals(-code).name}"
    else:
        cause = next((error for at, error in errors if code and time.monotonic() - at < _RECENT_SECONDS), "")
    with contextlib.suppress(OSError):
        message_file.write_text(cause)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(run(sys.argv[1:], Path("/dev/termination-log")))
