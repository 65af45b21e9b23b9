"""Turns what users would type into the command of one rank.

The agent is the launcher, so a `torchrun` in the command, or in a shell script, must not start ranks of its own.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

_PYTHON = re.compile(r"python[0-9.]*")
_SWITCHES = {"--standalone", "-m", "--module", "--no-python", "--run-path", "--virtual-local-rank"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch", "deepspeed"}


class CommandError(Exception):
    pass


@dataclass(frozen=True)
class RankCommand:
    argv: list[str]
    processes: int | None = None  # where torchrun was given a number


def is_python(program: str) -> bool:
    return _PYTHON.fullmatch(PurePath(program).name) is not None


def without_torchrun(argv: Sequence[str]) -> RankCommand:
    if PurePath(argv[0]).name == "torchrun":
        beside = Path(shutil.which(argv[0]) or argv[0]).with_name("python")
        return _script_of(argv[1:], str(beside) if beside.is_absolute() and beside.exists() else sys.executable)
    if is_python(argv[0]) and list(argv[1:3]) == ["-m", "torch.distributed.run"]:
        return _script_of(argv[3:], argv[0])
    return RankCommand(list(argv))


def _script_of(arguments: Sequence[str], python: str) -> RankCommand:
    rest = list(arguments)
    options: dict[str, str] = {}
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).partition("=")
        name = name.replace("_", "-")
        if name == "--":
            break
        options[name] = value if equals or name in _SWITCHES or not rest else rest.pop(0)
    if not rest:
        raise CommandError("torchrun was given no script to run")
    if "--no-python" not in options:
        rest = [python, "-u", *(["-m"] if {"-m", "--module"} & options.keys() else []), *rest]
    count = options.get("--nproc-per-node", "")
    return RankCommand(rest, int(count) if count.isdecimal() else None)


def _launcher_in(argv: Sequence[str]) -> str | None:
    """Names the launcher that a running process is, if it is one that would start ranks."""
    if argv and is_python(argv[0]):
        argv = argv[1:]
        while argv and argv[0] in ("-u", "-B", "-O", "-s"):
            argv = argv[1:]
    if len(argv) < 2:
        return None
    if argv[0] == "-m":
        return argv[1] if argv[1] in _LAUNCHER_MODULES else None
    name = PurePath(argv[0]).name
    return name if name in ("torchrun", "deepspeed") or (name, argv[1]) == ("accelerate", "launch") else None


def misuse_of_launcher(argv: Sequence[str], processes: int, workers: int) -> str | None:
    """Why a process of a rank would make the job train something else than was meant."""
    launcher = _launcher_in(argv)
    if launcher and processes > 1:
        return (
            f"The command runs {launcher}, which would start more ranks inside each rank. Run the script itself, "
            "or set spec.processesPerWorker to 1 to launch the ranks yourself"
        )
    if launcher and workers > 1 and "--standalone" in argv:
        return f"The command runs {launcher} with --standalone, so each worker would train alone"
    return None


def run_as_torchrun() -> None:
    """The `torchrun` that a rank's shell script finds first on its PATH: it becomes that one rank."""
    try:
        command = _script_of(sys.argv[1:], sys.executable)
    except CommandError as error:
        sys.exit(f"oarlock: {error}")
    running = int(os.environ["LOCAL_WORLD_SIZE"])
    if command.processes not in (None, running):
        sys.exit(
            f"oarlock: the script asks torchrun for {command.processes} processes, but each worker runs {running}: "
            f"set spec.processesPerWorker to {command.processes}, or pass --nproc-per-node=$LOCAL_WORLD_SIZE"
        )
    os.execvp(command.argv[0], command.argv)
