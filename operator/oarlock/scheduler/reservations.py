"""Keeping nodes and quota for a gang that smaller ones would otherwise overtake for ever.

No job's duration is known, so a reservation can't promise a time. It takes the emptiest nodes, trades them for
emptier ones as those appear, and lets in only gangs that can be paused again. An earmark lets in none, but
lasts only for the minimum run time of the victims that are already there.
"""

import dataclasses
import math

from oarlock.scheduler.accounts import Account
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.lines import Line
from oarlock.scheduler.need import Need
from oarlock.scheduler.nodes import ALL, bits, mask_of
from oarlock.scheduler.placement import place
from oarlock.scheduler.resources import add_to
from oarlock.scheduler.rights import Claim
from oarlock.scheduler.snapshot import Reservation, Snapshot


def reserve(snapshot: Snapshot, now: float) -> None:
    """At most one reservation in each queue's quota, and one among gangs that could use the same nodes."""
    if snapshot.earmarks:
        _end_earmarks(snapshot, now)
    since = now - snapshot.policy.reserve_after
    lines = [line for line in snapshot.waiting.by_key.values() if line.by_wait[0][0] <= since]
    before = snapshot.reservations
    if not lines and not before:
        return

    def order(line: Line) -> tuple[int, bool, float, float]:
        waiting_since, _, _, state = line.by_wait[0]
        return -state.gang.priority, state not in before, line.account.share(now), waiting_since

    after: dict[GangState, Reservation] = {}
    accounts: set[Account] = set()
    contested = 0
    for line in sorted(lines, key=order):
        state, need, account = line.by_wait[0][3], line.need, line.account
        if state.hold or state.members or account.headroom(need.total, account.endless) < 1:
            continue
        if not line.is_suitable(snapshot.ledger):
            continue
        quota = bool(account.limit) and account not in accounts
        nodes = 0
        if not need.scope & contested and account.headroom(need.total, account.staying) > 0:
            nodes = _choose_nodes(snapshot, line, before.get(state))
        if nodes or quota:
            after[state] = Reservation(need, quota, nodes)
            accounts.add(account)
            contested |= need.scope if nodes else 0
    snapshot.reservations = after
    _announce(snapshot, before, after)


def room_for(snapshot: Snapshot, claim: Claim) -> tuple[int, dict[str, int]]:
    """The nodes that the claim may use, and the quota that it must leave."""
    allowed, kept = ALL, dict[str, int]()
    for holder, reservation in (*snapshot.reservations.items(), *snapshot.earmarks.items()):
        if _binds(snapshot, holder, reservation, claim):
            allowed &= ~reservation.nodes
            if reservation.quota and holder.account is claim.state.account and holder.account.limit:
                add_to(kept, reservation.need.total)
    return allowed, kept


def _binds(snapshot: Snapshot, holder: GangState, reservation: Reservation, claim: Claim) -> bool:
    state, now, earmark = claim.state, claim.now, reservation.until < math.inf
    higher = state.gang.priority > holder.gang.priority
    if claim.growing:
        return earmark or higher or not holder.gang.may_preempt
    if state is holder or state.members or state.hold:
        return False
    foreign = state.account is not holder.account
    if foreign and claim.guaranteed != holder.account.guarantees(reservation.need.total):
        return not claim.guaranteed and (earmark or not _can_backfill(snapshot, state, holder, now))
    if higher:
        return False
    if state.gang.priority == holder.gang.priority:
        if earmark and state in snapshot.reservations:
            return False
        if foreign and state.account.share(now) < holder.account.share(now):
            overdue = holder.waiting_since(now) <= now - snapshot.policy.overdue_after
            if not overdue or state.size >= holder.size:
                return False
    return earmark or not _can_backfill(snapshot, state, holder, now)


def _can_backfill(snapshot: Snapshot, state: GangState, holder: GangState, now: float) -> bool:
    """Whether the holder could pause it again."""
    gang = state.gang
    if state.account is not holder.account and state.account.queue.guaranteed:
        return False
    return (
        holder.gang.may_preempt
        and gang.can_yield
        and gang.preemptible
        and state.pausable_at(now, snapshot.policy) <= now
    )


def _end_earmarks(snapshot: Snapshot, now: float) -> None:
    before = snapshot.earmarks
    snapshot.earmarks = {
        state: earmark
        for state, earmark in before.items()
        if earmark.until > now and state in snapshot.waiting.of and not state.hold
    }
    _announce(snapshot, before, snapshot.earmarks)


def _choose_nodes(snapshot: Snapshot, line: Line, before: Reservation | None) -> int:
    ledger, need = snapshot.ledger, line.need
    held = before.nodes & need.scope if before else 0
    if before and held:
        if before.need is need and not line.focus and not line.touched & held:
            return held
        domain = ledger.index.domain(next(bits(held)), need.required)
        if nodes := _emptiest(snapshot, need, (held | line.focus) & domain, held):
            return nodes
    return _emptiest(snapshot, need, ALL, held)


def _emptiest(snapshot: Snapshot, need: Need, allowed: int, held: int) -> int:
    ledger = snapshot.ledger
    tiers = tuple(
        tier for group in ledger.soon.emptiest() for half in (held, ~held) if (tier := group & half & allowed)
    )
    wants = tuple(want._replace(tiers=tiers) for want in need.wants)
    picks = place(ledger.index, ledger.eventually, dataclasses.replace(need, wants=wants, preferred=()), allowed)
    return mask_of(node for _, node in picks or ())


def _announce(snapshot: Snapshot, before: dict[GangState, Reservation], after: dict[GangState, Reservation]) -> None:
    """Gangs that were kept out get to look again, and a new holder gets a line of its own."""
    for state, old in before.items():
        new = after.get(state)
        snapshot.ledger.freed |= old.nodes & ~(new.nodes if new else 0)
        if old.quota and not (new and new.quota) and state.account.limit:
            state.account.eased = True
            snapshot.ledger.charged[state.account] = None
    for state in (*before, *after):
        if (state in before) != (state in after) and state in snapshot.waiting.of:
            snapshot.dirty[state] = None
