"""Keeping nodes and quota for a gang that smaller ones would otherwise overtake for ever.

No job's duration is known, so a reservation can't promise a time. It takes the emptiest nodes, trades them for
emptier ones as those appear, and lets in only gangs that can be paused again.
"""

import dataclasses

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
            after[state] = Reservation(need, quota, nodes, _closed(snapshot, state, nodes, now))
            accounts.add(account)
            contested |= need.scope if nodes else 0
    snapshot.reservations = after
    _announce(snapshot, before, after)


def room_for(snapshot: Snapshot, claim: Claim) -> tuple[int, dict[str, int]]:
    """The nodes that the claim may use, and the quota that it must leave."""
    allowed, kept = ALL, dict[str, int]()
    for holder, reservation in snapshot.reservations.items():
        if _binds(snapshot, holder, reservation, claim):
            allowed &= ~reservation.nodes
            if reservation.quota and holder.account is claim.state.account:
                add_to(kept, reservation.need.total)
    return allowed, kept


def _binds(snapshot: Snapshot, holder: GangState, reservation: Reservation, claim: Claim) -> bool:
    state, now = claim.state, claim.now
    if claim.growing:
        return reservation.closed or not holder.gang.may_preempt or state.gang.priority > holder.gang.priority
    if state is holder or state.members or state.hold or state.gang.priority > holder.gang.priority:
        return False
    if state.account is not holder.account:
        if claim.guaranteed and not holder.account.guarantees(reservation.need.total):
            return False
        if state.gang.priority == holder.gang.priority and state.account.share(now) < holder.account.share(now):
            overdue = holder.waiting_since(now) <= now - snapshot.policy.overdue_after
            if not overdue or state.size >= holder.size:
                return False
    return reservation.closed or not (holder.gang.may_preempt and _will_yield(snapshot, state, now))


def _will_yield(snapshot: Snapshot, state: GangState, now: float) -> bool:
    return state.gang.can_yield and state.gang.preemptible and state.pausable_at(now, snapshot.policy) <= now


def _closed(snapshot: Snapshot, state: GangState, nodes: int, now: float) -> bool:
    """Backfill ends once it is all that is in the way, or each newcomer's minimum run time would keep the gang out."""
    if state.waiting_since(now) > now - snapshot.policy.overdue_after:
        return False
    residents = {other for node in bits(nodes) for other in snapshot.ledger.residents[node].values()}
    return all(other.gang.endless or _will_yield(snapshot, other, now) for other in residents)


def _choose_nodes(snapshot: Snapshot, line: Line, before: Reservation | None) -> int:
    ledger, need = snapshot.ledger, line.need
    if before and before.nodes and before.need is need:
        if not line.focus and not line.touched & before.nodes:
            return before.nodes
        domain = ledger.index.domain(next(bits(before.nodes)), need.required)
        if nodes := _emptiest(snapshot, need, (before.nodes | line.focus) & domain, before.nodes):
            return nodes
    return _emptiest(snapshot, need, ALL, 0)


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
        opened = new is None or (old.closed and not new.closed)
        snapshot.ledger.freed |= old.nodes & ~(0 if opened or new is None else new.nodes)
        if opened and old.quota:
            state.account.eased = True
            snapshot.ledger.charged[state.account] = None
    for state in (*before, *after):
        if (state in before) != (state in after) and state in snapshot.waiting.of:
            snapshot.dirty[state] = None
