"""Writes the status of a job that hasn't ended."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from oarlock.api.base import Service
from oarlock.api.training import TrainingJob
from oarlock.controllers.causes import cause_of
from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.pods import SILENT_START_SECONDS
from oarlock.controllers.runtime import Context
from oarlock.controllers.statuses import Finding
from oarlock.controllers.training import conditions
from oarlock.controllers.training.run import Run

PROGRESS_SECONDS = 10
_UNREACHABLE_SECONDS = 120


async def report(
    context: Context,
    resource: TrainingJob,
    run: Run | None,
    pods: Sequence[Pod],
    scheduled: Finding | None,
    service: Service | None,
) -> None:
    """With nothing known of `scheduled` yet, nothing is written: a job that starts at once costs one write."""
    fields: dict[str, object] = {"service": service}
    if resource.spec.suspend:
        findings = conditions.SUSPENDED
        fields["start_time"] = None
    elif run and (run.job.members or not scheduled or scheduled.holds):
        running = conditions.running_finding(run.job, await _problem(context, run, pods))
        findings = [scheduled, running] if scheduled else [running]
    elif scheduled:
        findings = [scheduled, conditions.STARTING if scheduled.holds else conditions.waiting(scheduled)]
    else:
        return
    if scheduled and scheduled.holds and not resource.status.start_time:
        fields["start_time"] = datetime.now(UTC).replace(microsecond=0)
        if resource.spec.active_deadline_seconds:
            context.wake(resource, resource.spec.active_deadline_seconds)
    if run:
        context.wake(resource, PROGRESS_SECONDS)
        await run.write(findings, **fields)
    elif not context.statuses.postpone(resource):
        await context.statuses.update(resource, findings, state=conditions.state_of(findings), **fields)


async def _problem(context: Context, run: Run, pods: Sequence[Pod]) -> Problem | None:
    """Why the first new worker that has not reached the operator hasn't. One is enough: asking costs a request."""
    job, settings = run.job, context.settings
    new = (pod for pod in pods if pod.name in job.members and pod.name not in job.trainers)
    late = [pod for pod in new if pod.active and pod.containers and not job.members[pod.name].contact]
    if not late:
        return None
    context.wake(run.resource, SILENT_START_SECONDS)
    pod = next((pod for pod in late if pod.problem()), late[0])
    waited = time.time() - job.members[pod.name].heard
    problem = await cause_of(context.pods, pod)
    if not problem and pod.phase == "Running" and waited > _UNREACHABLE_SECONDS:
        address = f"{settings.coordinator_host}:{settings.coordinator_port}"
        return Problem("OperatorUnreachable", f"pod {pod.name} runs but has not reached {address}: see its log")
    return problem
