"""One way to reach a folder on a volume or a prefix in S3.

Controllers hand a location to a pod under a role, such as CATALOG: `OARLOCK_<ROLE>_URI` holds a mounted path or an
`s3://` address, and the keys of its Secret arrive as `OARLOCK_<ROLE>_AWS_*`. One pod can so use buckets with different
credentials. Credentials are never guessed: without any, opening fails instead of probing a metadata service.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError
from obstore.store import LocalStore, S3Store

# Set by the platform when a service account stands for a cloud identity; obstore acts on them itself.
_WORKLOAD_IDENTITY = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
_CHUNK_BYTES = 1 << 20


class StorageError(Exception):
    """The storage can't be reached, refuses, or is wrongly named. The message says which."""


class ObjectNotFound(StorageError):
    pass


class Found(NamedTuple):
    key: str
    size: int
    modified: datetime
    version: str
    """Changes when the object does."""


class Objects(Protocol):
    """What an adapter catalog needs of a `Location`, and so what a tunnel to one has to carry."""

    uri: str

    def read(self, key: str) -> bytes: ...
    def download(self, key: str, target: Path) -> None: ...
    def write(self, key: str, data: bytes | Path) -> None: ...
    def create(self, key: str, data: bytes) -> bool: ...
    def delete(self, key: str) -> None: ...
    def delete_folder(self, folder: str) -> None: ...
    def drop_if_empty(self, folder: str) -> None: ...
    def walk(self, folder: str) -> Iterator[Found]: ...


