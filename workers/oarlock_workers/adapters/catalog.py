"""Names, their histories, and the revisions that they point to.

The only primitive that both S3 and volumes offer for agreement is "create if absent". So a name is a log of numbered
entries, and a change commits by creating the next number: of two racing publishers one wins and the other goes
again on top. Everything that an entry refers to is written before it, so a kill at any point leaves the catalog whole.
No operation on one name lists anything, so none slows down as the catalog or the history grows.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from oarlock_workers.adapters import revisions
from oarlock_workers.adapters.peft_folder import check_folder
from oarlock_workers.adapters.records import (
    FORMAT,
    SHORT_DIGEST,
    AdapterError,
    CatalogInfo,
    Entry,
    Head,
    Lineage,
    Record,
    UnknownAdapter,
    check_name,
)
from oarlock_workers.storage import Location, ObjectNotFound

_INFO_KEY = "catalog.json"
_MAX_COMMIT_ATTEMPTS = 1000
_R = TypeVar("_R", bound=Record)


class Catalog:
    """Calls block, and are safe from any number of threads and processes."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @classmethod
    def from_env(cls) -> Catalog | None:
        """The catalog that the controller gave this pod, if any."""
        location = Location.from_env("CATALOG")
        return cls(location) if location else None

    def info(self) -> CatalogInfo:
        info = self._read(_INFO_KEY, CatalogInfo)
        if info is None:
            raise AdapterError(f"{self.location.uri} holds no catalog: is its AdapterCatalog Ready?")
        if info.format != FORMAT:
            raise AdapterError(f"{self.location.uri} has format {info.format}; this version reads format {FORMAT}")
        return info

    def initialize(self, info: CatalogInfo) -> CatalogInfo:
        """Start a catalog, or take over the one that is there."""
        if self.location.create(_INFO_KEY, info.encode()):
            return info
        found = self.info()
        if found.base_model.lower() != info.base_model.lower():
            raise AdapterError(f"{self.location.uri} holds a catalog for {found.base_model}, not {info.base_model}")
        if info.max_rank < found.max_rank and next(self.names(), None):
            raise AdapterError(f"maxRank can't be lowered: stored adapters may have a rank of up to {found.max_rank}")
        merged = info.model_copy(update={"modules": info.modules or found.modules})
        if merged != found:
            self.location.write(_INFO_KEY, merged.encode())
        return merged

    def publish(
        self, name: str, folder: Path, lineage: Lineage | None = None, *, base_model: str | None = None
    ) -> Entry:
        """Make a PEFT folder the current revision of `name`. Publishing what is current already changes nothing.

        `base_model` names the model that the adapter was trained on, where the folder's own record is a path or a copy.
        """
        check_name(name)
        origin = lineage or Lineage()
        if origin.loss is not None and not math.isfinite(origin.loss):
            raise AdapterError(f"the loss is {origin.loss}: an adapter that diverged is not published")
        revision = revisions.upload(self.location, check_folder(folder, self.info(), base_model))
        self.location.create(_head_key(name), Head(sequence=0).encode())

        def on_top_of(last: Entry | None) -> Entry:
            if last and last.revision == revision:
                return last
            if last and _is_fenced(origin, last.lineage):
                raise AdapterError(f"generation {origin.generation} of job {origin.job} was replaced by a newer one")
            member = _member_key(name, revision)
            if not self.location.create(member, revision.encode()) and self.location.read(member) != revision.encode():
                raise AdapterError(f"another revision of {name} starts with {revision[:SHORT_DIGEST]}")
            return Entry(
                sequence=last.sequence + 1 if last else 1,
                action="publish",
                revision=revision,
                time=datetime.now(UTC),
                previous=last.sequence if last else None,
                lineage=origin,
            )

        return self._commit(name, on_top_of)

    def rollback(self, name: str, to: str | None = None) -> Entry:
        """Return to the revision `to`, or else to the one before the current; repeating it goes further back."""
        check_name(name)
        chosen = None
        if to is not None:
            revision = self.resolve(name, to)
            chosen = next((entry for entry in self.history(name) if entry.revision == revision), None)
            if chosen is None:
                raise UnknownAdapter(f"the adapter {name} has no revision {to}")

        def on_top_of(last: Entry | None) -> Entry:
            if last is None:
                raise UnknownAdapter(f"there is no adapter {name}")
            target = chosen or (self._entry(name, last.previous) if last.previous else None)
            if target is None:
                raise AdapterError(f"{name} has no earlier revision to return to")
            if chosen and chosen.revision == last.revision:
                return last
            return target.model_copy(
                update={"sequence": last.sequence + 1, "action": "rollback", "time": datetime.now(UTC)}
            )

        return self._commit(name, on_top_of)

    def current(self, name: str) -> Entry:
        check_name(name)
        entry = self._last(name)
        if entry is None:
            raise UnknownAdapter(f"there is no adapter {name}")
        return entry

    def resolve(self, name: str, revision: str | None = None) -> str:
        """The digest of the current revision, or of the one of this name that starts with `revision`."""
        if revision is None:
            return self.current(name).revision
        check_name(name)
        if not re.fullmatch(f"[0-9a-f]{{{SHORT_DIGEST},64}}", revision):
            raise UnknownAdapter(f"a revision is named by at least the first {SHORT_DIGEST} characters of its digest")
        try:
            digest = self.location.read(_member_key(name, revision)).decode(errors="replace")
        except ObjectNotFound:
            digest = ""
        if not digest.startswith(revision):
            raise UnknownAdapter(f"the adapter {name} has no revision {revision}")
        return digest

    def history(self, name: str) -> Iterator[Entry]:
        """Newest first."""
        last = self.current(name)
        yield last
        for sequence in range(last.sequence - 1, 0, -1):
            if entry := self._entry(name, sequence):
                yield entry

    def names(self) -> Iterator[tuple[str, Entry]]:
        """Every name with its current entry, streamed in no order."""
        for key in self.location.keys("heads"):
            name = key.rpartition("/")[2].removesuffix(".json")
            if entry := self._last(name):
                yield name, entry

    def size(self, revision: str) -> int:
        return sum(file.size for file in revisions.read_manifest(self.location, revision).files.values())

    def download(self, revision: str, folder: Path) -> None:
        revisions.download(self.location, revision, folder)

    def _commit(self, name: str, on_top_of: Callable[[Entry | None], Entry]) -> Entry:
        for _ in range(_MAX_COMMIT_ATTEMPTS):
            last = self._last(name)
            entry = on_top_of(last)
            if entry is last:
                return entry
            created = self.location.create(_entry_key(name, entry.sequence), entry.encode())
            # A write whose reply was lost is sent again, and then collides with itself.
            if created or self._entry(name, entry.sequence) == entry:
                self.location.write(_head_key(name), Head(sequence=entry.sequence).encode())
                return entry
        raise AdapterError(f"{name} is being changed by too many publishers at once")

    def _last(self, name: str) -> Entry | None:
        head = self._read(_head_key(name), Head)
        if head is None:
            return None
        sequence, last = head.sequence, None
        while newer := self._entry(name, sequence + 1):
            sequence, last = sequence + 1, newer
        return last or (self._entry(name, sequence) if sequence else None)

    def _entry(self, name: str, sequence: int) -> Entry | None:
        return self._read(_entry_key(name, sequence), Entry)

    def _read(self, key: str, record: type[_R]) -> _R | None:
        try:
            return record.model_validate_json(self.location.read(key))
        except ObjectNotFound:
            return None
        except ValidationError:
            raise AdapterError(f"{self.location.uri}/{key} is damaged, or was written by a newer version") from None


def _is_fenced(publisher: Lineage, last: Lineage) -> bool:
    same_job = publisher.job_uid is not None and publisher.job_uid == last.job_uid
    return same_job and (publisher.generation or 0) < (last.generation or 0)


def _sharded(name: str) -> str:
    return f"{hashlib.sha256(name.encode()).hexdigest()[:3]}/{name}"


def _head_key(name: str) -> str:
    return f"heads/{_sharded(name)}.json"


def _entry_key(name: str, sequence: int) -> str:
    return f"names/{_sharded(name)}/log/{sequence:010}.json"


def _member_key(name: str, revision: str) -> str:
    return f"names/{_sharded(name)}/revisions/{revision[:SHORT_DIGEST]}"
