"""Gets an adapter's two files from wherever they are. Whatever else lies there, such as a merged model, is left."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from oarlock_workers.adapters.records import CONFIG_FILE, WEIGHTS_FILE, AdapterError
from oarlock_workers.models import ModelError, hub_errors, hub_token, split_hub_uri
from oarlock_workers.storage import Location, ObjectNotFound

_ROLE = "MODEL"
_FILES = (CONFIG_FILE, WEIGHTS_FILE)


@dataclass(frozen=True)
class Source:
    folder: Path
    address: str | None
    """For the lineage. A repository's is pinned to its commit; a local path says nothing to others."""


@contextmanager
def fetched(source: str | os.PathLike[str]) -> Iterator[Source]:
    """`source` is a folder, `hf://ORG/REPO[/FOLDER][@REVISION]` or `s3://BUCKET/PREFIX`."""
    if not isinstance(source, str) or not re.match(r"\w+://", source):
        yield Source(Path(source), None)
        return
    with tempfile.TemporaryDirectory(prefix="oarlock-adapter-") as scratch:
        yield (_from_hub if source.startswith("hf://") else _from_storage)(source, Path(scratch))


def _from_hub(uri: str, scratch: Path) -> Source:
    from huggingface_hub import snapshot_download

    path, revision = split_hub_uri(uri)
    parts = path.strip("/").split("/")
    repository, inner = "/".join(parts[:2]), parts[2:]
    if ".." in parts:
        raise AdapterError(f"{uri} must not contain '..'")
    wanted = ["/".join((*inner, name)) for name in _FILES]
    try:
        with hub_errors(uri):
            token = hub_token(_ROLE)
            root = snapshot_download(
                repository, revision=revision, token=token, cache_dir=scratch, allow_patterns=wanted
            )
    except ModelError as error:
        raise AdapterError(str(error)) from None
    folder = Path(root, *inner)
    _check_found(uri, folder)
    return Source(folder, f"hf://{'/'.join(parts)}@{Path(root).name}")


def _from_storage(uri: str, scratch: Path) -> Source:
    location = Location(uri, role=_ROLE)
    for name in _FILES:
        try:
            location.download(name, scratch / name)
        except ObjectNotFound:
            break
    _check_found(uri, scratch)
    return Source(scratch, uri)


def _check_found(uri: str, folder: Path) -> None:
    if not (folder / CONFIG_FILE).is_file():
        raise AdapterError(f"{uri} has no {CONFIG_FILE}, so it is not an adapter that PEFT saved")
    if not (folder / WEIGHTS_FILE).is_file():
        raise AdapterError(f"{uri} has no {WEIGHTS_FILE}; a pickle such as adapter_model.bin is never loaded")
