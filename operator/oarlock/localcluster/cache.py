"""Downloads and builds, kept outside the checkout and shared by every cluster of this user."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock.localcluster.commands import step
from oarlock.localcluster.paths import cache_root


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other threads and processes out. The kernel drops the lock when its holder dies."""
    folder = cache_root() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name: str, key: str, title: str, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills for `key`. An interrupted build is never used: it starts again."""
    folder = cache_root() / f"{name}-{key}"
    complete = folder / ".complete"
    if not complete.exists():
        with locked(name):
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                with step(title):
                    build(folder)
                complete.touch()
    return folder
