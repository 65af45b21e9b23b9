"""Binds a gang's pods to the seats that the core gave it, or rolls the gang back.

No pod is bound before there is one for every seat. Binds then go out together, but they are not atomic: if one is
refused, or the deadline passes, the pods of that placement are deleted and their controller makes new ones.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from prometheus_client import Counter as MetricCounter

from oarlock import scheduler as core
from oarlock.controllers.demand import PINNED_ANNOTATION, pinned
from oarlock.controllers.gangs import GATE, Gang, Notice
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.scheduling.errands import Errands
from oarlock.controllers.scheduling.intake import Record
from oarlock.controllers.scheduling.ledger import Ledger, is_direct
from oarlock.controllers.statuses import Finding
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import POD

log = logging.getLogger(__name__)

BOUND = MetricCounter("oarlock_scheduler_pods_placed", "Pods bound, or pinned for kube-scheduler.", ["path"])
ROLLBACKS = MetricCounter("oarlock_scheduler_rollbacks", "Placements that could not be bound whole.")

OWN_MARK = "Oarlock: "  # starts the messages that the scheduler itself puts on pods

# kube-scheduler refuses a pod for a moment when its affinity is to another of the gang.
_REJECTION_PATIENCE_SECONDS = 5
# A pod that lost its seat may get another at once, and until then it shows the shape to place.
_SURPLUS_SECONDS = 5


@dataclass(slots=True)
class Placement:
    purpose: core.Purpose
    shapes: dict[str, core.Shape]  # what the seats were made for
    began_at: float = field(default_factory=time.time)
    seats: list[core.Seat] = field(default_factory=list)  # those that have no pod yet
    pods: dict[str, str] = field(default_factory=dict)  # node by uid
    rejected_at: float | None = None
    failure: str | None = None


class Binder:
    def __init__(self, context: Context, snapshot: core.Snapshot, ledger: Ledger, errands: Errands) -> None:
        self._context = context
        self._snapshot = snapshot
        self._ledger = ledger
        self._errands = errands
        self._deadline = context.settings.scheduler.bind_deadline_seconds
        self.placements: dict[str, Placement] = {}

    def accept(self, gang: Gang, record: Record, decision: core.Place) -> None:
        placement = self.placements.setdefault(gang.id, Placement(decision.purpose, dict(record.shapes)))
        placement.seats += decision.seats

    def give_up_seats(self, gang_id: str, keys: Iterable[str]) -> None:
        if placement := self.placements.get(gang_id):
            given_up = {*keys}
            for seat in placement.seats:
                if seat.key in given_up:
                    self._snapshot.release(seat.key)
            placement.seats = [seat for seat in placement.seats if seat.key not in given_up]

    def abandon(self, gang_id: str) -> None:
        if placement := self.placements.pop(gang_id, None):
            for seat in placement.seats:
                self._snapshot.release(seat.key)

    def advance(self, gang: Gang, record: Record) -> None:
        placement = self.placements.get(gang.id) or self._adopt(gang, record)
        if placement and placement.seats:
            self._fill_seats(gang, record, placement)
        if placement := self.placements.get(gang.id):
            self._watch_binds(gang, record, placement)
        self._grant(gang)
        self._remove_misfits(gang, record)

    def _adopt(self, gang: Gang, record: Record) -> Placement | None:
        """Takes over the pods that an earlier operator handed to kube-scheduler."""
        pods = {
            pod.uid: node
            for pod in gang.pods.values()
            if not pod.node and gang.keeps(pod) and (node := self._ledger.node_of(pod))
        }
        if pods:
            self.placements[gang.id] = Placement(core.Purpose.REPAIR, dict(record.shapes), pods=pods)
        return self.placements.get(gang.id)

    def _fill_seats(self, gang: Gang, record: Record, placement: Placement) -> None:
        if record.entered is None or record.shapes != placement.shapes:
            self.give_up_seats(gang.id, [seat.key for seat in placement.seats])
            return
        pairs: list[tuple[Pod, core.Seat]] = []
        for part in record.entered.parts:
            members = gang.members(part.name)
            placed = sum(self._ledger.node_of(pod) is not None for pod in members)
            seats = [seat for seat in placement.seats if seat.part == part.name]
            room = max(part.most - placed, 0)
            self.give_up_seats(gang.id, [seat.key for seat in seats[room:]])
            free = [pod for pod in members if not self._ledger.node_of(pod) and not _is_misfit(gang, part.name, pod)]
            pairs += zip(free, seats[:room], strict=False)
        if not pairs or len(pairs) < len(placement.seats) or record.obstacle:
            return
        placement.seats = []
        for pod, seat in pairs:
            placement.pods[pod.uid] = seat.node
            self._ledger.seat(pod, seat)
            self._errands.start(self._bind(gang, placement, pod, seat.node))

    async def _bind(self, gang: Gang, placement: Placement, pod: Pod, node: str) -> None:
        while self.placements.get(gang.id) is placement and not placement.failure:
            try:
                await (self._bind_directly(pod, node) if is_direct(pod) else self._hand_over(pod, node))
                BOUND.labels("direct" if is_direct(pod) else "delegated").inc()
                return
            except ApiError as error:
                if f'is already assigned to node "{node}"' in error.message:  # a try whose answer was lost
                    return
                if error.is_refusal:
                    placement.failure = f"pod {pod.name} could not be bound to {node}: {error}"
                    self._context.gangs.on_change(gang.id)
                    return
                log.warning("binding %s/%s: %s", pod.namespace, pod.name, error)
                await asyncio.sleep(0.5)

    async def _bind_directly(self, pod: Pod, node: str) -> None:
        metadata = {"name": pod.name, "uid": pod.uid}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": node}}
        await self._context.api.post(POD, pod.namespace, pod.name, "binding", binding)

    async def _hand_over(self, pod: Pod, node: str) -> None:
        spec = {
            "affinity": {"nodeAffinity": pinned(pod.demand.spec.get("affinity", {}), node)["nodeAffinity"]},
            "schedulingGates": [{"name": GATE, "$patch": "delete"}],
        }
        await self._context.pods.patch(pod, {"metadata": {"annotations": {PINNED_ANNOTATION: node}}, "spec": spec})

    def _watch_binds(self, gang: Gang, record: Record, placement: Placement) -> None:
        now = time.time()
        pods = (pod for uid in placement.pods if (pod := gang.pods.get(uid)) and gang.keeps(pod))
        unbound = [pod for pod in pods if not pod.node]
        rejected = [pod for pod in unbound if pod.unschedulable and not pod.unschedulable.startswith(OWN_MARK)]
        placement.rejected_at = (placement.rejected_at or now) if rejected else None
        if placement.failure:
            self._roll_back(gang, placement, placement.failure)
        elif not unbound and not placement.seats:
            del self.placements[gang.id]
            gang.refusals = 0 if placement.pods else gang.refusals
        elif placement.rejected_at and now - placement.rejected_at >= _REJECTION_PATIENCE_SECONDS:
            why = f"kube-scheduler refused pod {rejected[0].name} its node: {rejected[0].unschedulable}"
            record.exclude(frozenset(placement.pods[pod.uid] for pod in rejected), why)
            self._roll_back(gang, placement, why)
        elif now - placement.began_at >= self._deadline:
            why = f"its pods were not all bound within {self._deadline:g} s"
            record.exclude(frozenset(placement.pods[pod.uid] for pod in unbound), why)
            self._roll_back(gang, placement, why, whole=placement.purpose is core.Purpose.REPAIR)
        else:
            record.recheck(now + 1)

    def _roll_back(self, gang: Gang, placement: Placement, why: str, *, whole: bool = False) -> None:
        ROLLBACKS.inc()
        self.abandon(gang.id)
        message = f"Rolled back, because {why}"
        for pod in [*gang.pods.values()]:
            if pod.uid in placement.pods:
                self._errands.discard(gang, pod)
            elif whole and pod.node and pod.active:
                gang.leaving[pod.uid] = Notice("Preempted", message)
        if placement.purpose is core.Purpose.GROW:
            gang.ceiling = sum(pod.node is not None and pod.uid not in placement.pods for pod in gang.pods.values())
            self._context.events.record(gang.owner, "GrowthFailed", message, warning=True)
            self._context.gangs.on_change(gang.id)
        else:
            self._context.gangs.back_off(gang, Finding("Scheduled", False, "RolledBack", message, warning=True))

    def _grant(self, gang: Gang) -> None:
        granted: dict[str, int] = {}
        if placement := self.placements.get(gang.id):
            granted = Counter(seat.part for seat in placement.seats)
            for part in gang.spec.parts:
                granted[part.name] += sum(self._ledger.node_of(pod) is not None for pod in gang.members(part.name))
        if granted != gang.granted:
            gang.granted = dict(granted)
            if any(part.max > part.min for part in gang.spec.parts):
                self._context.wake(gang.owner)

    def _remove_misfits(self, gang: Gang, record: Record) -> None:
        """Pods made for the wrong binder, and unbound ones for which there is no room any more."""
        for part in gang.spec.parts:
            members = gang.members(part.name)
            unplaced = [pod for pod in members if not self._ledger.node_of(pod)]
            keep = max(max(part.min, gang.granted.get(part.name, 0)) - (len(members) - len(unplaced)), 0)
            for position, pod in enumerate(unplaced):
                is_surplus = position >= keep and time.time() - pod.created_at > _SURPLUS_SECONDS
                if is_surplus or _is_misfit(gang, part.name, pod):
                    self._errands.discard(gang, pod)
                elif position >= keep:
                    record.recheck(pod.created_at + _SURPLUS_SECONDS)


def _is_misfit(gang: Gang, part: str, pod: Pod) -> bool:
    return part in gang.delegated and is_direct(pod)
