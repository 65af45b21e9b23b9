"""Deleting pods that have no more part in a job. Those that ended by themselves stay, for their logs."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from oarlock.api.training import TrainingJob
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.training.run import Run
from oarlock.coordinator.policy import Departure
from oarlock.kube.kinds import kind_of

KEPT_FAILED_PODS = 3
_EXIT_SECONDS = 30  # for agents to exit after the job's end
_LAST_STATUS_SECONDS = 5  # for a kubelet to say why a container died
_LOST_GRACE_SECONDS = 2  # it has nothing to save, and its gang is not placed again before this has passed


async def remove_pods(
    context: Context, resource: TrainingJob, run: Run | None, pods: Sequence[Pod], departures: Mapping[str, Departure]
) -> None:
    """A worker that the coordinator has given notice is deleted only when it has let it go."""
    members, fenced_at = (run.job.members, run.fenced_at) if run else ({}, {})
    failed = sorted((pod for pod in pods if pod.phase == "Failed"), key=lambda pod: pod.created_at)
    unwanted = [*failed[:-KEPT_FAILED_PODS], *(pod for pod in pods if pod.phase == "Succeeded")]
    for pod in pods:
        if not pod.active or pod.name in members:
            continue
        if pod.uid in departures:
            unwanted.append(pod)
        elif pod.name in fenced_at:
            left = fenced_at[pod.name] + _LAST_STATUS_SECONDS - time.time()
            if left > 0:
                context.wake(resource, left)
            else:
                await context.pods.delete(pod, _LOST_GRACE_SECONDS)
    if unwanted:
        await asyncio.gather(*map(context.pods.delete, unwanted))


async def finish(context: Context, resource: TrainingJob, pods: Sequence[Pod]) -> None:
    assert resource.status.completion_time
    age = time.time() - resource.status.completion_time.timestamp()
    ttl = resource.spec.ttl_seconds_after_finished
    if ttl is not None and age >= ttl:
        await context.api.delete(kind_of(TrainingJob), resource.namespace, resource.name, uid=resource.uid)
        return
    if ttl is not None:
        context.wake(resource, ttl - age)
    active = [pod for pod in pods if pod.active]
    if active and age < _EXIT_SECONDS:
        context.wake(resource, _EXIT_SECONDS - age)
        active = [pod for pod in active if pod.phase == "Pending"]
    await asyncio.gather(*map(context.pods.delete, active))
