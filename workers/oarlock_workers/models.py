"""Turns the address of a model or an adapter into a local folder. Pickled weights are never fetched."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from oarlock_workers.storage import Location, StorageError

_WANTED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# Repositories often carry the same weights again for other runtimes, and a trainer's checkpoints.
_UNWANTED = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "runs/*", "checkpoint-*/*"]


class ModelError(Exception):
    """The model can't be fetched. The message names the cause."""


def fetch_model(
    uri: str, cache: Path | None = None, *, role: str = "MODEL", env: Mapping[str, str] = os.environ
) -> Path:
    """The folder of `hf://org/repo[@revision]`, `s3://bucket/prefix` or a path, downloaded into `cache` if need be.

    A path is used in place. Without `cache`, downloads go where Hugging Face keeps its own.
    """
    if uri.startswith("hf://"):
        folder = _fetch_from_hub(uri, cache, hub_token(role, env))
    else:
        folder = _fetch_from_storage(uri, cache, role, env)
    if not any(folder.glob("*.safetensors")):
        raise _no_weights(uri)
    return folder


def commit_of(uri: str, *, role: str = "MODEL", env: Mapping[str, str] = os.environ) -> str:
    """The commit that an hf:// address stands for now."""
    from huggingface_hub import HfApi

    repository, revision = split_hub_uri(uri)
    with hub_errors(uri):
        info = HfApi(token=hub_token(role, env)).model_info(repository, revision=revision, timeout=30)
    if not any(file.rfilename.endswith(".safetensors") for file in info.siblings or ()):
        raise _no_weights(uri)
    return str(info.sha)


def version_of(uri: str, *, role: str = "MODEL", env: Mapping[str, str] = os.environ) -> str:
    """A text that changes whenever the files at an hf:// or s3:// address do. A commit is taken at its word."""
    if uri.startswith("hf://"):
        repository, revision = split_hub_uri(uri)
        return uri if is_commit(revision) else f"hf://{repository}@{commit_of(uri, role=role, env=env)}"
    try:
        versions = Location(uri, role=role, environ=env).versions()
    except StorageError as error:
        raise ModelError(str(error)) from None
    return json.dumps([uri, {key: tag for key, tag in versions.items() if _is_wanted(key)}], sort_keys=True)


def is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def hub_token(role: str, env: Mapping[str, str] = os.environ) -> str | None:
    """The token from the role's Secret. None leaves it to the client's own HF_TOKEN."""
    return env.get(f"OARLOCK_{role}_HF_TOKEN", "").strip() or None


def split_hub_uri(uri: str) -> tuple[str, str | None]:
    repository, _, revision = uri.removeprefix("hf://").partition("@")
    return repository, revision or None


@contextmanager
def hub_errors(uri: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(f"{uri} is gated: accept its terms on Hugging Face and give a token") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{uri}: the repository has no such revision") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"{uri} was not found on Hugging Face; a private repository needs a token") from None
    except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
        cause = " ".join(str(error.__cause__ or error).split())
        raise ModelError(f"can't download {uri}: {cause or type(error).__name__}") from error


def _fetch_from_hub(uri: str, cache: Path | None, token: str | None) -> Path:
    from huggingface_hub import snapshot_download

    repository, revision = split_hub_uri(uri)
    with hub_errors(uri):
        return Path(
            snapshot_download(
                repository,
                revision=revision,
                token=token,
                cache_dir=cache,
                allow_patterns=_WANTED,
                ignore_patterns=_UNWANTED,
            )
        )


def _fetch_from_storage(uri: str, cache: Path | None, role: str, env: Mapping[str, str]) -> Path:
    try:
        location = Location(uri, role=role, environ=env)
        if location.path is not None:
            if not location.path.is_dir():
                raise ModelError(f"{uri} is not a folder")
            return location.path
        root = cache or Path(env.get("HF_HOME", "~/.cache/huggingface")).expanduser()
        folder = root / "s3" / uri.removeprefix("s3://")
        keys = [key for key in location.keys() if _is_wanted(key)]  # noqa: SIM118
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda key: location.download(key, folder / key), keys))
    except StorageError as error:
        raise ModelError(str(error)) from None
    return folder


def _is_wanted(key: str) -> bool:
    return any(fnmatch(key, each) for each in _WANTED) and not any(fnmatch(key, each) for each in _UNWANTED)


def _no_weights(uri: str) -> ModelError:
    return ModelError(f"{uri} holds no .safetensors weights (pickled .bin and .pt weights are not loaded)")
