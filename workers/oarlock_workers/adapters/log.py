"""A name's history, which is also how its writers agree.

The only primitive that both S3 and volumes offer for agreement is "create if absent". So a name is a log of numbered
entries, and a change commits by creating the next number: of two racing writers one wins and the other goes again on
top. Entries are never removed, or a slow writer could take a freed number for the end of the log.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

from oarlock_workers.adapters import changes
from oarlock_workers.adapters.records import NOTHING, AdapterError, DamagedRecord, Entry, check_name, is_name, shard_of
from oarlock_workers.storage import Objects, StorageError

log = logging.getLogger(__name__)

_MAX_COMMIT_ATTEMPTS = 1000


def all_names(objects: Objects) -> Iterator[str]:
    """Streamed in no order. It includes names that were deleted, or whose first publish never ended."""
    names = (found.key.rpartition("/")[2].removesuffix(".json") for found in objects.walk("heads"))
    return filter(is_name, names)


class NameLog:
    def __init__(self, objects: Objects, name: str) -> None:
        check_name(name)
        self.objects, self.name = objects, name
        self.folder = f"names/{shard_of(name)}/{name}"
        # A copy of a late entry. It may lag, so readers go on from it.
        self._head = f"heads/{shard_of(name)}/{name}.json"

    def last(self) -> Entry:
        try:
            head = Entry.read(self.objects, self._head)
        except DamagedRecord:
            return self._follow(NOTHING)
        return self._follow(head) if head else NOTHING

    def begin(self) -> Entry:
        """The last entry, for a writer that may be the first: without a head, nobody would find what it writes."""
        last = self.last()
        if last is NOTHING:
            self.objects.create(self._head, NOTHING.encode())
        return last

    def entry(self, sequence: int) -> Entry | None:
        return Entry.read(self.objects, self._key(sequence))

    def back_from(self, last: Entry) -> Iterator[Entry]:
        entry: Entry | None = last
        while entry and entry.sequence:
            yield entry
            entry = self.entry(entry.sequence - 1) if entry.sequence > 1 else None

    def commit(self, change: Callable[[Entry], Entry], last: Entry | None = None) -> Entry:
        """`change` gets the last entry, again after each lost race. Unless it returns the next, nothing is written."""
        last = last or self.last()
        for _ in range(_MAX_COMMIT_ATTEMPTS):
            entry = change(last)
            if entry.sequence == last.sequence:
                return entry
            created = self.objects.create(self._key(entry.sequence), entry.encode())
            # A write whose reply was lost is sent again, and then collides with itself.
            if created or self.entry(entry.sequence) == entry:
                self._spread(entry)
                return entry
            last = self._follow(last)
        raise AdapterError(f"{self.name} is being changed by too many writers at once")

    def _spread(self, entry: Entry) -> None:
        """The change stands. An error here must not make the caller repeat it: that would roll back twice."""
        try:
            self.objects.write(self._head, entry.encode())
            if entry.action != "fence":
                changes.announce(self.objects, self.name if entry.sequence > 1 else None)
        except StorageError as error:
            log.warning("%s has changed, but routers may take a minute to notice: %s", self.name, error)

    def _follow(self, entry: Entry) -> Entry:
        while newer := self.entry(entry.sequence + 1):
            entry = newer
        return entry

    def _key(self, sequence: int) -> str:
        return f"{self.folder}/log/{sequence:010}.json"
