"""The files of revisions. A revision is named by its content, and any copy of it serves an engine equally well."""

from __future__ import annotations

import hashlib
import itertools
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from oarlock_workers.adapters.records import (
    CONFIG_FILE,
    DIGEST_PATTERN,
    SHORT_DIGEST,
    WEIGHTS_FILE,
    AdapterError,
    CorruptRevision,
    UnknownAdapter,
)
from oarlock_workers.storage import ObjectNotFound, Objects

_MAX_COPIES_TRIED = 16


@dataclass(frozen=True)
class Stored:
    revision: str
    folders: tuple[str, ...]
    size: int
    """Of the weights."""


def digest_of(config: bytes, weights: Path) -> str:
    """The same as `sha256sum adapter_config.json adapter_model.safetensors | sha256sum`."""
    with weights.open("rb") as file:
        sums = {CONFIG_FILE: hashlib.sha256(config), WEIGHTS_FILE: hashlib.file_digest(file, "sha256")}
    return hashlib.sha256("".join(f"{each.hexdigest()}  {name}\n" for name, each in sums.items()).encode()).hexdigest()


def upload(objects: Objects, revision: str, copy: str, config: bytes, weights: Path) -> None:
    """The weights go last, so a copy that has them is whole."""
    objects.write(f"{_folder(revision)}/{copy}/{CONFIG_FILE}", config)
    objects.write(f"{_folder(revision)}/{copy}/{WEIGHTS_FILE}", weights)
    if digest_of(config, weights) != revision:
        raise AdapterError(f"{weights} changed while it was being published")


def remove(objects: Objects, revision: str, copy: str) -> int:
    folder = f"{_folder(revision)}/{copy}"
    size = sum(found.size for found in objects.walk(folder))
    objects.delete_folder(folder)
    objects.drop_if_empty(_folder(revision))
    return size


def find(objects: Objects, revision: str) -> Stored:
    if not re.fullmatch(DIGEST_PATTERN, revision):
        raise UnknownAdapter(f"{revision[:80]!r} is not a digest")
    whole = (found for found in objects.walk(_folder(revision)) if found.key.endswith(f"/{WEIGHTS_FILE}"))
    copies = list(itertools.islice(whole, _MAX_COPIES_TRIED))
    if not copies:
        objects.read("catalog.json")  # A volume that is gone looks empty too, and that is an outage.
        raise _corrupt(revision, "its weights are missing from the storage")
    return Stored(revision, tuple(each.key.rpartition("/")[0] for each in copies), max(each.size for each in copies))


def download(objects: Objects, stored: Stored, folder: Path) -> None:
    """`folder` must not exist, and appears only once it is whole and verified."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".download-", dir=folder.parent))
    try:
        if not any(_fetch(objects, stored.revision, copy, staging) for copy in stored.folders):
            # Those copies may have been collected meanwhile, in favour of a newer one.
            newer = (copy for copy in find(objects, stored.revision).folders if copy not in stored.folders)
            if not any(_fetch(objects, stored.revision, copy, staging) for copy in newer):
                raise _corrupt(stored.revision, "what is stored doesn't match its digest")
        staging.chmod(0o755)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _fetch(objects: Objects, revision: str, copy: str, folder: Path) -> bool:
    try:
        config = objects.read(f"{copy}/{CONFIG_FILE}")
        objects.download(f"{copy}/{WEIGHTS_FILE}", folder / WEIGHTS_FILE)
    except ObjectNotFound:
        return False
    (folder / CONFIG_FILE).write_bytes(config)
    return digest_of(config, folder / WEIGHTS_FILE) == revision


def _corrupt(revision: str, cause: str) -> CorruptRevision:
    return CorruptRevision(f"revision {revision[:SHORT_DIGEST]} is corrupt: {cause}")


def _folder(revision: str) -> str:
    return f"revisions/{revision[:3]}/{revision}"
