"""Running programs and waiting on them, with failures that name their cause."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

Command = Sequence[str | Path]


class ClusterError(Exception):
    """The local cluster can't do what was asked. The message is written for the user."""


def run(command: Command, *, input: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """Return the command's output. `env` adds to the caller's environment."""
    try:
        done = subprocess.run(
            command,
            input=input or "",
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(env or {})},
            umask=0o022,  # pods that aren't root read what these commands build
        )
    except FileNotFoundError:
        raise ClusterError(f"{command[0]} is not installed") from None
    if done.returncode:
        raise ClusterError(f"`{quote(command)}` exited with {done.returncode}:\n{tail(done.stdout + done.stderr)}")
    return done.stdout


def quote(command: Command) -> str:
    return shlex.join(map(str, command))


def tail(text: str, lines: int = 25) -> str:
    return "\n".join(text.splitlines()[-lines:])


def wait_until(condition: Callable[[], object], what: str, timeout: float = 180) -> None:
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not condition():
        if time.monotonic() > deadline:
            raise ClusterError(f"gave up after {timeout:.0f} s waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)


@contextmanager
def step(title: str) -> Iterator[None]:
    """Show progress in whole lines, since steps overlap."""
    sys.stderr.write(f"{title} ...\n")
    started = time.monotonic()
    yield
    sys.stderr.write(f"{title}: done in {time.monotonic() - started:.0f} s\n")
