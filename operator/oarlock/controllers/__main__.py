"""The operator's process. Every replica keeps warm caches; the one that holds the Lease acts."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from typing import Any

import uvloop
from prometheus_client import REGISTRY, Gauge

from oarlock.controllers.catalog.controller import CatalogController
from oarlock.controllers.health import serve_health
from oarlock.controllers.manager import Manager, StopRequestedError
from oarlock.controllers.runtime import Context, Controller
from oarlock.controllers.scheduling.controller import SchedulingController
from oarlock.controllers.serving.controller import ServingController
from oarlock.controllers.settings import SETTINGS_VARIABLE, Settings
from oarlock.controllers.state_metrics import StateMetrics
from oarlock.controllers.training.controller import TrainingController
from oarlock.kube.client import Api
from oarlock.kube.connection import Connection
from oarlock.kube.lease import Lease, LeaseLostError

log = logging.getLogger("oarlock")

CONTROLLERS: tuple[type[Controller[Any]], ...] = (
    SchedulingController,
    CatalogController,
    TrainingController,
    ServingController,
)

LEADER = Gauge("oarlock_leader", "Whether this replica holds the lease.")


async def operate(settings: Settings, connection: Connection) -> None:
    # The lease has a client of its own, so that a renewal never waits behind a burst of writes.
    async with Api(connection, settings.watch_seconds) as api, Api(connection) as lease_api:
        identity = f"{socket.gethostname()}:{settings.metrics_port}"
        lease = Lease(lease_api, settings.namespace, "oarlock", identity, settings.lease_seconds)
        api.may_write = lease.held
        LEADER.set_function(lease.held)
        child_kinds = {kind for controller in CONTROLLERS for kind in controller.owns}
        context = Context(api, settings, [controller.resource for controller in CONTROLLERS], child_kinds)
        manager = Manager(connection, context, [controller(context) for controller in CONTROLLERS])
        state_metrics, caches = StateMetrics(context), context.watched
        try:
            async with serve_health(settings, caches), asyncio.TaskGroup() as tasks:
                for cache in caches:
                    tasks.create_task(cache.run())
                for cache in caches:
                    await cache.synced.wait()
                took_over = await lease.acquire()
                tasks.create_task(lease.keep())
                log.info("leading")
                if took_over:  # the watch may lag behind the last leader's last binds
                    await context.pods.cache.sync()
                REGISTRY.register(state_metrics)
                tasks.create_task(manager.run())
        finally:
            await lease.release()


async def run(settings: Settings) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await operate(settings, Connection.load())


def main() -> None:
    settings = Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(settings.log_level)
    # The caches are large and long-lived; at the default threshold the collector would walk them over and over.
    gc.set_threshold(50_000, 20, 100)
    try:
        uvloop.run(run(settings))
    except* LeaseLostError as lost:
        log.error("stopping: %s", lost.exceptions[0])
        sys.exit(1)
    except* (StopRequestedError, asyncio.CancelledError):
        log.info("stopped")


if __name__ == "__main__":
    main()
