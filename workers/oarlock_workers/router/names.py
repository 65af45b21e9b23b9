"""From the name in a request to an answer by the right revision.

A request that fails on a new revision is tried on the one before it. That hides the failure from the client, and it is
the evidence: a bad request or a broken fleet fails on both, so only a fault of the revision counts against it. Every
router judges for itself, and the first to record its verdict in the catalog rolls the name back for all.
"""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from oarlock_workers.adapters import AdapterError, Catalog
from oarlock_workers.adapters.records import SHORT_DIGEST
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import revision_metrics as metrics
from oarlock_workers.router.directory import MAX_LISTED, Directory, Known, Limits, unknown_model
from oarlock_workers.router.stocking import LOAD_FAILED, Host, Stocking
from oarlock_workers.storage import StorageError

__all__ = ["MAX_LISTED", "Adapter", "Limits", "Names", "Served", "unknown_model"]

log = logging.getLogger(__name__)

_ENGINE_ERRORS = (500, 502)
_RECORDING_PAUSES = (1, 5, 30, 120)


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    digest: str

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.digest[:SHORT_DIGEST]}"


@dataclass(frozen=True, slots=True)
class Served:
    first_chunk_seconds: float | None
    """Of a stream."""
    failure: Refusal | None
    """What ended a stream that had begun."""

    @property
    def broken(self) -> bool:
        return self.failure is not None and self.failure.status in _ENGINE_ERRORS


class Names:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self._catalog, self._limits = catalog, limits
        self._directory = Directory(catalog, limits, self._load_ahead)
        self._stocking = Stocking(tuple)
        self._errands: set[asyncio.Task[None]] = set()
        self._writer = ThreadPoolExecutor(2)

    async def run(self, hosts: Callable[[], Iterable[Host]]) -> None:
        """`hosts` gives the ready engines that load from this catalog."""
        self._stocking = Stocking(hosts)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._directory.run())
                tasks.create_task(self._stocking.keep_pinned(self._pinned))
        finally:
            for errand in self._errands:
                errand.cancel()

    async def some(self) -> list[str]:
        return await self._directory.some()

    async def resolve(self, reference: str, key: object = None) -> Adapter:
        """The revision that most requests for `reference` get."""
        known = await self._directory.find(reference, key)
        return Adapter(known.name, known.traffic.main)

    async def serve(self, reference: str, key: object, attempt: Callable[[Adapter], Awaitable[Served]]) -> None:
        """`attempt` answers the client, and raises a refusal only if it has sent nothing."""
        known = await self._directory.find(reference, key)
        traffic = known.traffic
        decided, choices = traffic.decided, traffic.choose(random.random())
        on_trial = choices[0] if traffic.is_on_trial(choices[0], time.time()) else None
        failures: list[tuple[str, Refusal]] = []
        for digest in choices:
            try:
                served = await attempt(Adapter(known.name, digest))
            except Refusal as refusal:
                if refusal.status >= 500:
                    self._measure(known, digest, None)
                failures.append((digest, refusal))
                if _may_fall_back(refusal, on_trial=digest == on_trial, proven=traffic.is_proven(digest)):
                    continue
                break
            self._measure(known, digest, served)
            if traffic.decided == decided:
                self._judge(known, failures, digest, served)
            return
        first, cause = failures[0]
        if cause.code == LOAD_FAILED and decided and traffic.decided == decided and len(choices) == 1:
            self._reject(known, first, cause.message, None)
        raise cause

    def _judge(self, known: Known, failures: list[tuple[str, Refusal]], answered: str, served: Served) -> None:
        now, tick = time.time(), int(time.monotonic() / self._limits.tick_seconds)
        for digest, refusal in failures:
            if refusal.code == LOAD_FAILED:
                self._reject(known, digest, refusal.message, answered)
            elif refusal.status in _ENGINE_ERRORS and (verdict := known.traffic.count(digest, now, tick, error=True)):
                self._reject(known, digest, verdict, answered)
        if verdict := known.traffic.count(answered, now, tick, error=served.broken):
            instead = next((each for each in known.traffic.choose(1) if each != answered), None)
            self._reject(known, answered, verdict, instead)

    def _measure(self, known: Known, digest: str, served: Served | None) -> None:
        matters = known.traffic.canary is not None or known.name in self._directory.pins
        seconds = served.first_chunk_seconds if served else None
        metrics.count(known.name, digest, seconds, error=served is None or served.broken, matters=matters)

    def _load_ahead(self, known: Known, digest: str) -> None:
        async def load() -> None:
            cause = await self._stocking.load_ahead(known.traffic, digest)
            if cause and known.traffic.is_loading(digest):
                self._reject(known, digest, cause, known.traffic.main)
            else:
                known.traffic.loaded(digest)

        self._start(load())

    def _reject(self, known: Known, digest: str, cause: str, instead: str | None) -> None:
        if known.traffic.failed(digest):
            log.warning("%s has failed: %s", Adapter(known.name, digest).reference, cause)
            metrics.REJECTIONS.inc()
            self._start(self._record(known.name, known.traffic.decided, digest, cause, instead))

    async def _record(self, *verdict: Any) -> None:
        for pause in _RECORDING_PAUSES:
            try:
                await asyncio.get_running_loop().run_in_executor(self._writer, self._catalog.reject, *verdict)
                return
            except (StorageError, AdapterError) as error:
                log.warning("only this router knows of the failure so far: %s", error)
            await asyncio.sleep(pause)

    async def _pinned(self) -> list[str]:
        async def revisions(name: str) -> tuple[str, ...]:
            with suppress(Refusal):  # A name may be pinned before it is first published.
                traffic = (await self._directory.find(name)).traffic
                return traffic.main, traffic.choose(0)[0]
            return ()

        found = await asyncio.gather(*map(revisions, self._directory.pins))
        return [*dict.fromkeys(digest for digests in found for digest in digests)]

    def _start(self, errand: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)


def _may_fall_back(refusal: Refusal, *, on_trial: bool, proven: bool) -> bool:
    if refusal.code == LOAD_FAILED:
        return not proven
    if refusal.code == "catalog_unavailable":
        return on_trial and not proven
    return on_trial and refusal.status in _ENGINE_ERRORS
