"""Turns a declared gang and its pods, as the API server admitted them, into the core's gang."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache, reduce

from oarlock import scheduler as core
from oarlock.controllers.demand import Demand
from oarlock.controllers.gangs import INDEX_LABEL, PART_LABEL, Gang, Part
from oarlock.controllers.pod import Pod
from oarlock.controllers.scheduling.ledger import Ledger, grace_of, is_direct
from oarlock.controllers.scheduling.neighbours import FRESH_SECONDS, Neighbours
from oarlock.controllers.scheduling.volumes import Volumes, claim_names
from oarlock.controllers.statuses import Finding

_CEILING_SECONDS = 120
_FIRST_EXCLUSION_SECONDS = 60
_MAX_EXCLUSION_SECONDS = 900


@dataclass(slots=True)
class Record:
    """What the scheduler remembers of a gang. All of it can be lost."""

    entered: core.Gang | None = None
    obstacle: Finding | None = None
    recheck_at: float | None = None
    ceiling_until: float | None = None
    excluded: frozenset[str] = frozenset()
    excluded_until: float = 0
    last_rejection: str = ""
    shapes: dict[str, core.Shape] = field(default_factory=dict)
    samples: dict[str, Pod] = field(default_factory=dict)

    def exclude(self, nodes: frozenset[str], why: str) -> None:
        """The wait grows with the number of nodes tried, so that the search can get through them."""
        self.excluded |= nodes
        self.last_rejection = why
        self.excluded_until = time.time() + min(_FIRST_EXCLUSION_SECONDS * len(self.excluded), _MAX_EXCLUSION_SECONDS)

    def recheck(self, at: float) -> None:
        self.recheck_at = min(self.recheck_at or at, at)


class Intake:
    def __init__(self, snapshot: core.Snapshot, ledger: Ledger, volumes: Volumes, neighbours: Neighbours) -> None:
        self._snapshot = snapshot
        self._ledger = ledger
        self._volumes = volumes
        self._neighbours = neighbours

    def update(self, gang: Gang, record: Record) -> None:
        members = {part.name: gang.members(part.name) for part in gang.spec.parts}
        unplaced = [pod for pods in members.values() for pod in pods if not self._ledger.node_of(pod)]
        running = len(unplaced) < sum(map(len, members.values()))
        record.recheck_at = None
        self._expire(gang, record)
        record.obstacle = self._obstacle(gang, unplaced)
        if not running and (record.obstacle or gang.refusal):
            self.remove(gang, record)
            return
        self._choose_path(gang, unplaced)
        complete = all(len(members[part.name]) >= part.min for part in gang.spec.parts)
        if not (complete or running or record.entered):
            return
        for name, pods in members.items():
            if pods:
                self._learn_shape(gang, record, name, pods, afresh=not running and complete)
        if all(part.name in record.shapes for part in gang.spec.parts):
            wanted = self._build(gang, record, running)
            if wanted != record.entered:
                record.entered = wanted
                self._snapshot.put_gang(wanted)

    def remove(self, gang: Gang, record: Record) -> None:
        if record.entered:
            self.save_service(gang, record)
            self._snapshot.remove_gang(gang.id)
            record.entered = None

    def save_service(self, gang: Gang, record: Record) -> None:
        if record.entered:
            seconds, started_at = self._snapshot.progress(gang.id)
            since = None if started_at is None else datetime.fromtimestamp(int(started_at), UTC)
            gang.service = gang.service.model_copy(update={"seconds": int(seconds), "running_since": since})

    def _expire(self, gang: Gang, record: Record) -> None:
        now = time.time()
        if gang.ceiling is not None:
            record.ceiling_until = record.ceiling_until or now + _CEILING_SECONDS
            if now < record.ceiling_until:
                record.recheck(record.ceiling_until)
            else:
                gang.ceiling = record.ceiling_until = None
        if now < record.excluded_until:
            record.recheck(record.excluded_until)
        else:
            record.excluded, record.last_rejection = frozenset(), ""

    def _obstacle(self, gang: Gang, unplaced: list[Pod]) -> Finding | None:
        for demand in {pod.demand for pod in unplaced}:
            if why := self._volumes.obstacle(gang.owner.namespace, demand):
                return Finding("Scheduled", False, "WaitingForVolume", why, warning=True)
        return None

    def _choose_path(self, gang: Gang, unplaced: list[Pod]) -> None:
        # Pods of one demand differ in labels alone, which only others' anti-affinity looks at.
        distinct = {(pod.demand, _part(pod)): pod for pod in unplaced}.values()
        gang.delegated |= {_part(pod) for pod in distinct if not is_direct(pod) or self._needs_kube_scheduler(pod)}
        gang.delegated |= {_part(pod) for pod in unplaced if self._ledger.is_repelled(pod)}

    def _needs_kube_scheduler(self, pod: Pod) -> bool:
        claims = self._volumes.claims(pod.namespace, pod.demand)
        why = core.why_delegated(
            pod.as_json(),
            claims=claims,
            volumes=self._volumes.bound(claims),
            limited_drivers=self._volumes.limited_drivers.keys(),
        )
        return why is not None

    def _learn_shape(self, gang: Gang, record: Record, part: str, pods: list[Pod], *, afresh: bool) -> None:
        shapes = [self._shape(pod) for pod in {pod.demand: pod for pod in pods}.values()]
        if not afresh and part in record.shapes:
            shapes.insert(0, record.shapes[part])
        record.shapes[part] = reduce(_covering, shapes)
        record.samples[part] = pods[0]

    def _shape(self, pod: Pod) -> core.Shape:
        if not claim_names(pod.demand) and not _refers_to_pods(pod.demand):
            return _plain_shape(pod.demand)
        volumes = self._volumes.bound(self._volumes.claims(pod.namespace, pod.demand))
        return core.shape_from(pod.as_json(), [*volumes.values()])

    def _build(self, gang: Gang, record: Record, running: bool) -> core.Gang:
        spec, service = gang.spec, gang.service
        sample = record.samples[spec.parts[0].name]
        excluded = record.excluded
        for part in gang.delegated & record.samples.keys():
            if (ruled_out := self._neighbours.ruled_out(record.samples[part])) is not None:
                excluded |= ruled_out
                if sum(each.max for each in spec.parts) > sum(pod.node is not None for pod in gang.pods.values()):
                    record.recheck(time.time() + FRESH_SECONDS)
        since = service.running_since.timestamp() if service.running_since else sample.bound_at
        return core.Gang(
            key=gang.id,
            parts=tuple(_core_part(gang, record, part) for part in spec.parts),
            arrival=service.arrived_at.timestamp() if service.arrived_at else sample.created_at,
            namespace=gang.owner.namespace,
            queue=spec.queue or "",
            priority=sample.demand.spec.get("priority", 0),
            may_preempt=sample.demand.spec.get("preemptionPolicy") != "Never",
            preemptible=spec.preemptible,
            can_yield=spec.can_yield,
            endless=spec.endless,
            notice=max(map(grace_of, record.samples.values())),
            required_topology=(spec.topology.required,) if spec.topology and spec.topology.required else (),
            preferred_topology=tuple(spec.topology.preferred) if spec.topology else (),
            gpu_models=spec.gpu_models,
            excluded_nodes=excluded,
            disliked_nodes=spec.avoid_nodes,
            near_nodes=spec.near_nodes,
            service=record.entered.service if record.entered else service.seconds,
            started_at=record.entered.started_at if record.entered else (since if running else None),
        )


def succeeded(gang: Gang, part: str) -> int:
    return sum(pod.phase == "Succeeded" and not pod.terminating and _part(pod) == part for pod in gang.pods.values())


def _core_part(gang: Gang, record: Record, part: Part) -> core.Part:
    labels = {key: value for key, value in record.samples[part.name].labels.items() if key != INDEX_LABEL}
    shape = record.shapes[part.name]
    if done := succeeded(gang, part.name):
        # It is finishing: the places of pods that are done need no repair, and it should not grow.
        return core.Part(part.name, shape, max(min(part.min - done, len(gang.members(part.name))), 1), labels=labels)
    maximum = part.max if gang.ceiling is None else max(min(part.max, gang.ceiling), part.min)
    return core.Part(part.name, shape, part.min, maximum, part.multiple_of, labels)


def _covering(one: core.Shape, other: core.Shape) -> core.Shape:
    """A shape that fits only where both do: an admission webhook may treat a part's pods differently."""
    if one == other:
        return one
    requests = dict(one.requests)
    for resource, amount in other.requests:
        requests[resource] = max(requests.get(resource, 0), amount)
    rules = one.rules._replace(
        required=tuple(dict.fromkeys(one.rules.required + other.rules.required)),
        tolerations=tuple(each for each in one.rules.tolerations if each in other.rules.tolerations),
    )
    return one._replace(requests=tuple(sorted(requests.items())), rules=rules)


def _part(pod: Pod) -> str:
    return pod.labels.get(PART_LABEL, "")


def _refers_to_pods(demand: Demand) -> bool:
    return "topologySpreadConstraints" in demand.spec or "podAntiAffinity" in demand.spec.get("affinity", ())


@lru_cache(maxsize=4096)
def _plain_shape(demand: Demand) -> core.Shape:
    return core.shape_from(demand.pod | {"metadata": {}}, [])
