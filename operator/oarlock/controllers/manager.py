"""Runs controllers: kopf delivers the resources' events, and a work queue turns them into reconciles."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

import kopf
from prometheus_client import Counter, Gauge, Histogram

from oarlock.api.base import GROUP, VERSION, Resource
from oarlock.controllers.runtime import Context, Controller
from oarlock.controllers.statuses import GoneError
from oarlock.kube.cache import Cache
from oarlock.kube.client import PAGE_SIZE, STALLED_AFTER, ApiError
from oarlock.kube.connection import Connection

log = logging.getLogger(__name__)

RECONCILE_SECONDS = Histogram("oarlock_reconcile_duration_seconds", "Time of one reconcile.", ["kind"])
RECONCILE_ERRORS = Counter("oarlock_reconcile_errors", "Reconciles that failed and will be tried again.", ["kind"])
QUEUE_DEPTH = Gauge("oarlock_reconcile_queue_depth", "Resources that wait to be reconciled.")

_WORKERS = 64


class Manager:
    def __init__(self, connection: Connection, context: Context, controllers: Sequence[Controller[Any]]) -> None:
        self._connection = connection
        self._context = context
        self._controllers = {controller.resource: controller for controller in controllers}
        self._never_reconciled: set[str] = set()
        self._all_reconciled = asyncio.Event()
        self._reconciling: set[str] = set()
        self._deleted_meanwhile: dict[str, Resource] = {}
        for cache in context.resources.caches.values():
            cache.listen(self._changed)
            RECONCILE_ERRORS.labels(cache.kind.name)  # a rate needs the zero before the first error
        QUEUE_DEPTH.set_function(lambda: len(context.queue))

    async def run(self) -> None:
        """The other caches must be in sync before this starts."""
        caches = self._context.resources.caches.values()
        await asyncio.gather(*(cache.sync() for cache in caches))
        self._never_reconciled = {resource.uid for cache in caches for resource in cache}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            tasks.create_task(self._sweep())
            tasks.create_task(self._context.events.run())
            tasks.create_task(self._context.statuses.run())
            tasks.create_task(self._context.queue.run(self._reconcile, _WORKERS))
            if self._never_reconciled:
                await self._all_reconciled.wait()
            for controller in self._controllers.values():
                tasks.create_task(controller.run())

    async def _watch(self) -> None:
        """Only event handlers are registered, because kopf's other kinds write annotations and finalizers."""
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            return kopf.AiohttpSession(server=self._connection.server, aiohttp_session=self._connection.session())

        for cache in self._context.resources.caches.values():
            _feed(cache, registry)
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.watching.server_timeout = self._context.settings.watch_seconds
        settings.watching.client_timeout = self._context.settings.watch_seconds * STALLED_AFTER
        settings.watching.chunk_size = PAGE_SIZE
        settings.queueing.idle_timeout = 1
        await kopf.operator(registry=registry, settings=settings, standalone=True, clusterwide=True)
        raise StopRequestedError

    async def _sweep(self) -> None:
        """kopf does not report what was deleted during a gap in its watch."""
        while True:
            await asyncio.sleep(self._context.settings.watch_seconds)
            for cache in self._context.resources.caches.values():
                try:
                    await cache.relist(only_deletions=True)
                except ApiError as error:
                    log.warning("cannot list %s: %s", cache.kind.plural, error)

    def _changed(self, before: Resource | None, after: Resource | None) -> None:
        if after and not after.metadata.deletion_timestamp:
            if not before or before.metadata.generation != after.metadata.generation:
                self._context.wake(after)
        elif gone := after or before:
            self._forget(gone)

    def _forget(self, resource: Resource) -> None:
        if resource.uid in self._reconciling:
            self._deleted_meanwhile[resource.uid] = resource
            return
        for gang in self._context.gangs.of(resource):
            self._context.gangs.withdraw(gang)
        self._controllers[type(resource)].forget(resource)
        self._count_as_reconciled(resource.uid)

    def _count_as_reconciled(self, uid: str) -> None:
        if uid in self._never_reconciled:
            self._never_reconciled.remove(uid)
            if not self._never_reconciled:
                self._all_reconciled.set()

    async def _reconcile(self, uid: str) -> None:
        resource = self._context.resources.by_uid(uid)
        if resource is None or resource.metadata.deletion_timestamp:
            self._count_as_reconciled(uid)
            return
        started = time.monotonic()
        self._reconciling.add(uid)
        try:
            await self._controllers[type(resource)].reconcile(resource)
        except GoneError:
            pass
        except Exception as error:
            RECONCILE_ERRORS.labels(resource.kind).inc()
            where = f"{resource.kind} {resource.namespace}/{resource.name}"
            log.warning("%s: %s", where, error, exc_info=not isinstance(error, ApiError))
            raise
        finally:
            self._reconciling.remove(uid)
            self._count_as_reconciled(uid)
            RECONCILE_SECONDS.labels(resource.kind).observe(time.monotonic() - started)
            if deleted := self._deleted_meanwhile.pop(uid, None):
                self._forget(deleted)


class StopRequestedError(Exception):
    """kopf took a signal to stop."""


def _feed(cache: Cache[Any], registry: kopf.OperatorRegistry) -> None:
    @kopf.on.event(GROUP, VERSION, cache.kind.plural, id=cache.kind.plural, registry=registry)
    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        cache.apply(event["type"], dict(event["object"]))
