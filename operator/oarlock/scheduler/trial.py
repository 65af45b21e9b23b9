"""Trying out victims on the capacity that will soon be free, with every step undone at the end."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.scheduler.decisions import Cause
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.model import Budget, selects
from oarlock.scheduler.placement import Picks, place
from oarlock.scheduler.resources import Requests, add_to, size_of
from oarlock.scheduler.rights import Claim
from oarlock.scheduler.snapshot import Snapshot
from oarlock.scheduler.victims import Group, Harm


class Offer(NamedTuple):
    """One member that an elastic gang could do without, or a whole gang."""

    state: GangState
    harm: Harm
    cause: Cause
    here: tuple[str, ...]
    """Its pods on the node in question."""


@dataclass(slots=True)
class Taken:
    offer: Offer
    pods: tuple[str, ...]
    destination: Picks = field(default_factory=list)


class Trial:
    def __init__(self, snapshot: Snapshot, claim: Claim, causes: dict[Group, Cause], destinations: int = 0) -> None:
        self.snapshot, self.claim, self.causes = snapshot, claim, causes
        self.taken: list[Taken] = []
        self._destinations = destinations
        self._gone: dict[GangState, set[str]] = {}
        self._spent: Counter[str] | None = None

    def offers_on(self, node: int) -> list[Offer]:
        """All that could still be taken from the node, if each were the only thing taken."""
        by_gang: dict[GangState, list[str]] = {}
        for key, state in self.snapshot.ledger.residents[node].items():
            by_gang.setdefault(state, []).append(key)
        offers: list[Offer] = []
        for state, keys in by_gang.items():
            if state in self.snapshot.victims.of:
                offers += self.offers_of(state, keys)
        return offers

    def offers_of(self, state: GangState, keys: list[str]) -> list[Offer]:
        offers: list[Offer] = []
        for group in self.snapshot.victims.of[state][0]:
            cause = self.causes.get(group)
            if cause is None or state is self.claim.state:
                continue
            gone = self._gone.get(state, ())
            harm, here = group.standing.harm, tuple(key for key in keys if key not in gone) if gone else tuple(keys)
            if harm is Harm.SHRINK:
                spare = [
                    key for key in reversed(here) if state.elastic and state.members[key].part == state.elastic.name
                ]
                offers += (Offer(state, harm, cause, (key,)) for key in spare[: max(state.surplus() - len(gone), 0)])
            elif here:
                offers.append(Offer(state, harm, cause, here))
        return [offer for offer in offers if self._permitted(offer)]

    def take(self, offer: Offer) -> bool:
        state, ledger = offer.state, self.snapshot.ledger
        gone = self._gone.get(state, set())
        if gone.issuperset(offer.here) or not self._permitted(offer):
            return False
        if offer.harm is Harm.SHRINK and len(gone) >= state.surplus():
            return False
        pods = offer.here if offer.harm is Harm.SHRINK else tuple(key for key in state.members if key not in gone)
        taken = Taken(offer, pods)
        self.apply(taken)
        if offer.cause is Cause.DEFRAGMENT:
            elsewhere = self._destinations & ~ledger.index.named([state.members[offer.here[0]].node])
            destination = place(ledger.index, ledger.soon, self.snapshot.fresh_need(state), elsewhere)
            self.undo(taken)
            if destination is None:
                return False
            taken.destination = destination
            self.apply(taken)
        return True

    def apply(self, taken: Taken) -> None:
        self.taken.append(taken)
        self._gone.setdefault(taken.offer.state, set()).update(taken.pods)
        self._count(taken, 1)

    def undo(self, taken: Taken) -> None:
        self.taken = [other for other in self.taken if other is not taken]
        self._gone[taken.offer.state].difference_update(taken.pods)
        self._count(taken, -1)

    def undo_after(self, count: int) -> None:
        for taken in reversed(self.taken[count:]):
            self.undo(taken)

    def padding(self, state: GangState, more: int = 0) -> int:
        """How many further members a shrinking gang must lose to be at an allowed size."""
        part = state.elastic
        assert part
        return (state.counts[part.name] - len(self._gone.get(state, ())) - more) % part.multiple_of

    def _count(self, taken: Taken, times: int) -> None:
        state, ledger = taken.offer.state, self.snapshot.ledger
        for key in taken.pods:
            pod = state.members[key]
            ledger.soon.adjust(ledger.index.numbers[pod.node], pod.requests, times)
            state.account.stay(pod.requests, -times)
        for part, node in taken.destination:
            ledger.soon.adjust(node, part.shape.requests, -times)
            state.account.stay(part.shape.requests, times)

    def _permitted(self, offer: Offer) -> bool:
        state, claim = offer.state, self.claim
        if offer.cause is Cause.DEFRAGMENT and (state.size >= claim.need.size or state.surplus() or state.missing()):
            return False
        budgets = self.snapshot.budgets.get(state.gang.namespace)
        if not budgets and not claim.growing and state.account is claim.state.account:
            return True
        gone = len(self._gone.get(state, ()))
        if offer.harm is Harm.SHRINK:
            lost = {state.members[offer.here[0]].part: 1 + self.padding(state, 1)}
        else:
            lost = dict(state.counts)
            if gone and state.elastic:
                lost[state.elastic.name] -= gone
        total: dict[str, int] = {}
        size = 0.0
        for part in state.gang.parts:
            add_to(total, part.shape.requests, lost.get(part.name, 0))
            size += size_of(part.shape.requests) * lost.get(part.name, 0)
        if self._fair(offer, tuple(entry for entry in total.items() if entry[1]), size) and (
            not budgets or all(self._affordable(budget, state, lost) for budget in budgets.values())
        ):
            return True
        claim.restrained = True
        return False

    def _fair(self, offer: Offer, total: Requests, size: float) -> bool:
        """Nobody is pushed below a guarantee by a borrower, or below the taker in the name of fairness."""
        state, claim = offer.state, self.claim
        if offer.cause is Cause.DEFRAGMENT:
            return True
        if offer.cause is Cause.RECLAIM:
            return not state.account.guarantees(total, 0)
        foreign = state.account is not claim.state.account
        if foreign and not state.account.can_spare(total):
            return False
        if offer.cause is not Cause.FAIR_SHARE:
            return True
        if foreign:
            return state.account.share(claim.now, -size) >= claim.state.account.share(claim.now, claim.need.size)
        size += sum(size_of(state.members[key].requests) for key in self._gone.get(state, ()))
        return state.present_size - size >= claim.state.present_size + claim.need.size

    def _affordable(self, budget: Budget, state: GangState, lost: Mapping[str, int]) -> bool:
        wanted = _covered(budget, state, lost)
        if not wanted:
            return True
        spent = self._already_spent()[budget.key]
        for other, gone in self._gone.items():
            if gone and len(gone) == len(other.members):
                spent += _covered(budget, other, other.counts)
            elif gone and other.elastic:
                padding = 0 if other is state else self.padding(other)
                spent += _covered(budget, other, {other.elastic.name: len(gone) + padding})
        return spent + wanted <= budget.allowed

    def _already_spent(self) -> Counter[str]:
        """Leaving pods count in full, since a budget's status knows nothing of a pod that only has its notice."""
        if self._spent is None:
            self._spent = Counter()
            for pod in self.snapshot.ledger.leaving.values():
                if state := self.snapshot.gangs.get(pod.gang):
                    for budget in self.snapshot.budgets.get(state.gang.namespace, {}).values():
                        self._spent[budget.key] += _covered(budget, state, {pod.part: 1})
        return self._spent


def _covered(budget: Budget, state: GangState, lost: Mapping[str, int]) -> int:
    if budget.selector is None or budget.namespace != state.gang.namespace:
        return 0
    return sum(lost.get(part.name, 0) for part in state.gang.parts if selects(budget.selector, part.labels))
