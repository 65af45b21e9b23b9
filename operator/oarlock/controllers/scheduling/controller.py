"""The scheduling loop, and the Queues that it is configured by."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from prometheus_client import Counter, Gauge, Histogram

from oarlock import scheduler as core
from oarlock.api.queue import Queue, Usage
from oarlock.controllers.gangs import Gang, Notice
from oarlock.controllers.runtime import Context, Controller
from oarlock.controllers.scheduling.binder import Binder
from oarlock.controllers.scheduling.errands import Errands
from oarlock.controllers.scheduling.intake import Intake, Record
from oarlock.controllers.scheduling.ledger import Ledger, notice_on, notice_patch
from oarlock.controllers.scheduling.neighbours import Neighbours
from oarlock.controllers.scheduling.reporter import Reporter
from oarlock.controllers.scheduling.volumes import Volumes
from oarlock.controllers.statuses import Finding
from oarlock.scheduler.resources import format_amount, is_gpu

log = logging.getLogger(__name__)

CYCLE_SECONDS = Histogram(
    "oarlock_scheduler_cycle_duration_seconds",
    "Time from taking in changes to having acted on the decisions.",
    buckets=(0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5),
)
WAITING = Gauge("oarlock_scheduler_waiting_gangs", "Gangs that wait for room or quota.")
VACATED = Counter("oarlock_scheduler_preemptions", "Gangs told to give up pods.", ["action", "cause"])

_NOTICES: dict[core.Action, Literal["Shrunk", "Moved", "Paused", "Preempted"]] = {
    core.Action.SHRINK: "Shrunk",
    core.Action.MOVE: "Moved",
    core.Action.PAUSE: "Paused",
    core.Action.EVICT: "Preempted",
}
_QUEUE_STATUS_SECONDS = 2


class SchedulingController(Controller[Queue]):
    resource = Queue

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.settings.scheduler
        policy = core.Policy(
            min_run_time=settings.minimum_run_seconds,
            resize_cooldown=settings.resize_cooldown_seconds,
            repair_timeout=settings.bind_deadline_seconds,
        )
        self._snapshot = core.Snapshot(policy)
        self._changed = asyncio.Event()
        self._changed_gangs: dict[str, None] = {}
        self._records: dict[str, tuple[Gang, Record]] = {}
        self._rechecks: dict[str, asyncio.TimerHandle] = {}
        self._with_claims: set[str] = set()
        self._queues: dict[str, core.Queue] = {}
        self._errands = Errands(context.pods)
        self._has_cycled = False
        self._ledger = ledger = Ledger(context, self._snapshot)
        volumes = Volumes(context, self._volumes_changed)
        self._intake = Intake(self._snapshot, ledger, volumes, Neighbours(context))
        self._binder = Binder(context, self._snapshot, ledger, self._errands)
        self._reporter = Reporter(context, self._snapshot, self._binder)
        WAITING.set_function(lambda: self._reporter.waiting)

    async def run(self) -> None:
        self._ledger.open(self._changed.set)
        self._changed_gangs = dict.fromkeys(self.context.gangs.by_id)
        self.context.gangs.on_change = self._gang_changed
        await asyncio.gather(self._schedule(), self._reporter.run())

    async def reconcile(self, resource: Queue) -> None:
        spec, status = resource.spec, resource.status
        queue = core.Queue(
            resource.name,
            guaranteed=core.parse_amounts(spec.quota),
            borrowing_limit=core.parse_amounts(spec.borrowing_limit),
            weight=spec.weight,
            namespaces=frozenset(spec.namespaces) or None,
        )
        if queue != self._queues.get(resource.name):
            stored = core.Usage(status.usage.average_gpus, status.usage.at.timestamp()) if status.usage else None
            self._snapshot.put_queue(queue, stored)
            self._queues[resource.name] = queue
            self._changed.set()
        self.context.wake(resource, _QUEUE_STATUS_SECONDS)
        if not self._has_cycled:  # nothing is charged to the queue yet
            return
        amounts = {name: amount for name, amount in self._snapshot.allocated(resource.name).items() if amount}
        allocated = {name: format_amount(name, amount) for name, amount in sorted(amounts.items())}
        usage = status.usage
        # Between changes the average follows from the allocation, so it needs no writes of its own.
        if allocated != status.allocated:
            now = datetime.now(UTC).replace(microsecond=0)
            usage = Usage(average_gpus=round(self._snapshot.usage(resource.name, now.timestamp()).average, 4), at=now)
        await self.context.statuses.update(
            resource,
            [Finding("Ready", True, "Active", "Jobs can use this queue.")],
            allocated=allocated,
            gpus=sum(amount for name, amount in amounts.items() if is_gpu(name)),
            usage=usage,
        )

    def forget(self, resource: Queue) -> None:
        if self._queues.pop(resource.name, None):
            self._snapshot.remove_queue(resource.name)
            self._changed.set()

    async def _schedule(self) -> None:
        while True:
            self._changed.clear()
            with CYCLE_SECONDS.time():
                wake_at = self._cycle()
            await asyncio.sleep(0)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if wake_at is None else max(wake_at - time.time(), 0.01)):
                    await self._changed.wait()

    def _cycle(self) -> float | None:
        changed, self._changed_gangs = self._changed_gangs, {}
        for gang_id in changed:
            self._take_in(gang_id)
        outcome = core.cycle(self._snapshot, time.time())
        for decision in outcome.decisions:
            gang, record = self._records[decision.gang]
            if isinstance(decision, core.Place):
                self._binder.accept(gang, record, decision)
            else:
                self._vacate(gang, decision)
        decided = {decision.gang: None for decision in outcome.decisions}
        for gang_id in decided:
            self._take_in(gang_id)
            self._changed.set()  # the binder may have given seats back
        for gang_id in changed | decided | outcome.reasons:
            if gang_id in self._records:
                self._intake.save_service(*self._records[gang_id])
                self._reporter.update(*self._records[gang_id])
        self._reporter.cluster_changed()
        self._has_cycled = True
        return outcome.wake_at

    def _take_in(self, gang_id: str) -> None:
        gang = self.context.gangs.by_id.get(gang_id)
        if timer := self._rechecks.pop(gang_id, None):
            timer.cancel()
        if gang_id in self._records and self._records[gang_id][0] is not gang:
            self._binder.abandon(gang_id)
            self._intake.remove(*self._records.pop(gang_id))
            self._reporter.forget(gang_id)
            self._with_claims.discard(gang_id)
        if gang is None:
            return
        if gang_id not in self._records:
            self._records[gang_id] = gang, Record()
        record = self._records[gang_id][1]
        for pod in gang.pods.values():
            if pod.uid not in gang.leaving and (noticed := notice_on(pod)):
                gang.leaving[pod.uid] = noticed[0]
                self.context.wake(gang.owner)
            if pod.demand.spec["volumes"]:
                self._with_claims.add(gang_id)
        try:
            self._intake.update(gang, record)
        except ValueError as error:
            self._intake.remove(gang, record)
            record.obstacle = Finding("Scheduled", False, "Invalid", str(error), warning=True)
        self._binder.advance(gang, record)
        if record.recheck_at is not None:
            delay = max(record.recheck_at - time.time(), 0.05)
            self._rechecks[gang_id] = asyncio.get_running_loop().call_later(delay, self._gang_changed, gang_id)

    def _vacate(self, gang: Gang, decision: core.Vacate) -> None:
        VACATED.labels(decision.action.value, decision.cause.value).inc()
        notice = Notice(_NOTICES[decision.action], self._reporter.in_words(decision.message))
        log.info("%s/%s: %s", gang.owner.namespace, gang.owner.name, notice.message)
        self._binder.give_up_seats(gang.id, decision.pods)
        for uid in decision.pods:
            if pod := gang.pods.get(uid):
                gang.leaving[uid] = notice
                self._errands.insist(partial(self.context.pods.patch, pod, notice_patch(pod, notice)))
        if decision.action is core.Action.SHRINK:
            self.context.events.record(gang.owner, notice.reason, notice.message)
        self.context.wake(gang.owner)

    def _gang_changed(self, gang_id: str) -> None:
        self._changed_gangs[gang_id] = None
        self._changed.set()

    def _volumes_changed(self) -> None:
        for gang_id in self._with_claims:
            self._gang_changed(gang_id)