class Location:
    """Objects under one root. Writes are atomic: a reader sees a whole object or none. Calls block."""

    def __init__(self, uri: str, *, role: str = "", environ: Mapping[str, str] = os.environ) -> None:
        self.uri = uri.rstrip("/") or uri
        self.path: Path | None = None
        """The folder, where the location is on a volume."""
        self._store: LocalStore | S3Store
        if uri.startswith("s3://"):
            with self._errors(""):
                self._store, self._prefix = _open_s3(self.uri, _aws_settings(role, environ)), ""
        elif not uri or "://" in uri.removeprefix("file://"):
            raise StorageError(f"{uri!r} is neither a path nor an s3:// address")
        else:
            # Rooted at / so that a reader can open a folder that doesn't exist yet.
            self.path = Path(uri.removeprefix("file://")).resolve()
            self._store, self._prefix = LocalStore(), f"{self.path}/".lstrip("/")

    @classmethod
    def from_env(cls, role: str, environ: Mapping[str, str] = os.environ) -> Location | None:
        """The location that the controller gave this pod under `role`, if any."""
        uri = environ.get(f"OARLOCK_{role}_URI")
        return cls(uri, role=role, environ=environ) if uri else None

    def read(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        with self._errors(key):
            if end is not None:
                return bytes(self._store.get_range(self._key(key), start=start, end=end)) if end > start else b""
            return bytes(self._store.get(self._key(key)).bytes())[start:]

    def stream(self, key: str) -> Iterator[bytes]:
        with self._errors(key):
            for chunk in self._store.get(self._key(key)).stream(_CHUNK_BYTES):
                yield bytes(chunk)

    def size(self, key: str) -> int:
        with self._errors(key):
            return self._store.head(self._key(key))["size"]

    def download(self, key: str, target: Path) -> None:
        save(self.stream(key), target)

    def write(self, key: str, data: bytes | memoryview | Path) -> None:
        with self._writing(key):
            self._store.put(self._key(key), data)

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is free. Of several writers that race, exactly one gets True."""
        with self._writing(key):
            try:
                self._store.put(self._key(key), data, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def delete(self, key: str) -> None:
        with suppress(ObjectNotFound), self._errors(key):
            self._store.delete(self._key(key))

    def delete_folder(self, folder: str) -> None:
        """With all that is in it, including what killed writers left half written on a volume."""
        if self.path is None:
            for key in [*self.keys(folder)]:
                self.delete(key)
            return
        with suppress(ObjectNotFound), self._errors(folder):
            shutil.rmtree(Path("/", self._key(folder)), onerror=_raise_unless_raced)

    def drop_if_empty(self, folder: str) -> None:
        """A write beneath the folder that races with this may fail with `ObjectNotFound`."""
        if self.path is not None:
            with suppress(OSError):
                Path("/", self._key(folder)).rmdir()

    def walk(self, folder: str = "") -> Iterator[Found]:
        """Every object beneath a folder, with its key relative to the root, in no order."""
        with self._errors(folder):
            for batch in self._store.list(self._key(folder) or None, chunk_size=1000):
                for entry in batch:
                    key = entry["path"].removeprefix(self._prefix)
                    yield Found(
                        key, entry["size"], entry["last_modified"], entry["e_tag"] or str(entry["last_modified"])
                    )

    def keys(self, folder: str = "") -> Iterator[str]:
        return (found.key for found in self.walk(folder))

    def versions(self) -> dict[str, str]:
        """Every key, with a tag that changes when its object does."""
        return {found.key: found.version for found in self.walk()}

    def folders(self, folder: str = "") -> list[str]:
        """The names of the folders directly beneath a folder."""
        with self._errors(folder):
            found = self._store.list_with_delimiter(self._key(folder) or None)["common_prefixes"]
        return sorted(prefix.rpartition("/")[2] for prefix in found)

    def _key(self, key: str) -> str:
        if key.startswith("/") or ".." in key.split("/"):
            raise StorageError(f"{key!r} would leave {self.uri}")
        return (self._prefix + key).rstrip("/")

    @contextmanager
    def _writing(self, key: str) -> Iterator[None]:
        with self._errors(key):
            if self.path is None:
                yield
                return
            target = Path("/", self._key(key))
            _make_shared_folder(target.parent)
            yield
            # obstore renames without syncing; what is written next may refer to this object.
            for written in (target, target.parent):
                with suppress(FileNotFoundError):
                    _sync(written)

    @contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        where = f"{self.uri}/{key}".rstrip("/")
        try:
            yield
        except (FileNotFoundError, NotFoundError) as error:
            missing = "its bucket" if "NoSuchBucket" in str(error) else "it"
            kind = ObjectNotFound if missing == "it" else StorageError
            raise kind(f"can't reach {where}: {missing} does not exist") from None
        except (BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("\n\nDebug source")[0].split())
            raise StorageError(f"can't reach {where}: {cause}") from None


def save(chunks: Iterator[bytes], target: Path) -> None:
    """`target` appears only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def open_file(uri: str, *, role: str = "", environ: Mapping[str, str] = os.environ) -> tuple[Location, str]:
    """The location and key of a single file."""
    folder, _, name = uri.rpartition("/")
    return Location(folder or ("/" if uri.startswith("/") else "."), role=role, environ=environ), name


def _raise_unless_raced(_call: object, _path: str, failure: tuple[object, BaseException, object]) -> None:
    if getattr(failure[1], "errno", None) not in (errno.ENOENT, errno.ENOTEMPTY):
        raise failure[1]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_shared_folder(folder: Path) -> None:
    """New folders take their parent's permissions, since pods that run as different users share a volume."""
    if folder.is_dir():
        return
    _make_shared_folder(folder.parent)
    with suppress(FileExistsError):
        folder.mkdir()
        inherited = folder.parent.stat().st_mode
        if not inherited & stat.S_ISVTX:  # Beneath /tmp and its like, the usual private permissions are right.
            with suppress(PermissionError):
                folder.chmod(stat.S_IMODE(inherited) | stat.S_IRWXU)


def _aws_settings(role: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The role's own AWS_* variables over the process's; the two never mix their credentials."""
    prefix = f"OARLOCK_{role}_"
    ambient = {name: value for name, value in environ.items() if name.startswith("AWS_")}
    own = {name.removeprefix(prefix): value for name, value in environ.items() if name.startswith(f"{prefix}AWS_")}
    settings = own if "AWS_ACCESS_KEY_ID" in own else ambient | own
    # A Secret made from a file usually ends in a newline.
    return {name: value.strip() for name, value in settings.items() if value.strip()}


def _open_s3(uri: str, settings: dict[str, str]) -> S3Store:
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    config: Any = {"region": settings.get("AWS_REGION") or settings.get("AWS_DEFAULT_REGION") or "us-east-1"}
    endpoint = settings.get("AWS_ENDPOINT_URL_S3") or settings.get("AWS_ENDPOINT_URL") or settings.get("AWS_ENDPOINT")
    if endpoint:
        config["endpoint"] = config["aws_endpoint_url_s3"] = endpoint.rstrip("/")
    credential: Any = None
    if "AWS_ACCESS_KEY_ID" in settings and "AWS_SECRET_ACCESS_KEY" in settings:
        credential = {
            "access_key_id": settings["AWS_ACCESS_KEY_ID"],
            "secret_access_key": settings["AWS_SECRET_ACCESS_KEY"],
            "token": settings.get("AWS_SESSION_TOKEN"),
            "expires_at": None,
        }
    elif settings.get("AWS_SKIP_SIGNATURE", "").lower() == "true":
        config["skip_signature"] = True
    elif not any(name in settings for name in _WORKLOAD_IDENTITY):
        raise StorageError(
            f"no credentials for {uri}: give a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or with AWS_SKIP_SIGNATURE=true for a public bucket"
        )
    return S3Store(
        bucket,
        prefix=prefix or None,
        config=config,
        credential_provider=(lambda: credential) if credential else None,
        client_options={
            "allow_http": bool(endpoint and endpoint.startswith("http://")),
            # A large object may take long as a whole, but must not stall.
            "timeout": timedelta(hours=6),
            "read_timeout": timedelta(seconds=60),
        },
        retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
    )
