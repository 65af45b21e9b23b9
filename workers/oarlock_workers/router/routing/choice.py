"""The engines on which a request would have the lowest latency."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock_workers.router.routing.affinity import adapter_cost, slot_wait
from oarlock_workers.router.routing.replica import Demand, Replica, Work

_STALL_WEIGHT = 0.25
"""Computing a prompt delays the next request as much as its own, and stalls each answer, which is felt less."""
_TOKENS_WEIGHED = 32
"""Clients feel the wait for an answer's first sentence most."""
_SHUNNED_SECONDS = 5
"""An engine that fails at once looks idle, and would otherwise draw every request."""
_TRUSTED_SAMPLES = 3
_REMEASURE_SECONDS = 60


@dataclass(slots=True, eq=False)
class Route:
    demand: Demand
    decode: Replica
    prefill: Replica | None
    seconds: float
    """Of prefill, wherever that is done."""
    wait: float
    """Seconds for which the request would only queue in an engine, if it were sent now."""
    decode_work: Work | None = None
    prefill_work: Work | None = None


@dataclass(slots=True)
class Plan:
    """What requests that are further ahead in the queue are waiting for."""

    seconds: dict[Replica, float] = field(default_factory=dict)
    room: dict[Replica, float] = field(default_factory=dict)
    slots: dict[tuple[Replica, str], float] = field(default_factory=dict)

    def add(self, route: Route, now: float) -> None:
        demand, computing = route.demand, route.prefill or route.decode
        blocked = False
        for replica in (route.decode, route.prefill) if route.prefill else (route.decode,):
            wait, leaving = slot_wait(replica, demand.adapter, now) if demand.adapter else (0, None)
            if leaving:
                self.slots[replica, leaving], blocked = wait, True
            elif wait := replica.room_wait(demand):
                self.room[replica], blocked = wait, True
        if not blocked:
            self.seconds[computing] = self.seconds.get(computing, 0) + route.seconds


class _Offer(NamedTuple):
    cost: float
    turn: int
    replica: Replica
    seconds: float
    wait: float


def choose(replicas: Iterable[Replica], demand: Demand, now: float, plan: Plan | None = None) -> Route | None:
    """Prefill is paired only within decode's revision. Either pool does both phases if the other is gone."""
    plan = plan or Plan()
    usable = [replica for replica in replicas if demand.accepts is None or demand.accepts(replica)]
    decodes = [replica for replica in usable if replica.pool == "decode"]
    partners: dict[str, _Offer] = {}
    if decodes and demand.splittable:
        for replica in usable:
            if replica.pool == "prefill":
                offer = _computing(replica, demand, now, plan, _admitting(replica, demand, now, plan))
                if offer[:2] < partners.setdefault(replica.revision, offer)[:2]:
                    partners[replica.revision] = offer

    best: tuple[tuple[float, int], Replica, _Offer, float] | None = None
    for replica in decodes or usable:
        admission = _admitting(replica, demand, now, plan)
        offer = _computing(replica, demand, now, plan, admission)
        cost, wait = offer.cost, offer.wait
        if partners:  # A prefill pool is there to spare the answers their stalls, so these count in full.
            cost += offer.seconds * (1 + replica.requests)
        if partner := partners.get(replica.revision):
            speeds = replica.speeds
            remote = partner.cost + admission[0] + speeds.transfer(replica.prefill(demand)[0])
            unsure = speeds.transfers < _TRUSTED_SAMPLES or now - speeds.transferred_at > _REMEASURE_SECONDS
            if remote < cost or (unsure and not partner.wait):
                offer, cost, wait = partner, min(cost, remote), max(partner.wait, admission[1])
        cost += min(_TOKENS_WEIGHED, replica.answer_tokens(demand)) * replica.step_seconds() * replica.pace(now)
        if best is None or (cost, replica.last_chosen) < best[0]:
            best = (cost, replica.last_chosen), replica, offer, wait
    if best is None:
        return None
    _, decode, offer, wait = best
    return Route(demand, decode, None if offer.replica is decode else offer.replica, offer.seconds, wait)


def _admitting(replica: Replica, demand: Demand, now: float, plan: Plan) -> tuple[float, float]:
    """The cost of getting into the replica's batch, and the part of it that is waiting."""
    wait = max(replica.room_wait(demand), plan.room.get(replica, 0))
    cost = max(replica.failed_at + _SHUNNED_SECONDS - now, 0)
    if adapter := demand.adapter:
        wait = max(wait, slot_wait(replica, adapter, now)[0], plan.slots.get((replica, adapter), 0))
        cost += adapter_cost(replica, demand)
    return cost + wait, wait


def _computing(replica: Replica, demand: Demand, now: float, plan: Plan, admission: tuple[float, float]) -> _Offer:
    seconds, fixed = replica.prefill(demand)[1], replica.speeds.prefill.fixed
    backlog = replica.backlog(now) + plan.seconds.get(replica, 0)
    cost = admission[0] + backlog + replica.overdue(now) + (fixed + seconds) * replica.pace(now)
    cost += seconds * (1 + _STALL_WEIGHT * replica.requests)
    # An engine needs its next prompt a little early, to tokenize it and to fill its batch.
    wait = max(backlog - 2 * max(fixed, replica.step_seconds()), admission[1])
    return _Offer(cost, replica.last_chosen, replica, seconds, wait)
