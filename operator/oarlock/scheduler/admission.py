"""Giving room to waiting gangs, most deserving first: at once if it is free, else by holding it while pods leave."""

import heapq
import math
from collections import Counter

from oarlock.scheduler.decisions import Action, Cause, Outcome, Place, Purpose, Seat, Vacate
from oarlock.scheduler.filing import file_gangs, set_reason, vacate
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.lines import Entry, Line
from oarlock.scheduler.model import Pod
from oarlock.scheduler.nodes import ALL, mask_of
from oarlock.scheduler.placement import Picks, in_rank_order, place, still_fit
from oarlock.scheduler.planner import Plan
from oarlock.scheduler.preemption import find_later_plan, find_plan
from oarlock.scheduler.reservations import reserve, room_for
from oarlock.scheduler.resources import add_to
from oarlock.scheduler.rights import Claim, claim_of
from oarlock.scheduler.snapshot import Reservation, Snapshot
from oarlock.scheduler.victims import Harm, Survey

Precedence = tuple[bool, bool, bool, int, float]


def precedence(snapshot: Snapshot, line: Line, state: GangState, now: float) -> Precedence:
    """The part of the order that all gangs in a line share. Less goes first."""
    share = line.account.share(now) if snapshot.accounts.named else 0.0
    return (
        state.hold is None,
        not state.members,
        not line.account.guarantees(line.need.total),
        -state.gang.priority,
        share,
    )


def _rank(snapshot: Snapshot, line: Line, state: GangState, now: float) -> tuple[Precedence, bool, Entry]:
    """Then overdue gangs, the longest wait first, and then the rest, the least service first."""
    _, by_service, by_wait = snapshot.waiting.of[state]
    overdue = by_wait[0] <= now - snapshot.policy.overdue_after
    return precedence(snapshot, line, state, now), not overdue, by_wait if overdue else by_service


def admit(snapshot: Snapshot, lines: list[Line], now: float, outcome: Outcome) -> None:
    overdue_since = now - snapshot.policy.overdue_after
    heap = [(_rank(snapshot, line, line.head(overdue_since), now), order, line) for order, line in enumerate(lines)]
    heapq.heapify(heap)
    while heap:
        _, order, line = heapq.heappop(heap)
        while line.by_wait:
            state = line.head(overdue_since)
            if heap and (current := _rank(snapshot, line, state, now)) > heap[0][0]:
                heapq.heappush(heap, (current, order, line))
                break
            if not _serve(snapshot, line, state, now, outcome):
                break
            if state in snapshot.reservations or state in snapshot.earmarks:
                reserve(snapshot, now)
    file_gangs(snapshot, now, outcome)


def seat(snapshot: Snapshot, state: GangState, picks: Picks, now: float) -> tuple[Seat, ...]:
    """Enter the picks in the ledger as members."""
    index, seats = snapshot.ledger.index, []
    for part, node in picks:
        snapshot.seats_issued += 1
        new = Seat(f"seat {snapshot.seats_issued}", part.name, index[node].name)
        snapshot.ledger.add(new.key, Pod(new.node, part.shape.requests, state.key, part.name), state)
        seats.append(new)
    snapshot.dirty[state], state.seated_at = None, now
    return in_rank_order(index, state.gang, seats)


def displace(snapshot: Snapshot, plan: Plan, beneficiary: GangState, now: float, outcome: Outcome) -> None:
    for taken in plan.victims:
        state, harm, cause, _ = taken.offer
        action = {Harm.SHRINK: Action.SHRINK, Harm.YIELD: Action.PAUSE}.get(harm, Action.EVICT)
        action = Action.MOVE if cause is Cause.DEFRAGMENT else action
        vacate(snapshot, Vacate(state.key, action, taken.pods, cause, beneficiary.key), now, outcome)
        if taken.destination:
            snapshot.ledger.hold(state, taken.destination)


def within_quota(claim: Claim, used: dict[str, int], kept: dict[str, int]) -> bool:
    """A replacement may overlap with the pod that it replaces, which can be stuck on a dead node."""
    state = claim.state
    if not state.account.limit:
        return True
    total = Counter(used)
    total.update(kept)
    if used is state.account.used and not claim.growing:
        for pod in state.leaving.values():
            add_to(total, pod.requests, -1)
    return state.account.headroom(claim.need.total, total) > 0


