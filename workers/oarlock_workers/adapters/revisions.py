"""Immutable revisions, named by content: a digest covers a manifest, and the manifest covers the files."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from oarlock_workers.adapters.peft_folder import CheckedAdapter
from oarlock_workers.adapters.records import (
    CONFIG_FILE,
    DIGEST_PATTERN,
    SHORT_DIGEST,
    WEIGHTS_FILE,
    AdapterError,
    CorruptRevision,
    FileDigest,
    Manifest,
    UnknownAdapter,
)
from oarlock_workers.storage import Location, ObjectNotFound

_MANIFEST_FILE = "manifest.json"


def upload(location: Location, adapter: CheckedAdapter) -> str:
    """Files that exist already are written again, which mends a damaged copy."""
    weights = _digest_of(adapter.weights)
    config = FileDigest(sha256=hashlib.sha256(adapter.config).hexdigest(), size=len(adapter.config))
    manifest = Manifest.model_validate({"files": {CONFIG_FILE: config, WEIGHTS_FILE: weights}}).encode()
    revision = hashlib.sha256(manifest).hexdigest()
    location.write(_key(revision, WEIGHTS_FILE), adapter.weights)
    if _digest_of(adapter.weights) != weights:
        raise AdapterError(f"{adapter.weights} changed while it was being published")
    location.write(_key(revision, CONFIG_FILE), adapter.config)
    location.write(_key(revision, _MANIFEST_FILE), manifest)
    return revision


def read_manifest(location: Location, revision: str) -> Manifest:
    if not re.fullmatch(DIGEST_PATTERN, revision):
        raise UnknownAdapter(f"{revision[:80]!r} is not a digest")
    try:
        data = location.read(_key(revision, _MANIFEST_FILE))
    except ObjectNotFound:
        raise _corrupt(revision, "it is missing from the storage") from None
    if hashlib.sha256(data).hexdigest() != revision:
        raise _corrupt(revision, f"{_MANIFEST_FILE} doesn't match the digest")
    return Manifest.model_validate_json(data)


def download(location: Location, revision: str, folder: Path) -> None:
    """`folder` must not exist, and appears only once it is whole and verified."""
    manifest = read_manifest(location, revision)
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".download-", dir=folder.parent))
    try:
        for name, expected in manifest.files.items():
            try:
                if location.size(_key(revision, name)) != expected.size:
                    raise _corrupt(revision, f"{name} has the wrong size")
                location.download(_key(revision, name), staging / name)
            except ObjectNotFound:
                raise _corrupt(revision, f"{name} is missing") from None
            if _digest_of(staging / name) != expected:
                raise _corrupt(revision, f"{name} doesn't match its digest")
        staging.chmod(0o755)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _digest_of(path: Path) -> FileDigest:
    with path.open("rb") as file:
        return FileDigest(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=os.fstat(file.fileno()).st_size)


def _corrupt(revision: str, cause: str) -> CorruptRevision:
    return CorruptRevision(f"revision {revision[:SHORT_DIGEST]} is corrupt: {cause}")


def _key(revision: str, name: str) -> str:
    return f"revisions/{revision[:3]}/{revision}/{name}"
