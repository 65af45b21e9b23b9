"""Who may take what from whom. Every rule has a direction that its victim can't reverse, so nothing loops."""

from dataclasses import dataclass

from oarlock.scheduler.decisions import Cause
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.need import Need
from oarlock.scheduler.snapshot import Snapshot
from oarlock.scheduler.victims import Group, Harm

_FAIR_SHARE_MARGIN = 1.2
"""A smaller difference between two queues is left to the order of admission, which interrupts nobody."""


@dataclass(slots=True)
class Claim:
    """One gang's bid for room, at one moment."""

    state: GangState
    need: Need
    now: float
    guaranteed: bool
    overdue: bool = False
    level: int = 0
    growing: bool = False
    restrained: bool = False
    """Set when a budget or another queue's share stood in the way. Those change without any node changing."""
    plans_tried: int = 0


def claim_of(snapshot: Snapshot, state: GangState, need: Need, now: float) -> Claim:
    policy = snapshot.policy
    overdue = bool(state.members) or state.waiting_since(now) <= now - policy.overdue_after
    guaranteed = state.account.guarantees(need.total, 0 if state.hold else 1)
    return Claim(state, need, now, guaranteed, overdue, state.level(now, policy))


def takeable(snapshot: Snapshot, claim: Claim, later: bool = False) -> dict[Group, Cause]:
    """The groups that the claim may take from, cheapest first, each with the reason why.

    With `later`, also those that it could take from once they have had their minimum run time.
    """
    state = claim.state
    priority, causes = state.gang.priority, {}
    if not state.gang.may_preempt:
        return {}
    for (harm, their_priority, level, account, young), group in snapshot.victims.groups.items():
        if claim.growing and harm is not Harm.SHRINK:
            break
        foreign = account is not state.account
        if (young and not later) or (foreign and not account.was_borrowing):
            continue
        if foreign and claim.guaranteed:
            causes[group] = Cause.RECLAIM
        elif their_priority > priority or harm is Harm.EVICT_PROTECTED:
            continue
        elif their_priority < priority:
            causes[group] = Cause.PRIORITY
        elif harm is Harm.SHRINK:
            causes[group] = Cause.FAIR_SHARE if claim.growing else Cause.SURPLUS
        elif level is None:
            continue
        elif not foreign:
            if claim.overdue or (level > claim.level and not young):
                causes[group] = Cause.TURN
        elif claim.overdue and state in snapshot.reservations:
            causes[group] = Cause.TURN
        elif young:
            continue
        elif account.share(claim.now) > _FAIR_SHARE_MARGIN * state.account.share(claim.now, claim.need.size):
            causes[group] = Cause.FAIR_SHARE
        else:
            claim.restrained = True
    return causes


def movable(snapshot: Snapshot, claim: Claim) -> dict[Group, Cause]:
    """The groups whose gangs the claim may have moved to other nodes."""
    priority = claim.state.gang.priority
    return {
        group: Cause.DEFRAGMENT
        for standing, group in snapshot.victims.groups.items()
        if standing.harm is Harm.YIELD and standing.priority <= priority and not standing.young
    }
