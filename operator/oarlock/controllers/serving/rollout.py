"""Which replicas to start and which to retire. Pure: what exists and what is wanted in, a plan out.

A ready replica is retired only when its pool keeps its size without it, so a revision that never comes up costs no
capacity. The exception is a full cluster, where up to `unavailable` old replicas make room first. A new revision counts
only once each of its pools has a ready replica, since its prefill and decode can work with no other revision's.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple


class Bounds(NamedTuple):
    size: int
    surge: int
    unavailable: int


def bounds_of(sizes: Mapping[str, int], max_surge: int | str, max_unavailable: int | str | None) -> dict[str, Bounds]:
    def share(value: int | str, size: int) -> int:
        return value if isinstance(value, int) else -(-size * int(value.removesuffix("%")) // 100)

    def unavailable(size: int) -> int:
        if max_unavailable is not None:
            return min(share(max_unavailable, size), size)
        # Decode can do without prefill. Giving up a prefill is of no use, though, if no decode can make room too.
        keeps_serving = sizes["decode"] > 1 or not share(max_surge, size)
        return share("25%", size) if keeps_serving or size > 1 else 0

    return {pool: Bounds(size, share(max_surge, size), unavailable(size)) for pool, size in sizes.items()}


class Slot(NamedTuple):
    revision: str
    pool: str
    number: int


class Replica(NamedTuple):
    """One that is whole: none of its pods has ended or is terminating."""

    id: str
    slot: Slot
    gang: str
    bound: bool
    ready: bool
    cordoned: bool = False
    """It is on a node that is being drained."""


@dataclass(frozen=True)
class Goal:
    revision: str
    bounds: Mapping[str, Bounds]
    stable: str | None = None
    """The revision that serves until `revision` works."""
    stable_pools: Set[str] = frozenset()
    no_room: Set[str] = frozenset()
    """Pools in which a replica of `revision` waits for GPUs or quota."""


@dataclass(frozen=True)
class Plan:
    start: dict[Slot, str] = field(default_factory=dict)
    """With the gang that each joins."""
    retire: list[Replica] = field(default_factory=list)
    works: bool = False
    """Each pool has a ready replica of the goal's revision."""


def plan(replicas: Sequence[Replica], goal: Goal) -> Plan:
    replicas = sorted(replicas, key=lambda each: (not each.ready, each.cordoned, not each.bound, each.slot.number))
    sizes = {pool: bounds.size for pool, bounds in goal.bounds.items()}
    kept = _best(replicas, goal.revision, sizes)
    up = {each.slot.pool for each in replicas if each.ready and each.slot.revision == goal.revision}
    works = all(pool in up for pool, size in sizes.items() if size)
    rolling = any(each.ready and each.slot.revision != goal.revision for each in replicas)
    replacing = rolling or goal.stable not in (None, goal.revision)
    floor = {
        pool: bounds.size - (bounds.unavailable if replacing and (pool in goal.no_room or not bounds.surge) else 0)
        for pool, bounds in goal.bounds.items()
    }

    counted = Counter(each.slot.pool for each in kept if each.ready and (works or not rolling))
    spare = [each for each in _without(replicas, kept) if each.ready]
    staying = _still_needed(spare, goal.revision, {pool: floor[pool] - counted[pool] for pool in floor})
    start = _Starts(replicas)
    if goal.stable and goal.stable != goal.revision and not works:
        for pool in (pool for pool in floor if pool in goal.stable_pools):
            lacking = floor[pool] - counted[pool] - sum(each.slot.pool == pool for each in staying)
            starting = _best([each for each in replicas if not each.ready], goal.stable, {pool: lacking})
            staying += starting
            for _ in range(lacking - len(starting)):
                start.alone(goal.stable, pool)

    present = Counter(slot.pool for slot in (*(each.slot for each in (*kept, *staying)), *start.slots))
    have = Counter(each.slot.pool for each in kept)
    first = [pool for pool, size in sizes.items() if size and not have[pool]]
    if any(each.bound for each in kept):
        for pool in first:  # A gang that stays incomplete loses its other pods, so none joins one that has started.
            start.alone(goal.revision, pool)
    elif first:
        start.together(goal.revision, first, next((each.gang for each in kept), None))
    # A lone replica could take the GPUs that the first gang needs; in a rollout, the first must also prove itself.
    if works if rolling else any(each.bound for each in kept):
        for pool, bounds in goal.bounds.items():
            # A node can't be drained, whatever the bounds, unless its replicas can be started elsewhere.
            surge = max(bounds.surge, any(each.cordoned and each.slot.pool == pool for each in staying))
            for _ in range(min(bounds.size - have[pool], bounds.size + surge - present[pool]) - (pool in first)):
                start.alone(goal.revision, pool)
    return Plan(start.slots, _without(replicas, kept + staying), works)


def _without(replicas: Sequence[Replica], others: Sequence[Replica]) -> list[Replica]:
    ids = {each.id for each in others}
    return [each for each in replicas if each.id not in ids]


def _best(replicas: Sequence[Replica], revision: str, sizes: Mapping[str, int]) -> list[Replica]:
    candidates = [each for each in replicas if each.slot.revision == revision and not each.cordoned]
    return [
        replica
        for pool, size in sizes.items()
        for replica in [each for each in candidates if each.slot.pool == pool][: max(size, 0)]
    ]


def _still_needed(spare: list[Replica], revision: str, lacking: Mapping[str, int]) -> list[Replica]:
    """Which of the ready replicas that are outdated, surplus or on a drained node have to go on serving."""
    decode = [each for each in spare if each.slot.pool == "decode"][: max(lacking["decode"], 0)]
    # Old prefill is of use for as long as its revision has decode, and no longer.
    partnered = {each.slot.revision for each in decode} | {revision}
    prefill = [each for each in spare if each.slot.pool == "prefill" and each.slot.revision in partnered]
    return decode + prefill[: max(lacking.get("prefill", len(prefill)), 0)]


class _Starts:
    """Gives new replicas the lowest free numbers, so that a gang has the same name each time that it is tried."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.slots: dict[Slot, str] = {}
        self._taken = {each.slot for each in replicas}
        self._free: dict[tuple[str, str], Iterator[Slot]] = {}
        self._gangs = {each.gang for each in replicas}

    def alone(self, revision: str, pool: str) -> None:
        self.together(revision, [pool], None)

    def together(self, revision: str, pools: list[str], gang: str | None) -> None:
        slots = [next(self._free.setdefault((revision, pool), self._free_slots(revision, pool))) for pool in pools]
        if gang is None:
            gang = "-".join([revision, *(f"{slot.pool}{slot.number}" for slot in slots)])
            while gang in self._gangs:
                gang += "x"
        self.slots |= dict.fromkeys(slots, gang)

    def _free_slots(self, revision: str, pool: str) -> Iterator[Slot]:
        return (slot for number in itertools.count() if (slot := Slot(revision, pool, number)) not in self._taken)
