"""Gangs that want the same thing stand in one line, and only its head is ever tried.

So the cost of a cycle follows the number of different requests, not the number of gangs. A line also remembers
what it has already looked at, and after a failure looks again only at nodes that changed.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field

from oarlock.scheduler.accounts import Account
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.ledger import Ledger
from oarlock.scheduler.need import Need
from oarlock.scheduler.nodes import ALL, mask_of
from oarlock.scheduler.placement import place
from oarlock.scheduler.victims import Survey

Entry = tuple[float, float, str, GangState]


@dataclass(slots=True, eq=False)
class Line:
    key: Hashable
    account: Account
    need: Need
    version: int
    """Of the node index that `need` was worked out from."""
    by_service: list[Entry] = field(default_factory=list)
    by_wait: list[Entry] = field(default_factory=list)
    newcomers: dict[GangState, None] = field(default_factory=dict)
    focus: int = ALL
    """The nodes that may have more to offer than at the last failure."""
    touched: int = 0
    """The nodes that changed just before this round."""
    eased: bool = False
    """Whether its queue's quota loosened just before this round."""
    overdue: bool = False
    standing: Hashable = None
    """The rights that the head had at the last failure."""
    retry_at: float = math.inf
    """Finite if a budget or a fair share held it back."""
    home: int | None = None
    """Nodes that would hold the need if they were empty, or 0 if none would. Worked out at the first failure."""
    exhausted: bool = False
    """A search for victims looked at every node in vain, so none is made before `retry_at`."""
    judged: bool = False
    """Whether its gangs' reasons were given since the nodes last changed."""
    surveys: tuple[Survey, Survey] | None = None
    """For the victims that it may take now, and for those that it may take after their minimum run time."""

    def is_suitable(self, ledger: Ledger) -> bool:
        if self.home is None:
            self.home = mask_of(node for _, node in place(ledger.index, ledger.empty, self.need) or ())
        return bool(self.home)

    def head(self, overdue_since: float) -> GangState:
        oldest = self.by_wait[0]
        return oldest[3] if oldest[0] <= overdue_since else self.by_service[0][3]


class Lines:
    def __init__(self) -> None:
        self.by_key: dict[Hashable, Line] = {}
        self.of: dict[GangState, tuple[Line, Entry, Entry]] = {}
        self.changed: dict[Account, None] = {}

    def join(self, state: GangState, line: Line, service: float, since: float) -> None:
        self.by_key[line.key] = line
        by_service, by_wait = (service, since, state.key, state), (since, service, state.key, state)
        insort(line.by_service, by_service)
        insort(line.by_wait, by_wait)
        line.newcomers[state] = None
        self.of[state] = line, by_service, by_wait
        self.changed[line.account] = None

    def leave(self, state: GangState) -> None:
        if (filed := self.of.pop(state, None)) is None:
            return
        line, by_service, by_wait = filed
        del line.by_service[bisect_left(line.by_service, by_service)]
        del line.by_wait[bisect_left(line.by_wait, by_wait)]
        line.newcomers.pop(state, None)
        self.changed[line.account] = None
        if not line.by_wait:
            del self.by_key[line.key]
