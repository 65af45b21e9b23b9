"""Elastic gangs take the GPUs that no waiting gang could use, a step at a time, the poorest first."""

import heapq
import math

from oarlock.scheduler.admission import displace, seat, within_quota
from oarlock.scheduler.decisions import Outcome, Place, Purpose, Seat
from oarlock.scheduler.filing import file_gangs, growth_need
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.lines import Line
from oarlock.scheduler.placement import in_rank_order, place
from oarlock.scheduler.planner import Plan
from oarlock.scheduler.preemption import find_plan
from oarlock.scheduler.reservations import room_for
from oarlock.scheduler.rights import Claim
from oarlock.scheduler.snapshot import Snapshot
from oarlock.scheduler.victims import Survey

_STEP_SHARE = 16
"""A gang grows by at most this fraction of itself before the others get their turn, and at least by one step."""


def grow(snapshot: Snapshot, now: float, outcome: Outcome) -> None:
    lines = [line for line in snapshot.growing.by_key.values() if line.focus]
    heap = [(_rank(line, now), order, line) for order, line in enumerate(lines)]
    heapq.heapify(heap)
    grown: dict[GangState, list[Seat]] = {}
    while heap:
        _, order, line = heapq.heappop(heap)
        if not line.by_service:
            continue
        if heap and (current := _rank(line, now)) > heap[0][0]:
            heapq.heappush(heap, (current, order, line))
            continue
        state = line.by_service[0][3]
        if seats := _step(snapshot, state, now):
            grown.setdefault(state, []).extend(seats)
            file_gangs(snapshot, now, outcome)
            following = snapshot.growing.of[state][0] if state in snapshot.growing.of else line
            for other in (line,) if following is line else (line, following):
                if other.by_service:
                    lines.append(other)
                    heapq.heappush(heap, (_rank(other, now), len(lines), other))
        else:
            line.focus = 0
    if grown:
        _announce(snapshot, grown, now, outcome)


def rebalance(snapshot: Snapshot, now: float, outcome: Outcome) -> None:
    """Now and then, shrink gangs that have more than their share. Growth hands out what they leave."""
    if snapshot.rebalance_at > now:
        return
    snapshot.rebalance_at = math.inf
    for line in sorted(snapshot.growing.by_key.values(), key=lambda line: _rank(line, now)):
        if line.by_service and (plan := _largest_plan(snapshot, state := line.by_service[0][3], now)) and plan.victims:
            displace(snapshot, plan, state, now, outcome)
    file_gangs(snapshot, now, outcome)
    if snapshot.accounts.named:
        snapshot.rebalance_at = min(snapshot.rebalance_at, now + snapshot.policy.drift_interval)


def _rank(line: Line, now: float) -> tuple[bool, int, float, float, str]:
    size, _, key, state = line.by_service[0]
    return not line.account.guarantees(line.need.total), -state.gang.priority, line.account.share(now), size, key


def _claim(snapshot: Snapshot, state: GangState, steps: int, now: float) -> Claim:
    need = growth_need(snapshot, state, steps)
    return Claim(state, need, now, state.account.guarantees(need.total), growing=True)


def _steps_left(state: GangState) -> int:
    assert state.elastic
    return math.ceil((state.elastic.most - state.counts[state.elastic.name]) / state.elastic.multiple_of)


def _step(snapshot: Snapshot, state: GangState, now: float) -> tuple[Seat, ...]:
    assert state.elastic
    stride = min(len(state.members) // (_STEP_SHARE * state.elastic.multiple_of), _steps_left(state))
    for steps in (stride, 1) if stride > 1 else (1,):
        claim = _claim(snapshot, state, steps, now)
        allowed, kept = room_for(snapshot, claim)
        if within_quota(claim, state.account.used, kept) and (
            picks := place(snapshot.ledger.index, snapshot.ledger.free, claim.need, allowed)
        ):
            return seat(snapshot, state, picks, now)
    return ()


def _largest_plan(snapshot: Snapshot, state: GangState, now: float) -> Plan | None:
    """The most that it can fairly take, in one go, since every change of size interrupts both gangs."""
    best, low, high = None, 0, _steps_left(state)
    while low < high:
        steps = (low + high + 1) // 2 if best else 1
        claim = _claim(snapshot, state, steps, now)
        allowed, kept = room_for(snapshot, claim)
        if not kept and (plan := find_plan(snapshot, claim, Survey(), allowed, allowed)):
            best, low = plan, steps
        else:
            high = steps - 1
    return best


def _announce(snapshot: Snapshot, grown: dict[GangState, list[Seat]], now: float, outcome: Outcome) -> None:
    """One decision for each gang. One that was placed in this same cycle simply starts larger."""
    index = snapshot.ledger.index
    placed = {made.gang: at for at, made in enumerate(outcome.decisions) if isinstance(made, Place)}
    for state, seats in grown.items():
        state.grow_at = now + snapshot.policy.resize_cooldown
        snapshot.dirty[state] = None
        if state.key not in placed:
            placed[state.key] = len(outcome.decisions)
            outcome.decisions.append(Place(state.key, Purpose.GROW, ()))
        first = outcome.decisions[placed[state.key]]
        assert isinstance(first, Place)
        ranked = in_rank_order(index, state.gang, [*first.seats, *seats])
        outcome.decisions[placed[state.key]] = first._replace(seats=ranked)
    file_gangs(snapshot, now, outcome)
