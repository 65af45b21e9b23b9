"""The cheapest victims, within one topology domain, that really make room.

It seats the claim's pods one after another, each on the node where that costs least, and then lets off every
victim that turned out not to be needed.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.scheduler.capacity import slots_in
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.need import Want
from oarlock.scheduler.nodes import bits
from oarlock.scheduler.placement import Picks, crowded, pick
from oarlock.scheduler.resources import Requests, add_to
from oarlock.scheduler.trial import Offer, Taken, Trial
from oarlock.scheduler.victims import Harm

Cost = tuple[tuple[int, int], float]
"""The worst harm done and the highest priority that suffers it, then the amount of harm."""
_FREE: Cost = ((-1, 0), 0.0)


class Plan(NamedTuple):
    cost: Cost
    picks: Picks
    victims: list[Taken]
    """One for each gang."""


class Planner:
    def __init__(self, trial: Trial, masks: Sequence[int]) -> None:
        self._trial, self._claim, self._ledger = trial, trial.claim, trial.snapshot.ledger
        self._wants, self._masks = trial.claim.need.wants, masks
        self._seated: list[list[int]] = [[] for _ in masks]

    def plan(self, candidates: int) -> Plan | None:
        """Looks for victims on the candidate nodes, and anywhere for quota. Leaves the snapshot as it was."""
        plan = None
        if all(self._make_room(which, candidates) for which in range(len(self._wants))) and self._make_quota():
            self._let_off()
            if self._merge_by_gang():
                self._let_off()
            picks = [(want.part, node) for want, nodes in zip(self._wants, self._seated, strict=True) for node in nodes]
            plan = Plan(self._plan_cost(), picks, list(self._trial.taken))
        for which, nodes in enumerate(self._seated):
            for node in list(nodes):
                self._unseat(which, node)
        self._trial.undo_after(0)
        return plan

    def _make_room(self, which: int, candidates: int) -> bool:
        want, seated = self._wants[which], self._seated[which]
        self._seat(which)
        if len(seated) == want.pods:
            return True
        heap = [
            (found[0], node) for node in bits(candidates & self._masks[which]) if (found := self._cheapest(want, node))
        ]
        heapq.heapify(heap)
        while heap and len(seated) < want.pods:
            cost, node = heapq.heappop(heap)
            found = self._cheapest(want, node)
            if not found or crowded(self._ledger.index, want.part, [*want.placed, *seated]) >> node & 1:
                continue
            if found[0] > cost:
                heapq.heappush(heap, (found[0], node))
            elif self._clear(want, node, found[1]) and self._seat(which):
                heapq.heappush(heap, (cost, node))
        return len(seated) == want.pods

    def _cheapest(self, want: Want, node: int) -> tuple[Cost, list[Offer]] | None:
        """The cost of one more pod on the node, and its offers: first those that it takes, then the rest."""
        offers = sorted(self._trial.offers_on(node), key=self._own_cost)
        free, chosen = self._ledger.soon.free[node], []
        for offer in offers:
            chosen.append(offer)
            if self._enough(free, chosen, want.requests):
                break
        else:
            return None
        for offer in chosen[-2::-1]:
            if self._enough(free, rest := [other for other in chosen if other is not offer], want.requests):
                chosen = rest
        cost = self._node_cost(chosen)
        return cost, chosen + [offer for offer in offers if offer not in chosen]

    def _enough(self, free: dict[str, int], offers: list[Offer], requests: Requests) -> bool:
        return slots_in(freed_by(free, offers), requests) > 0

    def _clear(self, want: Want, node: int, offers: list[Offer]) -> bool:
        before = len(self._trial.taken)
        for offer in offers:
            if self._trial.take(offer) and self._ledger.soon.slots(node, want.requests) > 0:
                return True
        self._trial.undo_after(before)
        return False

    def _make_quota(self) -> bool:
        account = self._claim.state.account
        for group in self._trial.causes:
            for state in group.gangs if group.standing.account is account else ():
                if self._within_quota():
                    return True
                for offer in self._trial.offers_of(state, list(state.members)):
                    if offer.harm is group.standing.harm and not self._within_quota():
                        self._trial.take(offer)
        return self._within_quota()

    def _within_quota(self) -> bool:
        account = self._claim.state.account
        return account.headroom(self._claim.need.total, account.staying) > 0

    def _let_off(self) -> None:
        """Dearest first. A pod whose seat goes back to its owner may find another among what stays free."""
        trial = self._trial
        for taken in sorted(trial.taken, key=lambda taken: self._own_cost(taken.offer))[::-1]:
            state = taken.offer.state
            stopped = any(other.offer.state is state and other.offer.harm is not Harm.SHRINK for other in trial.taken)
            if taken.offer.harm is Harm.SHRINK and stopped:
                continue
            before = [list(nodes) for nodes in self._seated]
            trial.undo(taken)
            nodes = {self._ledger.index.numbers[state.members[key].node] for key in taken.pods}
            for which, want in enumerate(self._wants):
                for node in nodes.intersection(self._seated[which]):
                    while node in self._seated[which] and self._ledger.soon.slots(node, want.requests) < 0:
                        self._unseat(which, node)
            for which in range(len(self._wants)):
                self._seat(which)
            seated = all(len(nodes) == want.pods for want, nodes in zip(self._wants, self._seated, strict=True))
            if not (seated and self._within_quota() and self._destinations_fit()):
                self._reseat(before)
                trial.apply(taken)

    def _destinations_fit(self) -> bool:
        soon = self._ledger.soon
        return all(
            soon.slots(node, part.shape.requests) >= 0
            for taken in self._trial.taken
            for part, node in taken.destination
        )

    def _merge_by_gang(self) -> bool:
        """One entry for each gang, with a shrink rounded to an allowed size. Returns whether that freed more."""
        trial, padded = self._trial, False
        by_gang: dict[GangState, list[Taken]] = {}
        for taken in trial.taken:
            by_gang.setdefault(taken.offer.state, []).append(taken)
        for state, entries in by_gang.items():
            worst = max(entries, key=lambda taken: taken.offer.harm)
            pods = [key for taken in entries for key in taken.pods]
            if worst.offer.harm is Harm.SHRINK and state.elastic and (padding := trial.padding(state)):
                nodes = {state.members[key].node for key in pods}
                rest = [key for key, pod in state.members.items() if pod.part == state.elastic.name and key not in pods]
                pods += sorted(rest, key=lambda key: state.members[key].node in nodes)[-padding:]
                padded = True
            if len(pods) > len(worst.pods):
                for taken in entries:
                    trial.undo(taken)
                trial.apply(Taken(worst.offer, tuple(pods), worst.destination))
        return padded

    def _seat(self, which: int) -> bool:
        want, seated = self._wants[which], self._seated[which]
        if len(seated) == want.pods:
            return False
        nodes = pick(self._ledger.index, self._ledger.soon, want, want.pods - len(seated), self._masks[which], seated)
        for node in nodes:
            self._ledger.soon.adjust(node, want.requests, -1)
        seated += nodes
        return bool(nodes)

    def _unseat(self, which: int, node: int) -> None:
        self._seated[which].remove(node)
        self._ledger.soon.adjust(node, self._wants[which].requests, 1)

    def _reseat(self, before: list[list[int]]) -> None:
        for want, nodes, wanted in zip(self._wants, self._seated, before, strict=True):
            change = Counter(nodes)
            change.subtract(wanted)
            for node, times in change.items():
                if times:
                    self._ledger.soon.adjust(node, want.requests, times)
            nodes[:] = wanted

    def _own_cost(self, offer: Offer) -> Cost:
        return self._node_cost([offer])

    def _node_cost(self, offers: list[Offer]) -> Cost:
        """A gang that frees several of the nodes that are needed is charged to each of them in part."""
        worst, amount = _FREE
        for offer in offers:
            state, here = offer.state, len(offer.here)
            worst = max(worst, (offer.harm, state.gang.priority))
            useful = min(self._claim.need.size / state.present_size, 1) * len(state.members) / here
            amount += self._price(offer, here) / (1 if offer.harm is Harm.SHRINK else max(useful, 1))
        return worst, amount

    def _plan_cost(self) -> Cost:
        victims = self._trial.taken
        worst = max(((taken.offer.harm, taken.offer.state.gang.priority) for taken in victims), default=_FREE[0])
        return worst, sum(self._price(taken.offer, len(taken.pods)) for taken in victims)

    def _price(self, offer: Offer, pods: int) -> float:
        state, now = offer.state, self._claim.now
        if offer.harm is Harm.SHRINK:
            return pods / len(state.members)  # The largest gang misses a member least.
        if offer.harm is Harm.YIELD:
            return state.present_size * (1 + 1 / (state.ran(now) + 1000))  # Its GPUs; of equals, the oldest.
        return state.present_size * (state.ran(now) - state.service + 1)  # The GPU-seconds that it may lose.


def freed_by(free: dict[str, int], offers: list[Offer]) -> dict[str, int]:
    """What would be free on a node after these offers, which may overlap."""
    free, seen = dict(free), set()
    for offer in offers:
        for key in offer.here:
            if key not in seen:
                seen.add(key)
                add_to(free, offer.state.members[key].requests)
    return free