def _serve(snapshot: Snapshot, line: Line, state: GangState, now: float, outcome: Outcome) -> bool:
    """Returns whether the gang has left the line."""
    ledger, need, account = snapshot.ledger, line.need, line.account
    claim = claim_of(snapshot, state, need, now)
    allowed, kept = room_for(snapshot, claim)
    if state.hold and (settled := _serve_holder(snapshot, claim, allowed, outcome)) is not None:
        line.focus = 0
        return settled

    quota_now, quota_soon = within_quota(claim, account.used, kept), within_quota(claim, account.staying, kept)
    standing = (claim.guaranteed, claim.overdue, claim.level, quota_now, quota_soon, bool(kept))
    if standing != line.standing or ((line.focus or line.eased) and not quota_soon):
        line.standing, line.focus = standing, ALL
    if not line.focus or line.home == 0:
        line.focus = 0
        return False
    unreserved = allowed
    if need.required:
        allowed &= ledger.index.around(line.focus, need.required)

    if quota_now and (picks := place(ledger.index, ledger.free, need, allowed)):
        _start(snapshot, state, picks, now, outcome)
        return True
    picks = None
    if quota_soon and ledger.leaving:
        picks = place(ledger.index, ledger.soon, need, allowed) or _outbid_holders(snapshot, claim, allowed)
    if picks is None and (quota_soon or not kept) and not line.exhausted:
        picks = _preempt(snapshot, line, claim, allowed, unreserved, outcome)
    if picks:
        ledger.hold(state, picks)
        snapshot.waiting.leave(state)
        snapshot.dirty[state] = None
        return True
    line.focus = 0
    line.exhausted |= claim.restrained and claim.plans_tried > 0
    if claim.restrained or (snapshot.reservations and snapshot.accounts.named):
        line.retry_at = min(line.retry_at, now + snapshot.policy.drift_interval)
    return False


def _preempt(
    snapshot: Snapshot, line: Line, claim: Claim, allowed: int, unreserved: int, outcome: Outcome
) -> Picks | None:
    """Gives victims their notice. If some are too young for it, keeps newer ones from taking their place instead."""
    state, ledger = claim.state, snapshot.ledger
    mature, young = line.surveys = line.surveys or (Survey(), Survey())
    for survey in line.surveys:
        survey.known &= ~(ledger.touched | ledger.freed)
    if plan := find_plan(snapshot, claim, mature, allowed, unreserved):
        displace(snapshot, plan, state, claim.now, outcome)
        return plan.picks
    if state not in snapshot.earmarks and (plan := find_later_plan(snapshot, claim, young, allowed)):
        until = claim.now + snapshot.policy.min_run_time + 1
        snapshot.earmarks[state] = Reservation(claim.need, True, mask_of(node for _, node in plan.picks), until)
        snapshot.dirty[state] = None
    return None


def _serve_holder(snapshot: Snapshot, claim: Claim, allowed: int, outcome: Outcome) -> bool | None:
    """True if it started, False if it keeps its hold, None if the hold is no longer any good."""
    state, need, ledger = claim.state, claim.need, snapshot.ledger
    hold, account = state.hold, state.account
    assert hold
    sound = _matches(claim, hold.picks) and still_fit(ledger.soon, hold.picks)
    ready = sound and still_fit(ledger.free, hold.picks)
    elsewhere = any(ledger.free.fitting(want.requests) & need.scope & allowed for want in need.wants)
    if sound and not ready and not elsewhere and account.headroom(need.total, account.staying) >= 0:
        return False
    freed, eased = ledger.freed, account.eased
    ledger.drop_hold(state)
    picks = hold.picks if ready else place(ledger.index, ledger.free, need, allowed)
    if picks and within_quota(claim, account.used, {}):
        _start(snapshot, state, picks, claim.now, outcome)
        return True
    if sound and within_quota(claim, account.staying, {}):
        ledger.hold(state, hold.picks)
        ledger.freed, account.eased = freed, eased
        return False
    snapshot.dirty[state] = None
    return None


def _matches(claim: Claim, picks: Picks) -> bool:
    """Whether the picks are still what the gang needs, on nodes that it may still use."""
    need = claim.need
    if Counter(part.name for part, _ in picks) != {want.part.name: want.pods for want in need.wants}:
        return False
    names = [want.part.name for want in need.wants]
    return any(all(masks[names.index(part.name)] >> node & 1 for part, node in picks) for masks in need.options)


def _outbid_holders(snapshot: Snapshot, claim: Claim, allowed: int) -> Picks | None:
    """Room that is being cleared for a lower priority costs no further victim. Its holders then look again."""
    ledger, state = snapshot.ledger, claim.state
    if not state.gang.may_preempt:
        return None
    holds = {
        other: other.hold
        for line in snapshot.waiting.by_key.values()
        if (other := line.by_wait[0][3]).hold
        and not other.members
        and other.gang.priority < state.gang.priority
        and (other.account is state.account or not other.account.guarantees(line.need.total, 0))
    }
    if not holds:
        return None
    held = [entry for hold in holds.values() for entry in hold.picks]
    for part, node in held:
        ledger.soon.adjust(node, part.shape.requests, 1)
    picks = place(ledger.index, ledger.soon, claim.need, allowed)
    for part, node in held:
        ledger.soon.adjust(node, part.shape.requests, -1)
    for other, hold in holds.items():
        if any(hold.mask >> node & 1 for _, node in picks or ()):
            ledger.drop_hold(other)
            snapshot.waiting.leave(other)
            snapshot.dirty[other] = None
    return picks


def _start(snapshot: Snapshot, state: GangState, picks: Picks, now: float, outcome: Outcome) -> None:
    purpose = Purpose.REPAIR if state.members else Purpose.START
    if purpose is Purpose.START:
        state.started_at, state.grow_at = now, -math.inf
    snapshot.waiting.leave(state)
    set_reason(state, None, outcome)
    outcome.decisions.append(Place(state.key, purpose, seat(snapshot, state, picks, now)))
