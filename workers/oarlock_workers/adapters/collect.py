"""Garbage collection, one name at a time.

What is to go is first condemned by an entry in the name's log, and only then removed. Publishers, promotions and
rollbacks commit through the same log, so each comes either before that entry, which then loses the race and is worked
out again, or after it, and then sees that the copy is gone: a publisher uploads again. Clocks decide only how much is
kept, never whether the catalog stays whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from oarlock_workers.adapters.copies import Copies, Copy, Holdings
from oarlock_workers.adapters.log import NameLog
from oarlock_workers.adapters.records import AdapterError, Entry

USE_RENEWED_EVERY = timedelta(minutes=5)
_USE_LASTS = 3 * USE_RENEWED_EVERY


@dataclass(frozen=True)
class Retention:
    keep: int = 10
    """How many revisions a name keeps besides its current, canary and staged ones."""
    grace: timedelta = timedelta(hours=24)
    """Whatever was uploaded, served, asked for by its digest or deleted within this time is kept too."""

    def __post_init__(self) -> None:
        if self.keep < 0 or not timedelta(0) <= self.grace <= timedelta(days=36500):
            raise AdapterError("keep and grace can't be negative, and grace is at most 100 years")


@dataclass(frozen=True)
class Collected:
    revisions: tuple[str, ...]
    """A digest for each copy that was removed, including abandoned uploads."""
    freed_bytes: int
    kept: int


class Collector:
    def __init__(self, log: NameLog, retention: Retention) -> None:
        self._log, self._copies, self._retention = log, Copies(log), retention
        self._now = datetime.now(UTC)
        self._cutoff = self._now - retention.grace
        self._holdings = Holdings()
        self._survivors: list[Copy] = []
        # What was read once is not read again after a lost race, or a busy name could never be collected.
        self._committed: set[Copy] = set()
        self._recent: set[str] = set()
        self._read_up_to = 0

    def run(self, *, dry_run: bool) -> Collected:
        if dry_run:
            self._condemn(self._log.last())
        else:
            self._log.commit(self._condemn)
        survivors = set(self._survivors)
        victims = [copy for copy in self._holdings.copies if copy not in survivors]
        if victims:
            # A router notes its use and then reads the log; we wrote the log and now read the uses. One sees the other.
            needed = (self._recent | self._in_use(self._copies.holdings())) - self._committed_revisions()
            victims = [copy for copy in victims if copy.revision not in needed]
        freed = 0
        if not dry_run:
            freed = sum(self._copies.remove(copy) for copy in victims)
            kept = {copy.revision for copy in set(self._holdings.copies) - set(victims)}
            for revision in self._holdings.used_at.keys() - kept:
                self._copies.forget_use(revision)
        return Collected(tuple(copy.revision for copy in victims), freed, len(self._holdings.copies) - len(victims))

    def _condemn(self, last: Entry) -> Entry:
        self._holdings = self._copies.holdings()
        alive = [copy for copy in self._holdings.copies if copy.is_alive(last.state)]
        self._survivors = self._choose(last, alive)
        if len(self._survivors) == len(alive):
            return last
        state, survivors, stays = last.state, set(self._survivors), self._committed_revisions()
        floor = max(state.floor, *(copy.began + 1 for copy in alive if copy not in survivors))
        spared = tuple(copy.upload for copy in self._survivors if copy.began < floor)
        state = state.but(floor=floor, spared=spared, earlier=tuple(each for each in state.earlier if each in stays))
        return last.then("gc", state.but(current=None, staged=None) if self._is_gone(last) else state)

    def _choose(self, last: Entry, alive: list[Copy]) -> list[Copy]:
        state = last.state
        self._read_recent(last)
        wanted = self._recent | self._in_use(self._holdings)
        if not self._is_gone(last):
            needed = {state.current, state.staged, state.canary and state.canary.revision}
            published = (copy.revision for copy in alive if self._is_committed(copy))
            others = [each for each in dict.fromkeys((*state.earlier[:1], *published)) if each not in needed]
            wanted |= {each for each in (*needed, *others[: self._retention.keep]) if each}
        survivors = []
        for copy in alive:
            if copy.revision in wanted and self._is_committed(copy):
                wanted.remove(copy.revision)  # The newest copy is enough.
            elif copy.marked_at <= self._cutoff:
                continue
            survivors.append(copy)
        return survivors

    def _is_gone(self, last: Entry) -> bool:
        return last.state.deleted and (last.state.decided_at or last.time) <= self._cutoff

    def _is_committed(self, copy: Copy) -> bool:
        if copy not in self._committed and self._copies.is_committed(copy):
            self._committed.add(copy)
        return copy in self._committed

    def _committed_revisions(self) -> set[str]:
        return {copy.revision for copy in self._survivors if self._is_committed(copy)}

    def _read_recent(self, last: Entry) -> None:
        """An entry's revisions served until the next entry, and requests that began on them may still be running."""
        for entry in self._log.back_from(last):
            if entry.sequence <= self._read_up_to:
                break
            self._recent.update(entry.state.serving)
            if entry.time <= self._cutoff:
                break
        self._read_up_to = last.sequence

    def _in_use(self, holdings: Holdings) -> set[str]:
        since = min(self._cutoff, self._now - _USE_LASTS)
        return {revision for revision, used_at in holdings.used_at.items() if used_at > since}
