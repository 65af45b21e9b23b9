"""What a pod's own status says about why it has ended, or must."""

from typing import NamedTuple

from oarlock.api.training_status import Cause
from oarlock.controllers.gangs import Gang
from oarlock.controllers.pod import Pod
from oarlock.controllers.training.worker_pods import INJECTOR
from oarlock.coordinator.policy import Departure
from oarlock_workers.agent.protocol import INVALID_COMMAND

_EVICTIONS = {
    "DeletionByPodGC",
    "DeletionByTaintManager",
    "Evicted",
    "EvictionByEvictionAPI",
    "PreemptionByScheduler",
    "Terminated",
    "TerminationByKubelet",
}


class Ending(NamedTuple):
    cause: Cause
    reason: str
    message: str
    exit_code: int | None = None
    fatal: bool = False


def ending_of(pod: Pod, trainer: str) -> Ending | None:
    """The agent outlives the script's failures, so a trainer container that has ended means something else."""
    container = pod.container(trainer)
    ended = container.exit if container else None
    if not (ended or pod.finished):
        return None
    if pod.disruption:
        reason, message = pod.disruption
        if reason not in _EVICTIONS:
            return Ending("Infrastructure", "Rejected", f"{reason}: {message}")
        return Ending("User" if "exceed" in message else "Preemption", "Evicted", message)
    for each in pod.containers:
        if each.init and each.exit and each.exit.code and not ended:
            cause: Cause = "Infrastructure" if each.name == INJECTOR else "User"
            message = f"Init container {each.name}: {each.exit.message.strip() or each.exit.reason}"
            return Ending(cause, "InitContainerFailed", message, each.exit.code)
    if not ended:
        return Ending("Infrastructure", "WorkerLost", "The pod ended")
    if ended.reason == "OOMKilled":
        return Ending("User", "OutOfMemory", "The container ran out of memory", ended.code)
    not_found = ended.reason in ("StartError", "ContainerCannotRun") and 'exec: "' in ended.message
    if not_found or ended.code == INVALID_COMMAND:
        return Ending("User", "InvalidCommand", ended.message.strip(), fatal=True)
    return Ending("Infrastructure", "WorkerLost", ended.message.strip() or "The container ended", ended.code)


def departure_of(pod: Pod, gang: Gang | None) -> Departure | None:
    if notice := gang and gang.leaving.get(pod.uid):
        return Departure(notice.reason, notice.message, notice.reason != "Shrunk", pod.delete_by)
    if pod.terminating:
        reason, message = ("Evicted", pod.disruption.message) if pod.disruption else ("Deleted", "The pod was deleted")
        return Departure(reason, message, deadline=pod.delete_by)
    return None
