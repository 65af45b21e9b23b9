"""What is free on each node, indexed so that "which nodes fit this pod" never looks at a node.

For each amount that some pod has asked for, a mask holds the nodes with at least that much free. A change to one
node flips its bit in only those masks whose amount it crosses.
"""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from oarlock.scheduler.nodes import ALL, toggle
from oarlock.scheduler.resources import Requests, gpus_in

_UNTOUCHED = 1 << 40
"""Added to the fill key of a node whose GPUs are all free, so that it is opened last."""
_MOST_RUNGS = 1024


class Capacity:
    def __init__(self) -> None:
        self.free: list[dict[str, int]] = []
        self._gpus: list[int] = []
        self._fill: list[int] = []
        self._by_fill: dict[int, int] = {}
        self._ladders: dict[str, tuple[list[int], list[int]]] = {}

    def add_node(self) -> None:
        toggle(self._by_fill, 0, 1 << len(self.free))
        self.free.append({})
        self._gpus.append(0)
        self._fill.append(0)

    def resize(self, node: int, allocatable: Requests, times: int) -> None:
        self._gpus[node] += gpus_in(allocatable) * times
        self.adjust(node, allocatable, times)

    def adjust(self, node: int, requests: Requests, times: int) -> None:
        """Free these resources so many times over, or take them if `times` is negative. What is free may go below 0."""
        free, bit = self.free[node], 1 << node
        for resource, amount in requests:
            before = free.get(resource, 0)
            after = free[resource] = before + amount * times
            if ladder := self._ladders.get(resource):
                amounts, masks = ladder
                low, high = bisect_right(amounts, before), bisect_right(amounts, after)
                if low != high:
                    for rung in range(low, high) if low < high else range(high, low):
                        masks[rung] ^= bit
        if gpus := gpus_in(requests):
            before = self._fill[node]
            after = _free_gpus(before) + gpus * times
            if after == self._gpus[node] > 0:
                after += _UNTOUCHED
            self._fill[node] = after
            toggle(self._by_fill, before, bit)
            toggle(self._by_fill, after, bit)

    def fitting(self, requests: Requests) -> int:
        mask = ALL
        for resource, amount in requests:
            amounts, masks = self._ladders.get(resource) or self._ladders.setdefault(resource, ([], []))
            rung = bisect_left(amounts, amount)
            if rung == len(amounts) or amounts[rung] != amount:
                rung = self._add_rung(resource, amount)
            mask &= masks[rung]
        return mask

    def slots(self, node: int, requests: Requests) -> int:
        return slots_in(self.free[node], requests)

    def best_fit(self, mask: int, tiers: Iterable[int]) -> Iterator[int]:
        """The nodes of the mask in groups: tier by tier, and within a tier those with the fewest free GPUs first."""
        for tier in tiers:
            if left := mask & tier:
                for fill in sorted(self._by_fill):
                    if group := left & self._by_fill[fill]:
                        yield group

    def emptiest(self) -> list[int]:
        return [self._by_fill[fill] for fill in sorted(self._by_fill, reverse=True)]

    def free_gpus(self, mask: int) -> int:
        return sum(_free_gpus(fill) * (nodes & mask).bit_count() for fill, nodes in self._by_fill.items() if fill > 0)

    def _add_rung(self, resource: str, amount: int) -> int:
        amounts, masks = self._ladders[resource]
        if len(amounts) >= _MOST_RUNGS:
            del amounts[::2], masks[::2]
        digits = ["1" if free.get(resource, 0) >= amount else "0" for free in reversed(self.free)]
        rung = bisect_left(amounts, amount)
        amounts.insert(rung, amount)
        masks.insert(rung, int("".join(digits) or "0", 2))
        return rung


def slots_in(free: dict[str, int], requests: Requests) -> int:
    """How many such pods fit. Below zero if the resources are overdrawn."""
    slots = sys.maxsize
    for resource, amount in requests:
        if (fit := free.get(resource, 0) // amount) < slots:
            slots = fit
    return slots


def _free_gpus(fill: int) -> int:
    return fill - _UNTOUCHED if fill > _UNTOUCHED // 2 else fill
