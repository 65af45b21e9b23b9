"""The seam between controllers and the scheduler.

A controller declares a gang on every reconcile and keeps its pods in being; only the scheduler binds them:

    gang = gangs.declare(job, GangSpec("workers", (Part("worker", 2, 8),)))
    await gangs.create_pods(gang, [NewPod("worker", index, manifest) for index in free[: gang.missing("worker")]])
    for pod in gang.pods.values():
        if pod.uid in gang.leaving: ...   # give notice, then delete the pod

The scheduler itself deletes pods only to roll back a gang that could not be bound whole, or to have one made again for
kube-scheduler. Controllers replace those like any lost pod, and blame nobody.
"""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from oarlock.api.base import GROUP, Resource, Service, Topology
from oarlock.controllers.ownership import OWNER_LABEL
from oarlock.controllers.pod import Pod
from oarlock.controllers.pods import Pods
from oarlock.controllers.statuses import Finding
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import Json

SCHEDULER_NAME = "oarlock"
GATE = f"{GROUP}/gang"
GANG_LABEL = f"{GROUP}/gang"
PART_LABEL = f"{GROUP}/part"
INDEX_LABEL = f"{GROUP}/index"

_MAX_REFUSAL_BACKOFF_SECONDS = 30


class Part(NamedTuple):
    """Pods of one kind. At most one part of a gang is elastic."""

    name: str
    min: int
    max: int
    multiple_of: int = 1


class GangSpec(NamedTuple):
    name: str  # a label value, unique within the owner
    parts: tuple[Part, ...]
    queue: str | None = None
    topology: Topology | None = None
    gpu_models: tuple[str, ...] = ()
    can_yield: bool = False  # it loses no work by being stopped with notice
    preemptible: bool = True
    endless: bool = False  # it never finishes by itself, like a serving replica
    avoid_nodes: frozenset[str] = frozenset()  # used only when nothing else fits
    near_nodes: frozenset[str] = frozenset()


class NewPod(NamedTuple):
    part: str
    rank: int  # lower ranks are placed first and neighbours close together; it becomes INDEX_LABEL
    manifest: Json


class Notice(NamedTuple):
    """Why a pod must give up its GPUs. With anything but `Shrunk`, the whole gang goes and waits again."""

    reason: Literal["Shrunk", "Moved", "Paused", "Preempted"]
    message: str


@dataclass(slots=True, eq=False)
class Gang:
    """Controllers read this; `Gangs` and the scheduler write it, and wake the owner when they do."""

    id: str
    owner: Resource
    spec: GangSpec
    pods: dict[str, Pod]  # by uid; finished and terminating ones too
    service: Service  # changes with `scheduled`: keep it in the status, and hand it back to `declare`
    leaving: dict[str, Notice] = field(default_factory=dict)  # by pod uid
    discarded: set[str] = field(default_factory=set)  # uids of pods that the scheduler is deleting
    granted: dict[str, int] = field(default_factory=dict)  # sizes that the scheduler holds room for, by part
    verdict: Finding | None = None
    refusal: Finding | None = None
    refusals: int = 0
    ceiling: int | None = None  # the size beyond which the API server last refused it pods
    create_after: float = 0
    delegated: set[str] = field(default_factory=set)  # parts whose pods kube-scheduler binds

    @property
    def scheduled(self) -> Finding | None:
        """The Scheduled condition, or None for the moment in which nothing is known yet: write no status then."""
        return self.verdict if self.verdict and self.verdict.holds else self.refusal or self.verdict

    def members(self, part: str) -> list[Pod]:
        """The part's pods, bound or not, that are here to stay, by rank."""
        pods = (pod for pod in self.pods.values() if pod.labels.get(PART_LABEL) == part and self.keeps(pod))
        return sorted(pods, key=rank_of)

    def keeps(self, pod: Pod) -> bool:
        return pod.active and pod.uid not in self.leaving and pod.uid not in self.discarded

    def missing(self, part: str) -> int:
        """How many pods to create now. Removing those above `max` is the controller's business."""
        bounds = next(each for each in self.spec.parts if each.name == part)
        wanted = min(max(bounds.min, self.granted.get(part, 0)), bounds.max)
        return max(wanted - len(self.members(part)), 0)


def rank_of(pod: Pod) -> int:
    index = pod.labels.get(INDEX_LABEL, "")
    return int(index) if index.isdecimal() else 0


def gang_id_of(pod: Pod) -> str | None:
    """The namespace is part of it, so labels can't put a pod into another tenant's gang."""
    name, owner = pod.labels.get(GANG_LABEL), pod.labels.get(OWNER_LABEL)
    return f"{pod.namespace}/{owner}/{name}" if name and owner and owner == pod.controller_uid else None


