"""What a router remembers of the catalog.

A name is read when it is first asked for, and again when its beacon says that it has changed, so steady traffic costs
the storage next to nothing. A known name goes on resolving while the storage is down. Unknown names have threads, a
cache and a budget of their own, so that a flood of them can neither push out nor hold up the names that are in use.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from oarlock_workers.adapters import AdapterError, Catalog, State, UnknownAdapter
from oarlock_workers.adapters.changes import Watcher, beacon_of
from oarlock_workers.adapters.collect import USE_RENEWED_EVERY
from oarlock_workers.adapters.records import is_name, is_revision
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import revision_metrics as metrics
from oarlock_workers.router.traffic import Traffic
from oarlock_workers.storage import StorageError

log = logging.getLogger(__name__)

MAX_LISTED = 100
_MAX_REFERENCE = 128 + 1 + 64
_BUSY_SECONDS = 60
"""A name that was asked for this lately is read as soon as it changes, and its new revision is loaded ahead."""
_RETRY_SECONDS = 1
_WARNING_SECONDS = 10
T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    poll_seconds: float = 0.4
    fresh_seconds: float = 60
    """A name is read again this often even so, in case its writer died before it could set the beacon."""
    unknown_seconds: float = 1
    patience_seconds: float = 1
    """How long a request waits for the storage before it takes the revision that was last known."""
    cold_patience_seconds: float = 20
    cached: int = 20_000
    waiting_lookups: int = 1024
    threads: int = 8
    misses_per_second: float = 50
    miss_burst: int = 500
    """These two bound the unknown names that one API key can have looked up."""
    tick_seconds: float = 1
    """Errors within one tick may have one cause."""


@dataclass(slots=True)
class Known:
    name: str
    beacon: str
    traffic: Traffic
    read_at: float
    used_at: float = -math.inf
    tried_at: float = -math.inf
    noted_at: float = -math.inf


def unknown_model(reference: str) -> Refusal:
    return Refusal(404, "model_not_found", f"the model {reference[:_MAX_REFERENCE]!r} does not exist", "model")


class Directory:
    def __init__(self, catalog: Catalog, limits: Limits, preload: Callable[[Known, str], None]) -> None:
        self._catalog, self._limits, self._preload = catalog, limits, preload
        self.pins: tuple[str, ...] = ()
        self._known: OrderedDict[str, Known] = OrderedDict()  # least recently used first
        self._unknown: OrderedDict[str, float] = OrderedDict()
        self._lookups: dict[str, tuple[float, asyncio.Task[Refusal | None]]] = {}
        self._debts: dict[object, float] = {}  # by key, when its misses will have been paid for
        self._changed_at: dict[str, float] = {}  # by beacon
        self._outdated: dict[str, None] = {}
        self._polled_at = math.inf
        self._warned_at = -math.inf
        self._listed: list[str] = []
        self._listing: asyncio.Task[None] | None = None
        self._listed_at = self._anything_changed_at = -math.inf
        self._cold_turns = asyncio.Semaphore(limits.threads)
        self._warm_threads, self._cold_threads = ThreadPoolExecutor(limits.threads), ThreadPoolExecutor(limits.threads)
        self._own_threads = ThreadPoolExecutor(2)  # one polls, the other lists

    async def find(self, reference: str, key: object = None) -> Known:
        """`reference` is `name` or `name@revision`."""
        now, limits = time.monotonic(), self._limits
        if known := self._known.get(reference):
            if self._is_stale(known, now) and now - known.tried_at >= _RETRY_SECONDS:
                await self._wait(reference, key, 0 if self._is_blind(now) else limits.patience_seconds)
        else:
            name, at, revision = reference[: _MAX_REFERENCE + 1].partition("@")
            if not is_name(name) or (at and not is_revision(revision)):
                raise unknown_model(reference)
            if now - self._unknown.get(reference, -math.inf) >= limits.unknown_seconds:
                self._unknown.pop(reference, None)
                if refusal := await self._wait(reference, key, limits.cold_patience_seconds):
                    raise Refusal(refusal.status, refusal.code, refusal.message)
        if known := self._known.get(reference):
            self._known.move_to_end(reference)
            known.used_at = now
            return known
        if reference in self._unknown:
            raise unknown_model(reference)
        raise Refusal(503, "catalog_unavailable", "the adapter catalog can't be read")

    async def some(self) -> list[str]:
        """All the names of a small catalog, and `MAX_LISTED` of a large one."""
        limits, age = self._limits, time.monotonic() - self._listed_at
        changed = self._listed_at < self._anything_changed_at and age >= limits.unknown_seconds
        if self._listing is None and (changed or age >= limits.fresh_seconds):
            self._listing = asyncio.create_task(self._list())
        if self._listing:
            await asyncio.wait([self._listing], timeout=limits.patience_seconds * (1 if self._listed else 5))
        return self._listed

    async def run(self) -> None:
        watcher, pins_read_at = Watcher(self._catalog.location), -math.inf
        while True:
            try:
                changed = await _in(self._own_threads, watcher.poll)
                self._polled_at = now = time.monotonic()
                if changed is not None:
                    self._note_changes(changed, now)
                if pins_read_at < self._anything_changed_at or now - pins_read_at >= self._limits.fresh_seconds:
                    self.pins, pins_read_at = await _in(self._own_threads, self._catalog.pins), now
                metrics.CATALOG_READ_AT.set_to_current_time()
            except (StorageError, AdapterError) as error:
                self._polled_at = min(self._polled_at, time.monotonic())
                self._warn(error)
            await asyncio.sleep(self._limits.poll_seconds)

    def _is_blind(self, now: float) -> bool:
        return now - self._polled_at > self._limits.poll_seconds + self._limits.patience_seconds

    def _is_stale(self, known: Known, now: float) -> bool:
        lasts = _RETRY_SECONDS if self._is_blind(now) else self._limits.fresh_seconds
        return now - known.read_at >= lasts or self._has_changed(known)

    def _has_changed(self, known: Known) -> bool:
        return known.read_at < self._changed_at.get(known.beacon, -math.inf)

    def _note_changes(self, beacons: set[str], now: float) -> None:
        self._anything_changed_at = now
        self._changed_at |= dict.fromkeys(beacons, now)
        if beacons:
            busy = (each for each in self._known.items() if now - each[1].used_at < _BUSY_SECONDS)
            self._outdated = {reference: None for reference, known in busy if self._has_changed(known)}
            self._read_ahead()

    def _read_ahead(self) -> None:
        """Only a few at a time, so that a lookup that a request waits for never queues behind these."""
        while self._outdated and len(self._lookups) < max(self._limits.threads // 2, 1):
            reference, _ = self._outdated.popitem()
            if (known := self._known.get(reference)) and self._is_stale(known, time.monotonic()):
                self._begin(reference, None)

    def _begin(self, reference: str, key: object) -> tuple[float, asyncio.Task[Refusal | None]]:
        if reference not in self._lookups:
            self._lookups[reference] = (time.monotonic(), asyncio.create_task(self._look_up(reference, key)))
        return self._lookups[reference]

    async def _wait(self, reference: str, key: object, patience: float) -> Refusal | None:
        is_new = reference not in self._lookups and reference not in self._known
        if is_new and (len(self._lookups) >= self._limits.waiting_lookups or self._is_in_debt(key)):
            return _too_many()
        started, task = self._begin(reference, key)
        if (left := started + patience - time.monotonic()) > 0:
            await asyncio.wait([task], timeout=left)
        return task.result() if task.done() else None

    def _is_in_debt(self, key: object) -> bool:
        limits = self._limits
        return self._debts.get(key, 0) - time.monotonic() > limits.miss_burst / limits.misses_per_second

    async def _look_up(self, reference: str, key: object) -> Refusal | None:
        try:
            if reference in self._known:
                known = await self._read(reference, self._warm_threads)
            else:
                async with self._cold_turns:
                    if self._is_in_debt(key):
                        return _too_many()
                    known = await self._read(reference, self._cold_threads)
            if self._has_changed(known):  # while it was being read
                await self._read(reference, self._warm_threads)
        except UnknownAdapter:
            now = time.monotonic()
            self._known.pop(reference, None)
            self._unknown[reference] = now
            self._debts = {each: until for each, until in self._debts.items() if until > now}
            self._debts[key] = self._debts.get(key, now) + 1 / self._limits.misses_per_second
            metrics.LOOKUPS.labels("unknown").inc()
        except (StorageError, AdapterError) as error:
            self._warn(error)
            if stale := self._known.get(reference):
                stale.tried_at = time.monotonic()
            metrics.LOOKUPS.labels("failed").inc()
        finally:
            del self._lookups[reference]
            for cache in (self._known, self._unknown):
                if len(cache) > self._limits.cached:
                    cache.popitem(last=False)
            self._read_ahead()
        return None

    async def _read(self, reference: str, threads: ThreadPoolExecutor) -> Known:
        name, _, revision = reference.partition("@")
        started, before = time.monotonic(), self._known.get(reference)
        notes = bool(revision) and (not before or started - before.noted_at >= USE_RENEWED_EVERY.total_seconds())
        state = await _in(threads, lambda: self._state_of(name, revision, was_known=bool(before), notes_use=notes))
        assert state.current
        known = before or Known(name, beacon_of(name), Traffic(state.current), started)
        known.read_at, known.noted_at = started, started if notes else known.noted_at
        self._known.setdefault(reference, known)
        metrics.LOOKUPS.labels("found").inc()
        for digest in known.traffic.follow(state, busy=started - known.used_at < _BUSY_SECONDS):
            self._preload(known, digest)
        return known

    def _state_of(self, name: str, revision: str, *, was_known: bool, notes_use: bool) -> State:
        try:
            if not revision:
                if not (state := self._catalog.current(name).state).serving:
                    raise UnknownAdapter(name)
                return state
            digest = self._catalog.resolve(name, revision)
            if notes_use:
                try:
                    self._catalog.note_use(name, digest)
                except StorageError as error:
                    self._warn(error)
                self._catalog.resolve(name, digest)
            return State(current=digest)
        except UnknownAdapter:
            if was_known:
                self._catalog.info()  # A volume that is gone looks empty too, and that is an outage.
            raise

    async def _list(self) -> None:
        def some_names() -> list[str]:
            names = self._catalog.names(scan=10 * MAX_LISTED)
            serving = (name for name, last in names if last.state.serving)
            return sorted(name for _, name in zip(range(MAX_LISTED), serving, strict=False))

        started = time.monotonic()
        try:
            self._listed, self._listed_at = await _in(self._own_threads, some_names), started
        except (StorageError, AdapterError) as error:
            self._warn(error)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._listing = None

    def _warn(self, error: Exception) -> None:
        if time.monotonic() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%s", error)


def _too_many() -> Refusal:
    return Refusal(429, "too_many_lookups", "too many unknown model names have been asked for")


async def _in(threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, call)
