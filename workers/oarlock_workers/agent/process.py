"""One rank's process and whatever it starts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from .protocol import MAX_MESSAGE_CHARACTERS

_TAIL_LINES = 20
_LINE_BYTES = 1 << 16
_writing = threading.Lock()


class Process:
    def __init__(self, argv: Sequence[str], environment: Mapping[str, str], prefix: str) -> None:
        self._child = subprocess.Popen(
            argv,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._child.pid
        self._outputs = [
            _Output(source, target.buffer, prefix.encode())
            for source, target in ((self._child.stderr, sys.stderr), (self._child.stdout, sys.stdout))
            if source
        ]

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def ended(self, exit_code: int) -> None:
        """Clears up after the process was reaped: its children would hold on to the GPU."""
        self._child.returncode = exit_code
        self.signal(signal.SIGKILL)

    def last_lines(self) -> str:
        """Waits briefly for output still in the pipes. Errors are on stderr, unless a script redirected that."""
        for output in self._outputs:
            output.thread.join(0.5)
        tails = [b"".join(output.tail.copy()).decode(errors="replace").strip() for output in self._outputs]
        return next(filter(None, tails), "")[-MAX_MESSAGE_CHARACTERS:]

    def family(self) -> Iterator[int]:
        pending = [self.pid]
        while pending:
            pid = pending.pop()
            yield pid
            pending += children(pid)


class _Output:
    """Copies a pipe to the pod's log on a thread, so that a slow log never stalls the agent."""

    def __init__(self, source: IO[bytes], target: IO[bytes], prefix: bytes) -> None:
        self.tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self.thread = threading.Thread(target=self._copy, args=(source, target, prefix), daemon=True)
        self.thread.start()

    def _copy(self, source: IO[bytes], target: IO[bytes], prefix: bytes) -> None:
        unfinished = b""
        with source:
            while True:
                chunk = os.read(source.fileno(), _LINE_BYTES)
                # This also splits at the carriage returns of progress bars, which would otherwise be held back.
                lines = (unfinished + chunk).splitlines(keepends=True)
                whole = not chunk or chunk.endswith((b"\n", b"\r")) or len(lines[-1]) >= _LINE_BYTES
                unfinished = b"" if whole else lines.pop()
                self.tail.extend(line for line in lines if b"frame #" not in line)  # torch's C++ stacks bury the error
                with _writing, contextlib.suppress(OSError, ValueError):
                    target.write(b"".join(prefix + line for line in lines))
                    target.flush()
                if not chunk:
                    return


def reap() -> Iterator[tuple[int, int]]:
    """Yields each ended child with a shell's exit code. As a container's first process the agent inherits orphans."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            code = os.waitstatus_to_exitcode(status)
            yield pid, code if code >= 0 else 128 - code


def kill_orphans() -> None:
    for pid in children(os.getpid()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def children(pid: int) -> list[int]:
    return [int(child) for child in _read(f"/proc/{pid}/task/{pid}/children").split()]


def is_stopped(pid: int) -> bool:
    return _read(f"/proc/{pid}/stat").rpartition(") ")[2].startswith("T")


def command_line(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/cmdline").split("\0")[:-1]


def oom_kills() -> int:
    """How many of the container's processes the kernel has killed for memory, under either version of cgroups."""
    events = _read("/sys/fs/cgroup/memory.events") or _read("/sys/fs/cgroup/memory/memory.oom_control")
    return next((int(line.split()[1]) for line in events.splitlines() if line.startswith("oom_kill ")), 0)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
