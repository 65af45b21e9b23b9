"""The adapters that one engine holds: on its disk and registered with vLLM, under their digests, within bounds.

vLLM reads an adapter from its path again whenever it has dropped it from memory, so a folder must outlive every
request that uses it. Only the engine's own pod knows those requests, which is why routers don't manage adapters.
"""

from __future__ import annotations

import asyncio
import logging
import shutil
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Counter

from oarlock_workers.adapters import AdapterError, Catalog
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import Refusal
from oarlock_workers.storage import StorageError

log = logging.getLogger(__name__)

LOADS = Counter("oarlock_engine_adapter_loads", "Adapters fetched or registered again, by outcome.", ["outcome"])

_MAX_REMEMBERED_FAILURES = 1024


@dataclass(frozen=True)
class Limits:
    adapters: int = 256
    disk_bytes: int = 20 << 30
    concurrent_loads: int = 4
    settle_seconds: float = 2
    """vLLM hears of a cancelled request a moment after we do; an adapter stays that long after its last use."""
    retry_seconds: float = 30
    """How long a revision that failed is refused without another try."""


@dataclass
class _Slot:
    size: int = 0
    """Zero until room is set aside."""
    on_disk: bool = False
    registered: bool = False
    users: int = 0
    used_at: float = 0
    loading: asyncio.Task[None] | None = None


class Shelf:
    def __init__(self, catalog: Catalog, vllm: Vllm, folder: Path, limits: Limits) -> None:
        self._catalog, self._vllm, self._folder, self._limits = catalog, vllm, folder, limits
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # least recently used first
        self._failures: OrderedDict[str, tuple[float, Refusal]] = OrderedDict()
        self._loads = asyncio.Semaphore(limits.concurrent_loads)
        self._room = asyncio.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():  # After a restart of the sidecar alone, vLLM may still refer to these.
            if path.name.startswith("."):
                shutil.rmtree(path)
            else:
                self._slots[path.name] = _Slot(sum(file.stat().st_size for file in path.iterdir()), on_disk=True)

    @property
    def registered(self) -> frozenset[str]:
        return frozenset(digest for digest, slot in self._slots.items() if slot.registered)

    def engine_restarted(self) -> None:
        for slot in self._slots.values():
            slot.registered = False

    @asynccontextmanager
    async def holding(self, digest: str) -> AsyncIterator[None]:
        """Keeps the adapter loaded. However many wait for a cold one, it is fetched once."""
        failed_at, refusal = self._failures.get(digest, (0, None))
        if refusal and time.monotonic() - failed_at < self._limits.retry_seconds:
            raise Refusal(refusal.status, refusal.code, refusal.message)
        slot = self._slots.setdefault(digest, _Slot())
        slot.users += 1
        try:
            if not slot.registered:
                if slot.loading is None:
                    slot.loading = asyncio.create_task(self._load(digest, slot))
                    slot.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
                await asyncio.shield(slot.loading)
            yield
        finally:
            slot.users -= 1
            slot.used_at = time.monotonic()
            self._slots.move_to_end(digest)
            self._drop_if_empty(digest, slot)

    async def _load(self, digest: str, slot: _Slot) -> None:
        try:
            if not slot.on_disk:
                async with self._loads:
                    await self._fetch(digest, slot)
            async with self._room:  # An eviction of this same adapter may be under way.
                pass
            await self._vllm.load(digest, self._folder / digest)
            slot.registered = True
            LOADS.labels("loaded").inc()
        except Refusal as refusal:
            LOADS.labels(refusal.code).inc()
            log.warning("%s", refusal.message)
            if refusal.code == "adapter_failed":
                self._failures[digest] = (time.monotonic(), refusal)
                if len(self._failures) > _MAX_REMEMBERED_FAILURES:
                    self._failures.popitem(last=False)
            raise
        finally:
            slot.loading = None
            slot.size = slot.size if slot.on_disk else 0
            self._drop_if_empty(digest, slot)

    async def _fetch(self, digest: str, slot: _Slot) -> None:
        try:
            size = await asyncio.to_thread(self._catalog.size, digest)
            async with self._room:
                await self._make_room(size)
                slot.size = size
            await asyncio.to_thread(self._catalog.download, digest, self._folder / digest)
        except AdapterError as error:
            raise Refusal(502, "adapter_failed", str(error)) from None
        except (StorageError, OSError) as error:
            log.warning("%s", error)
            raise Refusal(503, "catalog_unavailable", "the adapter can't be fetched from its catalog") from None
        slot.on_disk = True

    async def _make_room(self, size: int) -> None:
        while True:
            held = [(digest, slot) for digest, slot in self._slots.items() if slot.size]
            free_bytes = self._limits.disk_bytes - sum(slot.size for _, slot in held)
            if len(held) < self._limits.adapters and size <= free_bytes:
                return
            unused = next(((digest, slot) for digest, slot in held if not slot.users and not slot.loading), None)
            if unused is None:
                raise Refusal(503, "adapters_full", "every adapter that the engine has room for is in use")
            digest, slot = unused
            if (wait := slot.used_at + self._limits.settle_seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
                continue
            slot.registered = False
            await self._vllm.unload(digest)
            if not slot.users and not slot.loading:
                doomed = (self._folder / digest).rename(self._folder / f".evicted-{digest}")
                del self._slots[digest]
                await asyncio.to_thread(shutil.rmtree, doomed)

    def _drop_if_empty(self, digest: str, slot: _Slot) -> None:
        if not (slot.on_disk or slot.users or slot.loading):
            self._slots.pop(digest, None)
