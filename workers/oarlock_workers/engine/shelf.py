"""The adapters that one engine holds: on its disk and registered with vLLM, under their digests, within bounds.

vLLM reads an adapter from its path again whenever it has dropped it from memory, so a folder must outlive every
request that uses it. Only the engine's own pod knows those requests, which is why routers don't evict adapters.
"""

from __future__ import annotations

import asyncio
import logging
import math
import shutil
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Counter, Gauge, Histogram

from oarlock_workers.adapters import AdapterError, Catalog, revisions
from oarlock_workers.engine.popularity import Popularity
from oarlock_workers.engine.protocol import KEEP_SECONDS
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import Refusal
from oarlock_workers.storage import StorageError

log = logging.getLogger(__name__)

LOADS = Counter("oarlock_engine_adapter_loads", "Adapters fetched or registered again, by outcome.", ["outcome"])
LOAD_SECONDS = Histogram(
    "oarlock_engine_adapter_load_seconds",
    "The time of a cold load's two steps: the fetch from the catalog, and vLLM's own load.",
    ["step"],
    buckets=(0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
DISK_BYTES = Gauge("oarlock_engine_adapter_disk_bytes", "What adapters take of the engine's disk.")

DISK_GIB = 20
_MAX_REMEMBERED_FAILURES = 1024
_MAX_RETRY_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    adapters: int = 2048
    disk_bytes: int = DISK_GIB << 30
    concurrent_fetches: int = 4
    concurrent_registrations: int = 2
    """vLLM loads an adapter between two steps, so a long run of loads would stall every answer."""
    settle_seconds: float = 2
    """vLLM hears of a cancelled request a moment after we do; an adapter stays that long after its last use."""
    retry_seconds: float = 1
    """How long a revision that failed is refused without another try. It doubles with each failure."""


@dataclass
class _Slot:
    size: int = 0
    """Zero until room is set aside."""
    on_disk: bool = False
    registered: bool = False
    users: int = 0
    used_at: float = -math.inf
    kept_until: float = -math.inf
    loading: asyncio.Task[None] | None = None


@dataclass(frozen=True)
class _Failure:
    message: str
    pause: float
    retry_at: float


class Shelf:
    def __init__(self, catalog: Catalog, vllm: Vllm, folder: Path, limits: Limits) -> None:
        self._catalog, self._vllm, self._folder, self._limits = catalog, vllm, folder, limits
        self._slots: dict[str, _Slot] = {}
        self._popularity = Popularity()
        self._failures: OrderedDict[str, _Failure] = OrderedDict()
        self._fetches = asyncio.Semaphore(limits.concurrent_fetches)
        self._registrations = asyncio.Semaphore(limits.concurrent_registrations)
        self._threads = ThreadPoolExecutor(limits.concurrent_fetches)  # A storage that hangs takes only these.
        self._room = asyncio.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():  # After a restart of the sidecar alone, vLLM may still refer to these.
            if path.name.startswith("."):
                shutil.rmtree(path)
            else:
                self._slots[path.name] = _Slot(_size_of(path), on_disk=True)
        DISK_BYTES.set_function(lambda: sum(slot.size for slot in self._slots.values()))

    @property
    def registered(self) -> frozenset[str]:
        return frozenset(digest for digest, slot in self._slots.items() if slot.registered)

    def engine_restarted(self) -> None:
        for slot in self._slots.values():
            slot.registered = False

    @asynccontextmanager
    async def holding(self, digest: str, *, keep: bool = False) -> AsyncIterator[None]:
        """Keeps the adapter loaded. However many wait for a cold one, it is fetched once.

        With `keep`, for a while afterwards it is evicted only if nothing else can be.
        """
        if (failure := self._failures.get(digest)) and time.monotonic() < failure.retry_at:
            raise Refusal(502, "adapter_failed", failure.message)
        slot = self._slots.setdefault(digest, _Slot())
        slot.users += 1
        if keep:
            slot.kept_until = time.monotonic() + KEEP_SECONDS
        else:
            self._popularity.use(digest, len(self._slots))
        try:
            while not slot.registered:
                if slot.loading is None:
                    slot.loading = asyncio.create_task(self._load(digest, slot))
                    slot.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
                await asyncio.shield(slot.loading)
            yield
        finally:
            slot.users -= 1
            slot.used_at = time.monotonic()
            self._drop_if_empty(digest, slot)

    async def _load(self, digest: str, slot: _Slot) -> None:
        try:
            if not slot.on_disk:
                async with self._fetches:
                    if not slot.users:  # All who wanted it have left while it waited.
                        return
                    with LOAD_SECONDS.labels("fetch").time():
                        await self._fetch(digest, slot)
            async with self._room:  # An eviction of this same adapter may be under way.
                pass
            async with self._registrations:
                with LOAD_SECONDS.labels("vllm").time():
                    await self._vllm.load(digest, self._folder / digest)
            slot.registered = True
            self._failures.pop(digest, None)
            LOADS.labels("loaded").inc()
        except Refusal as refusal:
            LOADS.labels(refusal.code).inc()
            log.warning("%s", refusal.message)
            if refusal.code == "adapter_failed":
                self._remember_failure(digest, refusal.message)
            raise
        finally:
            slot.loading = None
            slot.size = slot.size if slot.on_disk else 0
            self._drop_if_empty(digest, slot)

    def _remember_failure(self, digest: str, message: str) -> None:
        before = self._failures.pop(digest, None)
        pause = max(min(2 * before.pause, _MAX_RETRY_SECONDS), before.pause) if before else self._limits.retry_seconds
        self._failures[digest] = _Failure(message, pause, time.monotonic() + pause)
        if len(self._failures) > _MAX_REMEMBERED_FAILURES:
            self._failures.popitem(last=False)

    async def _fetch(self, digest: str, slot: _Slot) -> None:
        run, storage, folder = asyncio.get_running_loop().run_in_executor, self._catalog.location, self._folder / digest
        try:
            stored = await run(self._threads, revisions.find, storage, digest)
            async with self._room:
                await self._make_room(stored.size)
                slot.size = max(stored.size, 1)
            await run(self._threads, revisions.download, storage, stored, folder)
        except AdapterError as error:
            raise Refusal(502, "adapter_failed", str(error)) from None
        except (StorageError, OSError) as error:
            log.warning("%s", error)
            raise Refusal(503, "catalog_unavailable", "the adapter can't be fetched from its catalog") from None
        slot.on_disk = True

    async def _make_room(self, size: int) -> None:
        while True:
            held = {digest: slot for digest, slot in self._slots.items() if slot.size}
            free_bytes = self._limits.disk_bytes - sum(slot.size for slot in held.values())
            if len(held) < self._limits.adapters and size <= free_bytes:
                return
            unused = {digest: slot for digest, slot in held.items() if not slot.users and not slot.loading}
            if free_bytes + sum(slot.size for slot in unused.values()) < size or not unused:
                raise Refusal(503, "adapters_full", "every adapter that the engine has room for is in use")
            now = time.monotonic()
            unused = {digest: slot for digest, slot in unused.items() if slot.kept_until <= now} or unused
            settled_before = now - self._limits.settle_seconds
            digest = self._popularity.least(digest for digest, slot in unused.items() if slot.used_at <= settled_before)
            if digest is None:
                await asyncio.sleep(min(slot.used_at for slot in unused.values()) - settled_before)
            else:
                await self._evict(digest, unused[digest])

    async def _evict(self, digest: str, slot: _Slot) -> None:
        slot.registered = False
        await self._vllm.unload(digest)
        if not slot.users and not slot.loading:
            doomed = (self._folder / digest).rename(self._folder / f".evicted-{digest}")
            del self._slots[digest]
            await asyncio.to_thread(shutil.rmtree, doomed)

    def _drop_if_empty(self, digest: str, slot: _Slot) -> None:
        if not (slot.on_disk or slot.users or slot.loading):
            self._slots.pop(digest, None)


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
