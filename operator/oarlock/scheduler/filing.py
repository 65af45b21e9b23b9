"""The first step of a cycle: put each gang that changed where the later steps will look for it."""

import math
from collections.abc import Hashable

from oarlock.scheduler.decisions import Action, Cause, Outcome, Place, Reason, Vacate
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.lines import Line, Lines
from oarlock.scheduler.need import Need
from oarlock.scheduler.snapshot import Snapshot
from oarlock.scheduler.victims import Harm, Standing


def ring_timers(snapshot: Snapshot, now: float) -> None:
    ledger = snapshot.ledger
    for key in snapshot.exits.pop_due(now):
        ledger.give_up_on(key, snapshot.gangs.get(ledger.pods[key].gang))
    for timers in (snapshot.alarms, snapshot.ageing):
        for key in timers.pop_due(now):
            snapshot.dirty[snapshot.gangs[key]] = None


def file_gangs(snapshot: Snapshot, now: float, outcome: Outcome) -> None:
    while snapshot.dirty:
        dirty, snapshot.dirty = snapshot.dirty, {}
        for state in dirty:
            _file(snapshot, state, now, outcome)


def vacate(snapshot: Snapshot, decision: Vacate, now: float, outcome: Outcome) -> None:
    state = snapshot.gangs[decision.gang]
    if state.seated_at == now:
        decision = _withdraw_seats(snapshot, decision, outcome)
    for key in decision.pods:
        snapshot.occupy(key, state.members[key]._replace(leaves_by=now + state.gang.notice))
    state.grow_at = now + snapshot.policy.resize_cooldown
    if not state.members:
        snapshot.ledger.drop_hold(state)
        _stop_clock(state, now)
    snapshot.waiting.leave(state)
    snapshot.growing.leave(state)
    if decision.pods:
        outcome.decisions.append(decision)


def _withdraw_seats(snapshot: Snapshot, decision: Vacate, outcome: Outcome) -> Vacate:
    """A seat that this same cycle gave out is taken back unannounced."""
    for made in outcome.decisions:
        if isinstance(made, Place) and made.gang == decision.gang:
            withdrawn = {seat.key for seat in made.seats}.intersection(decision.pods)
            for key in sorted(withdrawn):
                snapshot.release(key)
            kept = tuple(seat for seat in made.seats if seat.key not in withdrawn)
            at = outcome.decisions.index(made)
            outcome.decisions[at : at + 1] = [made._replace(seats=kept)] if kept else []
            return decision._replace(pods=tuple(key for key in decision.pods if key not in withdrawn))
    return decision


def set_reason(state: GangState, reason: Reason | None, outcome: Outcome) -> None:
    if reason is None:
        outcome.reasons.pop(state.key, None)
    elif reason is not state.reason:
        outcome.reasons[state.key] = reason
    state.reason = reason


def leaving_until(state: GangState) -> float:
    return max((pod.leaves_by or 0.0 for pod in state.leaving.values()), default=-math.inf)


def waiting_need(snapshot: Snapshot, state: GangState) -> Need:
    return snapshot.further_need(state, state.missing()) if state.members else snapshot.fresh_need(state)


def growth_need(snapshot: Snapshot, state: GangState, steps: int = 1) -> Need:
    """Enough pods for the elastic part to reach its next allowed size, or one so many steps on."""
    part = state.elastic
    assert part
    return snapshot.further_need(
        state, {part.name: steps * part.multiple_of - state.counts[part.name] % part.multiple_of}
    )


def _file(snapshot: Snapshot, state: GangState, now: float, outcome: Outcome) -> None:
    snapshot.waiting.leave(state)
    snapshot.growing.leave(state)
    alarm = ageing = math.inf
    if not state.declared:
        snapshot.victims.unfile(state)
        if not state.members and not state.leaving:
            del snapshot.gangs[state.key]
    elif not state.members:
        snapshot.victims.unfile(state)
        _stop_clock(state, now)
        alarm = _file_waiting(snapshot, state, now, outcome)
    else:
        if state.started_at is None:
            state.started_at = now
        ageing = _file_victim(snapshot, state, state.started_at, now)
        if state.missing():
            alarm = _file_short(snapshot, state, now, outcome)
        else:
            state.short_since = None
            snapshot.ledger.drop_hold(state)
            set_reason(state, None, outcome)
            if state.elastic:
                alarm = _file_growing(snapshot, state, now)
    snapshot.alarms.set(state.key, alarm)
    snapshot.ageing.set(state.key, ageing)


