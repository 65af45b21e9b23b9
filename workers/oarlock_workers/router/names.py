"""From the name in a request to the digest of an adapter.

Answers are kept for a second, so a publish or a rollback shows within about that long. A name that was known goes on
resolving while the storage is down. Unknown names have threads and a cache of their own, so that a flood of them can
neither push out nor hold up the names that are in use.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from oarlock_workers.adapters import AdapterError, Catalog, UnknownAdapter
from oarlock_workers.adapters.records import SHORT_DIGEST, is_name
from oarlock_workers.engine.web import Refusal
from oarlock_workers.storage import StorageError

log = logging.getLogger(__name__)

MAX_LISTED = 100
_LISTING = "/"  # not a name
_MAX_REFERENCE = 128 + 1 + 64


@dataclass(frozen=True)
class Limits:
    fresh_seconds: float = 1
    patience_seconds: float = 1
    """How long a request waits for the storage before it takes the revision that was last known."""
    cold_patience_seconds: float = 20
    cached: int = 50_000
    waiting_lookups: int = 1024
    threads: int = 8


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    digest: str

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.digest[:SHORT_DIGEST]}"


def unknown_model(reference: str) -> Refusal:
    return Refusal(404, "model_not_found", f"the model {reference[:_MAX_REFERENCE]!r} does not exist", "model")


class Names:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self._catalog, self._limits = catalog, limits
        self._known: OrderedDict[str, tuple[float, Adapter]] = OrderedDict()  # with the time of the lookup
        self._unknown: OrderedDict[str, float] = OrderedDict()
        self._lookups: dict[str, tuple[float, asyncio.Task[None]]] = {}
        self._listed: list[str] = []
        self._listed_at = -limits.fresh_seconds
        self._warm_threads = ThreadPoolExecutor(limits.threads)
        self._cold_threads = ThreadPoolExecutor(limits.threads)

    async def resolve(self, reference: str) -> Adapter:
        """`reference` is `name` or `name@revision`."""
        now = time.monotonic()
        if known := self._known.get(reference):
            self._known.move_to_end(reference)
            if now - known[0] < self._limits.fresh_seconds:
                return known[1]
            await self._look_up(reference, self._limits.patience_seconds)
        elif len(reference) > _MAX_REFERENCE or not is_name(reference.partition("@")[0]):
            raise unknown_model(reference)
        elif reference not in self._unknown or now - self._unknown[reference] >= self._limits.fresh_seconds:
            if reference not in self._lookups and len(self._lookups) >= self._limits.waiting_lookups:
                raise Refusal(429, "too_many_lookups", "too many new model names are being looked up")
            self._unknown.pop(reference, None)
            await self._look_up(reference, self._limits.cold_patience_seconds)
        if known := self._known.get(reference):
            return known[1]
        if reference in self._unknown:
            raise unknown_model(reference)
        raise Refusal(503, "catalog_unavailable", "the adapter catalog can't be read")

    async def some(self) -> list[str]:
        """All the names of a small catalog, and `MAX_LISTED` of a large one."""
        if time.monotonic() - self._listed_at >= self._limits.fresh_seconds:
            limits = self._limits
            await self._look_up(_LISTING, limits.patience_seconds if self._listed else limits.cold_patience_seconds)
        return self._listed

    async def _look_up(self, reference: str, patience: float) -> None:
        if reference not in self._lookups:
            self._lookups[reference] = (time.monotonic(), asyncio.create_task(self._read(reference)))
        started, task = self._lookups[reference]
        if (left := started + patience - time.monotonic()) > 0:
            await asyncio.wait([task], timeout=left)

    async def _read(self, reference: str) -> None:
        run = asyncio.get_running_loop().run_in_executor
        name, at, revision = reference.partition("@")
        try:
            if reference == _LISTING:
                self._listed, self._listed_at = await run(self._cold_threads, self._list), time.monotonic()
                return
            threads = self._warm_threads if reference in self._known else self._cold_threads
            digest = await run(threads, self._catalog.resolve, name, revision if at else None)
            self._known[reference] = (time.monotonic(), Adapter(name, digest))
        except UnknownAdapter:
            self._known.pop(reference, None)
            self._unknown[reference] = time.monotonic()
        except (StorageError, AdapterError) as error:
            log.warning("%s", error)
            if known := self._known.get(reference):
                self._known[reference] = (time.monotonic(), known[1])
        finally:
            del self._lookups[reference]
            for cache in (self._known, self._unknown):
                if len(cache) > self._limits.cached:
                    cache.popitem(last=False)

    def _list(self) -> list[str]:
        return sorted(name for name, _ in itertools.islice(self._catalog.names(), MAX_LISTED))
