"""Running gangs that could give way, grouped by all that decides who may ask them to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from oarlock.scheduler.accounts import Account
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.nodes import ALL


class Harm(IntEnum):
    """What giving way costs a gang, least first."""

    SHRINK = 0
    YIELD = 1
    EVICT = 2
    EVICT_PROTECTED = 3


class Standing(NamedTuple):
    harm: Harm
    priority: int
    level: int | None
    """Of its service. None for a gang that its equals may not pause."""
    account: Account
    young: bool = False
    """It is still within its minimum run time."""


@dataclass(slots=True, eq=False)
class Group:
    standing: Standing
    gangs: dict[GangState, None] = field(default_factory=dict)
    mask: int = 0
    pods: dict[int, int] = field(default_factory=dict)
    """By node."""


class Victims:
    def __init__(self) -> None:
        self.groups: dict[Standing, Group] = {}
        """Cheapest first."""
        self.of: dict[GangState, tuple[list[Group], list[int]]] = {}

    def file(self, state: GangState, standings: Iterable[Standing], nodes: list[int]) -> int:
        """Returns the nodes on which there is now more to take."""
        groups = [self.groups.get(standing) or self._add(standing) for standing in standings]
        if self.of.get(state) == (groups, nodes):
            return 0
        mask = 0
        for node in nodes:
            mask |= 1 << node
            for group in groups:
                group.pods[node] = group.pods.get(node, 0) + 1
        self.unfile(state)
        for group in groups:
            group.mask |= mask
            group.gangs[state] = None
        self.of[state] = groups, nodes
        return mask

    def unfile(self, state: GangState) -> None:
        groups, nodes = self.of.pop(state, ((), ()))
        for group in groups:
            del group.gangs[state]
            for node in nodes:
                group.pods[node] -= 1
                if not group.pods[node]:
                    del group.pods[node]
                    group.mask &= ~(1 << node)
            if not group.pods:
                del self.groups[group.standing]

    def exposed_to(self, priority: int) -> int:
        """The nodes on which a change could give this priority a victim. Any node could be where one is moved to."""
        mask = 0
        for standing, group in self.groups.items():
            if standing.harm is Harm.YIELD and standing.priority <= priority:
                return ALL
            if standing.priority < priority or (standing.harm is Harm.SHRINK and standing.priority == priority):
                mask |= group.mask
        return mask

    def _add(self, standing: Standing) -> Group:
        group = self.groups[standing] = Group(standing)
        self.groups = dict(sorted(self.groups.items(), key=lambda item: (*item[0][:2], -(item[0].level or 0))))
        return group


@dataclass(slots=True)
class Survey:
    """How many pods of each part a node would hold without its victims. It lasts until that node changes."""

    groups: frozenset[Group] = frozenset()
    known: int = 0
    useful: dict[str, int] = field(default_factory=dict)
    slots: dict[tuple[str, int], int] = field(default_factory=dict)