class Gangs:
    def __init__(self, pods: Pods, wake: Callable[[str, float], None]) -> None:
        self._pods = pods
        self._wake = wake
        self._members: dict[str, dict[str, Pod]] = {}
        self._by_owner: dict[str, dict[str, Gang]] = {}
        self.by_id: dict[str, Gang] = {}
        self.on_change: Callable[[str], None] = lambda _: None
        pods.cache.listen(self._index)

    def declare(self, owner: Resource, spec: GangSpec, service: Service | None = None) -> Gang:
        """Call it before anything that can fail: after a restart, scheduling begins once all were reconciled."""
        id = f"{owner.namespace}/{owner.uid}/{spec.name}"
        gang = self.by_id.get(id)
        if gang is None:
            pods = self._members.setdefault(id, {})
            service = service or Service()
            gang = self.by_id[id] = Gang(id, owner, spec, pods, service if pods else _arriving(owner, spec, service))
            self._by_owner.setdefault(owner.uid, {})[spec.name] = gang
            self.on_change(id)
        elif gang.spec != spec:
            gang.spec = spec
            self.on_change(id)
        if gang.owner.metadata.generation != owner.metadata.generation:
            gang.create_after = 0
        gang.owner = owner
        return gang

    def of(self, owner: Resource) -> list[Gang]:
        return [*self._by_owner.get(owner.uid, {}).values()]

    def withdraw(self, gang: Gang) -> None:
        """For a gang that finished, is suspended or drains. Its pods keep their GPUs until they are gone."""
        if self.by_id.get(gang.id) is not gang:
            return
        if since := gang.service.running_since:
            gang.service = Service(seconds=gang.service.seconds + int(time.time() - since.timestamp()))
        del self.by_id[gang.id]
        del self._by_owner[gang.owner.uid][gang.spec.name]
        if not self._by_owner[gang.owner.uid]:
            del self._by_owner[gang.owner.uid]
        if not gang.pods:
            del self._members[gang.id]
        self.on_change(gang.id)

    async def create_pods(self, gang: Gang, new: Sequence[NewPod]) -> None:
        """All or none. A refusal, as by a ResourceQuota, shows in `gang.scheduled` and is tried again with backoff."""
        if not new:
            return
        if (delay := gang.create_after - time.monotonic()) > 0:
            self._wake(gang.owner.uid, delay)
            return
        creations = (self._pods.create(gang.owner, _member(gang, pod)) for pod in new)
        results = await asyncio.gather(*creations, return_exceptions=True)
        errors = [result for result in results if isinstance(result, BaseException)]
        refusal = next((each for each in errors if isinstance(each, ApiError) and _is_final(each)), None)
        if refusal and all(len(gang.members(part.name)) >= part.min for part in gang.spec.parts):
            gang.ceiling = gang.granted[new[0].part] = len(gang.members(new[0].part))
            self.on_change(gang.id)
        elif refusal:
            await self._give_up(gang, refusal)
        elif errors:
            raise errors[0]
        elif gang.refusal:
            gang.refusal = None
            self.on_change(gang.id)

    def back_off(self, gang: Gang, refusal: Finding) -> None:
        """Makes the gang wait, longer each time, before it gets new pods."""
        gang.refusal = refusal
        gang.refusals += 1
        delay = min(0.5 * 2 ** min(gang.refusals, 10), _MAX_REFUSAL_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        gang.create_after = time.monotonic() + delay
        self._wake(gang.owner.uid, 0)
        self.on_change(gang.id)

    async def _give_up(self, gang: Gang, error: ApiError) -> None:
        # Two gangs that each kept half of a quota would wait for each other for ever.
        await asyncio.gather(*(self._pods.delete(pod) for pod in [*gang.pods.values()] if not pod.node))
        cause = error.cause
        reason = "ResourceQuota" if " quota: " in cause else "PodRefused"
        # The numbers in a quota's message differ from try to try, which is no news.
        known = gang.refusal if gang.refusal and gang.refusal.reason == reason == "ResourceQuota" else None
        message = f"The API server refuses its pods: {cause}"
        self.back_off(gang, known or Finding("Scheduled", False, reason, message, warning=True))

    def _index(self, before: Pod | None, after: Pod | None) -> None:
        was, now = before and gang_id_of(before), after and gang_id_of(after)
        if before and was and was != now:
            members = self._members[was]
            del members[before.uid]
            if gang := self.by_id.get(was):
                gang.leaving.pop(before.uid, None)
                gang.discarded.discard(before.uid)
            elif not members:
                del self._members[was]
            self.on_change(was)
        if after and now:
            self._members.setdefault(now, {})[after.uid] = after
            self.on_change(now)


def _arriving(owner: Resource, spec: GangSpec, service: Service) -> Service:
    metadata = owner.metadata
    if metadata.generation == 1 and metadata.creation_timestamp and not spec.endless:
        # Timestamps are whole seconds. Within one, the resource version tells which was created first.
        fraction = timedelta(seconds=-1, microseconds=int(metadata.resource_version) % 1_000_000)
        return Service(seconds=service.seconds, arrived_at=service.arrived_at or metadata.creation_timestamp + fraction)
    # Time spent suspended earns no seniority.
    return Service(seconds=service.seconds, arrived_at=datetime.now(UTC) - timedelta(seconds=service.seconds))


def _is_final(error: ApiError) -> bool:
    return error.is_refusal and error.status != 409  # a name that an old pod still has will soon be free


def _member(gang: Gang, pod: NewPod) -> Json:
    metadata = pod.manifest.get("metadata", {})
    labels = metadata.get("labels", {}) | {GANG_LABEL: gang.spec.name, PART_LABEL: pod.part, INDEX_LABEL: str(pod.rank)}
    binder = (
        _for_kube_scheduler(pod.manifest["spec"]) if pod.part in gang.delegated else {"schedulerName": SCHEDULER_NAME}
    )
    return {"metadata": metadata | {"labels": labels}, "spec": pod.manifest["spec"] | binder}


def _for_kube_scheduler(spec: Json) -> Json:
    """The pod waits behind a gate until the scheduler has chosen its node and pinned it there."""
    fields: Json = {"schedulingGates": [{"name": GATE}]}
    if constraints := spec.get("topologySpreadConstraints"):
        # By default only nodes that pass a pod's node affinity count, so a pinned pod would meet any spread.
        fields["topologySpreadConstraints"] = [each | {"nodeAffinityPolicy": "Ignore"} for each in constraints]
    return fields
