"""A job whose pods have reached a kubelet, as the coordinator sees it. A job that only waits costs none of this."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from oarlock.api.training import TrainingJob
from oarlock.controllers.gangs import rank_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.statuses import Finding
from oarlock.controllers.training.conditions import final_findings, outcome_of, running_finding, state_of
from oarlock.controllers.training.pod_fates import ending_of
from oarlock.controllers.training.worker_pods import notice_seconds, trainer_name
from oarlock.coordinator.job import Job
from oarlock.coordinator.policy import Departure, Policy, Seat, Timing
from oarlock.coordinator.session import Session

# Replacing a pod can wait this long, so that the API server has only the new generation to store during a recovery.
_UNHURRIED_SECONDS = 0.2


def policy_of(resource: TrainingJob) -> Policy:
    workers, failures = resource.spec.workers, resource.spec.failure_policy
    return Policy(
        min_workers=workers.min,
        max_workers=workers.max or workers.min,
        multiple_of=workers.multiple_of,
        max_restarts=failures.max_restarts,
        fatal_exit_codes=tuple(failures.fatal_exit_codes),
        backoff_seconds=failures.backoff_seconds,
        hang_seconds=failures.hang_timeout_seconds,
        recovery_seconds=failures.recovery_timeout_seconds,
        notice_seconds=notice_seconds(resource),
        replace_slow=failures.slow_workers == "Replace",
        first_worker_decides=resource.spec.runtime == "ray",
    )


class Run:
    def __init__(self, context: Context, resource: TrainingJob) -> None:
        self.resource = resource
        self.job = Job(policy_of(resource), Timing(), resource.status, time.time())
        self.job.outcome = outcome_of(resource)
        self.session = Session(self.job, self)
        self.fenced_at: dict[str, float] = {}
        self.ended_at = resource.status.completion_time
        self._context = context
        self._writing = asyncio.Lock()

    def observe(self, resource: TrainingJob, pods: Sequence[Pod], departures: Mapping[str, Departure]) -> None:
        """`pods` are those that have a node or are about to get one."""
        job, now, trainer = self.job, time.time(), trainer_name(resource)
        self.resource, job.policy = resource, policy_of(resource)
        is_ready = self._context.node_is_ready
        ranked = sorted(pods, key=rank_of)
        job.seat(
            [Seat(p.name, p.node or "", not p.node or is_ready(p.node), departures.get(p.uid)) for p in ranked], now
        )
        for pod in pods:
            if job.outcome or not (ending := ending_of(pod, trainer)):
                continue
            if ending.fatal:
                failure = job.describe(job.members.get(pod.name), 0, ending.cause, ending.reason, ending.message, now)
                job.blame(failure, now, fatal=True)
            job.lose(pod.name, ending.cause, ending.reason, ending.message, now, ending.exit_code)
        self.fenced_at = {name: self.fenced_at.get(name, now) for name in job.fenced}
        self.session.stir()

    def is_spent(self) -> bool:
        """Whether it knows nothing that the status doesn't."""
        job = self.job
        return not (job.trainers or job.fenced or job.members) and time.time() > job.ledger.launch_after

    async def write(self, findings: Sequence[Finding] = (), **fields: Any) -> None:
        """The record is taken under a lock, so that an older generation is never written over a newer one."""
        async with self._writing:
            job, resource = self.job, self.resource
            fields |= job.record()
            if job.outcome:
                findings = final_findings(job.outcome)
                self.ended_at = self.ended_at or datetime.now(UTC).replace(microsecond=0)
                fields["completion_time"] = self.ended_at
            elif not findings:
                findings = [running_finding(job, None)]
            events, job.events = job.events, []
            for event in events:
                self._context.events.record(resource, event.reason, event.message, warning=event.warning)
            await self._context.statuses.update(resource, findings, state=state_of(findings), **fields)

    async def store(self, job: Job) -> None:
        await self.write()

    def changed(self, job: Job) -> None:
        self._context.wake(self.resource, _UNHURRIED_SECONDS)
