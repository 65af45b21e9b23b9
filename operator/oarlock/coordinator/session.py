"""Drives one job's state machine: decides as soon as anything changes, stores what must be stored, then sends."""

import asyncio
import logging
import time
from typing import Protocol

import orjson

from oarlock.coordinator.job import Job
from oarlock.coordinator.steering import decide

log = logging.getLogger(__name__)

_TICKS_A_BEAT = 4
_RETRY_SECONDS = 0.25


class Keeper(Protocol):
    """Where a job's state goes."""

    async def store(self, job: Job) -> None:
        """Makes the generation and the outcome durable. It is called again if it raises."""

    def changed(self, job: Job) -> None:
        """Something that users or the pods' owner should know of has happened. There is no hurry."""


class Session:
    def __init__(self, job: Job, keeper: Keeper) -> None:
        self.job = job
        self.connections: dict[str, asyncio.StreamWriter] = {}
        self._keeper = keeper
        self._stirred = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def stir(self) -> None:
        """Any number of calls before the next turn of the event loop cost one decision."""
        self._stirred.set()

    def close(self) -> None:
        self._task.cancel()
        for connection in self.connections.values():
            connection.close()

    async def _run(self) -> None:
        job = self.job
        stored, shown = (job.generation, job.outcome), self._digest()
        while True:
            changing = job.members and (job.ending or time.time() - job.began_at < job.timing.beat)
            tick = asyncio.get_running_loop().call_later(
                job.timing.beat / (_TICKS_A_BEAT if changing else 1), self.stir
            )
            await self._stirred.wait()
            tick.cancel()
            self._stirred.clear()
            try:
                # An order is meant for the agent as it was known then, not for a later connection.
                orders = [(self.connections.get(order.worker), order) for order in decide(job, time.time())]
            except Exception:
                log.exception("cannot decide for a job")
                continue
            while stored != (decided := (job.generation, job.outcome)):
                try:
                    await self._keeper.store(job)
                    stored = decided
                except Exception as error:
                    log.warning("cannot store generation %d: %s", job.generation, error)
                    await asyncio.sleep(_RETRY_SECONDS)
            for connection, order in orders:
                if connection:
                    send(connection, order.kind, **order.fields)
            if job.events or shown != self._digest():
                shown = self._digest()
                self._keeper.changed(job)

    def _digest(self) -> tuple[object, ...]:
        """Changes with everything in the status but the progress, which may not cause writes at the rate of steps."""
        job = self.job
        started = job.tracker.step > 0
        return job.generation, job.ending, job.outcome, len(job.fenced), job.library, job.slow_worker, started


def send(connection: asyncio.StreamWriter, kind: str, **fields: object) -> None:
    if not connection.is_closing():
        connection.write(orjson.dumps({"type": kind, **fields}, option=orjson.OPT_APPEND_NEWLINE))
