"""A pod, reduced to what controllers read: the cache holds every pod of the cluster."""

import sys
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from oarlock.controllers.demand import Demand, demand_of
from oarlock.controllers.ownership import OWNER_LABEL, controller_uid
from oarlock.kube.kinds import Json

_NORMAL_WAITS = {"ContainerCreating", "PodInitializing"}
_NONE: dict[str, str] = {}


class Problem(NamedTuple):
    reason: str
    message: str


class Exit(NamedTuple):
    code: int
    reason: str  # such as Error or OOMKilled
    message: str  # the termination message


class Container(NamedTuple):
    name: str
    init: bool
    running: bool
    restarts: int
    waiting: Problem | None
    exit: Exit | None
    previous_exit: Exit | None


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    resource_version: str
    labels: dict[str, str]
    annotations: dict[str, str]  # empty for pods that aren't Oarlock's, as is `containers`
    controller_uid: str | None
    created_at: float  # all times are seconds since the epoch
    bound_at: float | None
    delete_by: float | None  # the end of its grace period, once it is terminating
    node: str | None
    ip: str | None
    phase: str
    ready: bool
    disruption: Problem | None  # why Kubernetes evicted, preempted or rejected it
    unschedulable: str | None  # a scheduler's message
    containers: tuple[Container, ...]
    demand: Demand

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def terminating(self) -> bool:
        return self.delete_by is not None

    @property
    def active(self) -> bool:
        return not self.finished and self.delete_by is None

    def as_json(self) -> Json:
        """Enough of the pod for the scheduler to judge it."""
        metadata = {"namespace": self.namespace, "name": self.name, "labels": self.labels}
        return self.demand.pod | {"metadata": metadata, "spec": self.demand.spec | {"nodeName": self.node}}

    def container(self, name: str) -> Container | None:
        return next((container for container in self.containers if container.name == name), None)

    def problem(self) -> Problem | None:
        """What keeps a container from running, as far as the pod's own status says."""
        for container in self.containers:
            where = f"container {container.name} of pod {self.name}"
            failure = container.exit or (container.previous_exit if container.waiting else None)
            if failure and failure.code:
                last_words = f": {failure.message.strip()}" if failure.message.strip() else ""
                return Problem("ContainerFailed", f"{where} exited with {failure.code} ({failure.reason}){last_words}")
            if container.waiting and container.waiting.reason not in _NORMAL_WAITS:
                return Problem(container.waiting.reason, f"{where}: {container.waiting.message}")
        return None


def reduce_pod(raw: Json) -> Pod:
    metadata, status = raw["metadata"], raw.get("status", {})
    labels = {sys.intern(key): sys.intern(value) for key, value in metadata.get("labels", _NONE).items()}
    ours = OWNER_LABEL in labels
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    scheduled = conditions.get("PodScheduled", _NONE)
    node = raw["spec"].get("nodeName")
    return Pod(
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        labels=labels,
        annotations=metadata.get("annotations", _NONE) if ours else _NONE,
        controller_uid=controller_uid(raw),
        created_at=_seconds(metadata["creationTimestamp"]),
        bound_at=_seconds(scheduled.get("lastTransitionTime") or metadata["creationTimestamp"]) if node else None,
        delete_by=_seconds(metadata["deletionTimestamp"]) if "deletionTimestamp" in metadata else None,
        node=node and sys.intern(node),
        ip=status.get("podIP"),
        phase=sys.intern(status.get("phase", "Pending")),
        ready=conditions.get("Ready", _NONE).get("status") == "True",
        disruption=_disruption(status, conditions.get("DisruptionTarget", _NONE)),
        unschedulable=scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else None,
        containers=_containers(status) if ours else (),
        demand=demand_of(raw),
    )


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _problem(fields: Json) -> Problem:
    return Problem(fields.get("reason", ""), fields.get("message", ""))


def _disruption(status: Json, target: Json) -> Problem | None:
    if target.get("status") == "True":
        return _problem(target)
    return _problem(status) if status.get("phase") == "Failed" and "reason" in status else None


def _containers(status: Json) -> tuple[Container, ...]:
    return tuple(
        Container(
            name=sys.intern(each["name"]),
            init=init,
            running="running" in (state := each.get("state", {})),
            restarts=each.get("restartCount", 0),
            waiting=_problem(state["waiting"]) if "waiting" in state else None,
            exit=_exit(state),
            previous_exit=_exit(each.get("lastState", {})),
        )
        for init, field in ((True, "initContainerStatuses"), (False, "containerStatuses"))
        for each in status.get(field, ())
    )


def _exit(state: Json) -> Exit | None:
    ended = state.get("terminated")
    return Exit(ended["exitCode"], *_problem(ended)) if ended else None
