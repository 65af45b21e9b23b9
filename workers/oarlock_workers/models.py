"""Turns the address of a model or an adapter into a local folder. Pickled weights are never fetched."""

from __future__ import annotations

import os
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
        raise ModelError(f"{uri} holds no .safetensors weights (pickled .bin and .pt weights are not loaded)")
    return folder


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
        keys = [key for key in location.keys() if _matches(key, _WANTED) and not _matches(key, _UNWANTED)]  # noqa: SIM118
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda key: location.download(key, folder / key), keys))
    except StorageError as error:
        raise ModelError(str(error)) from None
    return folder


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)
