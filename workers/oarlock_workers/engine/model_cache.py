"""Models on a disk that several engine pods share.

An entry is named for exactly what it holds: a repository's commit, or the versions of a prefix's objects. One pod
downloads under a lock while the others wait, and the link that marks the entry as whole is made last. To stay within
its size, the cache drops the entries that were used longest ago, but never one that a pod holds.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oarlock_workers.models import fetch_model, version_of

_FORMAT = "v1"
_HANDOVER_SECONDS = 3600
"""From the download's end until the pod's sidecar holds the entry, with a large image to pull in between."""


class ModelCache:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = root / _FORMAT, max_bytes

    def fetch(self, uri: str) -> Path:
        """The entry, in which `model` is the model's folder and `compiled` is for vLLM's own cache."""
        entry = self._folder / hashlib.sha256(version_of(uri).encode()).hexdigest()[:32]
        self._folder.mkdir(parents=True, exist_ok=True)
        with _locked(entry.with_suffix(".download"), fcntl.LOCK_EX), held(entry):
            if not (entry / "model").exists():
                self._trim()
                (entry / "compiled").mkdir(parents=True, exist_ok=True)
                folder = fetch_model(uri, entry / "files")
                _flush(folder)
                (entry / "model").unlink(missing_ok=True)
                (entry / "model").symlink_to(folder.resolve().relative_to(entry.resolve()))
            os.utime(entry)
            self._trim()
        return entry

    def _trim(self) -> None:
        entries: list[tuple[float, Path, int]] = []
        for entry in self._folder.iterdir():
            with suppress(FileNotFoundError):  # Another pod is trimming too.
                if entry.is_dir():
                    entries.append((entry.stat().st_mtime, entry, _size_of(entry)))
        total = sum(size for _, _, size in entries)
        for _, entry, size in sorted(entries):
            if total <= self._max_bytes:
                return
            with (
                suppress(BlockingIOError, FileNotFoundError),
                _locked(_hold_file(entry), fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                if time.time() - entry.stat().st_mtime >= _HANDOVER_SECONDS:
                    (entry / "model").unlink(missing_ok=True)
                    shutil.rmtree(entry, ignore_errors=True)
                    total -= size


@contextmanager
def held(entry: Path) -> Iterator[None]:
    with _locked(_hold_file(entry), fcntl.LOCK_SH):
        yield


def _hold_file(entry: Path) -> Path:
    return entry.with_suffix(".held")


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    with path.open("a+") as file:
        fcntl.flock(file, how)
        yield


def _flush(folder: Path) -> None:
    """Or a power cut could leave the link, and empty files."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _size_of(folder: Path) -> int:
    return sum(Path(parent, name).lstat().st_size for parent, _, names in os.walk(folder) for name in names)