def _stop_clock(state: GangState, now: float) -> None:
    state.service, state.started_at, state.short_since = state.ran(now), None, None


def _file_waiting(snapshot: Snapshot, state: GangState, now: float, outcome: Outcome) -> float:
    """Its old pods go first: they may still be writing the checkpoint that the new ones will read."""
    busy_until = leaving_until(state) if state.leaving else now
    if state.refusal or busy_until > now:
        set_reason(state, state.refusal or Reason.PODS_LEAVING, outcome)
        return math.inf if state.refusal else busy_until
    gang = state.gang
    alone = state.key if state.hold or state in snapshot.reservations or state in snapshot.earmarks else None
    key = (state.kind, state.account, gang.priority, gang.may_preempt, gang.can_yield and gang.preemptible, alone)
    line = _line(snapshot, snapshot.waiting, key, state, snapshot.fresh_need(state))
    snapshot.waiting.join(state, line, state.attained(now, snapshot.policy), state.waiting_since(now))
    return math.inf


def _file_short(snapshot: Snapshot, state: GangState, now: float, outcome: Outcome) -> float:
    if state.short_since is None:
        state.short_since = now
    deadline = state.short_since + snapshot.policy.repair_timeout
    if deadline <= now and not state.hold:
        vacate(snapshot, Vacate(state.key, Action.EVICT, tuple(state.members), Cause.BELOW_MINIMUM), now, outcome)
        return math.inf
    line = _line(snapshot, snapshot.waiting, state.key, state, waiting_need(snapshot, state))
    snapshot.waiting.join(state, line, 0.0, now)
    return deadline if deadline > now else math.inf


def _file_growing(snapshot: Snapshot, state: GangState, now: float) -> float:
    part = state.elastic
    assert part
    snapshot.rebalance_at = min(snapshot.rebalance_at, now + snapshot.policy.resize_cooldown)
    if state.refusal or state.counts[part.name] >= part.most:
        return math.inf
    if (ready_at := max(state.grow_at, leaving_until(state))) > now:
        return ready_at
    need = growth_need(snapshot, state)
    alone = state.key if part.shape.apart else None
    key = (state.account, state.gang.priority, state.gang.may_preempt, part.shape, need.total, need.scope, alone)
    snapshot.growing.join(state, _line(snapshot, snapshot.growing, key, state, need), state.present_size, 0.0)
    return math.inf


def _line(snapshot: Snapshot, lines: Lines, key: Hashable, state: GangState, need: Need) -> Line:
    return lines.by_key.get(key) or Line(key, state.account, need, snapshot.ledger.index.version)


def _file_victim(snapshot: Snapshot, state: GangState, started_at: float, now: float) -> float:
    """Returns when its standing will next change."""
    gang, policy, ledger = state.gang, snapshot.policy, snapshot.ledger
    standings = [Standing(Harm.SHRINK, gang.priority, None, state.account)] if state.surplus() else []
    harm = Harm.EVICT_PROTECTED if not gang.preemptible else Harm.YIELD if gang.can_yield else Harm.EVICT
    level, changes_at = None, math.inf
    if harm is Harm.YIELD:
        pausable_at = state.pausable_at(now, policy)
        level, changes_at = (0, math.inf) if pausable_at <= now else (None, pausable_at + 1)
    young = now < started_at + policy.min_run_time
    if young:
        changes_at = started_at + policy.min_run_time
    elif level is not None:
        level, changes_at = state.level(now, policy), state.next_level_at(now, policy)
    standings.append(Standing(harm, gang.priority, level, state.account, young))
    nodes = [ledger.index.numbers[pod.node] for pod in state.members.values()]
    offered = snapshot.victims.file(state, standings, nodes)
    if not young or state.surplus() or state.seated_at != now:
        ledger.freed |= offered
    return changes_at
