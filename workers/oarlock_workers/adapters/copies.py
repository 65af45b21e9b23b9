"""Which stored copies of revisions belong to a name.

Every publish uploads a copy of its own, to a path that is never used again, and one name owns it. So `gc` needs no
view of the whole catalog, and what it has decided to remove can't be what a later publisher has written. A copy's
marker is written before its files, so that a killed upload can be found. It holds the number of the entry that is to
commit it.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from oarlock_workers.adapters import revisions
from oarlock_workers.adapters.log import NameLog
from oarlock_workers.adapters.records import SHORT_DIGEST, Entry, State, UnknownAdapter, is_revision
from oarlock_workers.storage import ObjectNotFound

_LEASE = "used"
_MARKER = re.compile(rf"([0-9a-f]{{64}})\.(\d+-[0-9a-f]+|{_LEASE})")


@dataclass(frozen=True)
class Copy:
    revision: str
    upload: str
    """The last entry's number when the upload began, and a random part."""
    marked_at: datetime

    @classmethod
    def after(cls, last: Entry, revision: str) -> Copy:
        return cls(revision, f"{last.sequence}-{os.urandom(8).hex()}", datetime.now(UTC))

    @property
    def began(self) -> int:
        return int(self.upload.partition("-")[0])

    def is_alive(self, state: State) -> bool:
        return self.began >= state.floor or self.upload in state.spared


@dataclass
class Holdings:
    copies: list[Copy] = field(default_factory=list)
    """Newest first."""
    used_at: dict[str, datetime] = field(default_factory=dict)
    """By revision, when a router last said that requests name it."""


class Copies:
    def __init__(self, log: NameLog) -> None:
        self._log, self._objects = log, log.objects

    def mark(self, copy: Copy, sequence: int) -> None:
        self._objects.write(self._key(copy.revision, copy.upload), b"%d" % sequence)

    def note_use(self, revision: str) -> None:
        self._objects.write(self._key(revision, _LEASE), b"")

    def holdings(self, revision: str = "") -> Holdings:
        """All of the name's, or those of the revisions that start with `revision`."""
        found = Holdings()
        for marker in self._objects.walk(self._folder(revision)):
            match = _MARKER.fullmatch(marker.key.rpartition("/")[2])
            if match and match[1].startswith(revision):
                if match[2] == _LEASE:
                    found.used_at[match[1]] = marker.modified
                else:
                    found.copies.append(Copy(match[1], match[2], marker.modified))
        found.copies.sort(key=lambda copy: (copy.began, copy.marked_at), reverse=True)
        return found

    def is_committed(self, copy: Copy) -> bool:
        try:
            sequence = self._objects.read(self._key(copy.revision, copy.upload))
        except ObjectNotFound:
            return False
        entry = self._log.entry(int(sequence)) if sequence.isdigit() else None
        return entry is not None and entry.upload == copy.upload

    def resolve(self, state: State, revision: str) -> str:
        """The digest of the name's one revision that starts with `revision`."""
        if not is_revision(revision):
            raise UnknownAdapter(f"a revision is named by at least the first {SHORT_DIGEST} characters of its digest")
        digests = {
            each for each in (*state.serving, state.staged, *state.earlier) if each and each.startswith(revision)
        }
        if not digests:
            copies = self.holdings(revision).copies
            digests = {copy.revision for copy in copies if copy.is_alive(state) and self.is_committed(copy)}
        if len(digests) != 1:
            several = f"several revisions that start with {revision}"
            raise UnknownAdapter(
                f"the adapter {self._log.name} has {several if digests else f'no revision {revision}'}"
            )
        return digests.pop()

    def remove(self, copy: Copy) -> int:
        """Returns the bytes freed. The marker goes last, so that a removal that is cut short is taken up again."""
        freed = revisions.remove(self._objects, copy.revision, copy.upload)
        self._unmark(copy.revision, copy.upload)
        return freed

    def forget_use(self, revision: str) -> None:
        self._unmark(revision, _LEASE)

    def _unmark(self, revision: str, suffix: str) -> None:
        self._objects.delete(self._key(revision, suffix))
        self._objects.drop_if_empty(self._folder(revision))

    def _folder(self, revision: str) -> str:
        return f"{self._log.folder}/copies/{revision[:SHORT_DIGEST]}".rstrip("/")

    def _key(self, revision: str, suffix: str) -> str:
        return f"{self._folder(revision)}/{revision}.{suffix}"
