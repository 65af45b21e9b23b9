"""What the scheduler knows of one gang, and the two numbers that order gangs: service attained, and due time."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.scheduler.accounts import Account
from oarlock.scheduler.decisions import Reason
from oarlock.scheduler.model import Gang, Part, Pod, Policy
from oarlock.scheduler.placement import Picks
from oarlock.scheduler.resources import size_of

_WAIT_PER_RUN = 0.1
"""Each hour run adds this much to the wait that makes a gang overdue, so that a job of months keeps taking turns."""
_OVERDUE_SOON = 0.8
"""A gang that has used this much of its allowed wait isn't paused by equals: it would soon pause them in turn."""
_LEVEL_RATIO = 4.0
"""Service is compared in steps of this ratio, so that two gangs trade places a few times at most, not continually."""
_LEAST_RUN = 60.0


class Hold(NamedTuple):
    """Room that is kept for a gang while other pods leave it."""

    picks: Picks
    mask: int


@dataclass(slots=True, eq=False)
class GangState:
    key: str
    account: Account
    gang: Gang
    declared: bool = False
    """False while only its pods are known. Such a gang is never placed and never a victim."""
    refusal: Reason | None = None
    members: dict[str, Pod] = field(default_factory=dict)
    leaving: dict[str, Pod] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    size: float = 0.0
    """Of its minimum, in GPUs."""
    present_size: float = 0.0
    elastic: Part | None = None
    kind: Hashable = None
    """Equal for gangs that placement can't tell apart."""
    service: float = 0.0
    started_at: float | None = None
    short_since: float | None = None
    seated_at: float = -math.inf
    grow_at: float = -math.inf
    hold: Hold | None = None
    reason: Reason | None = None

    def declare(self, gang: Gang) -> None:
        if not self.declared:
            self.service, self.started_at = gang.service, gang.started_at
        self.gang, self.declared = gang, True
        self.size = sum(size_of(part.shape.requests) * part.count for part in gang.parts)
        self.elastic = next((part for part in gang.parts if part.maximum and part.most > part.count), None)
        self.kind = (
            tuple((part.name, part.shape, part.count, part.maximum, part.multiple_of) for part in gang.parts),
            gang.required_topology,
            gang.preferred_topology,
            gang.gpu_models,
            gang.excluded_nodes,
            gang.disliked_nodes,
            gang.near_nodes,
        )

    def missing(self) -> dict[str, int]:
        """The pods that each part lacks of its minimum."""
        counts = self.counts
        return {part.name: gap for part in self.gang.parts if (gap := part.count - counts.get(part.name, 0)) > 0}

    def surplus(self) -> int:
        return max(self.counts.get(self.elastic.name, 0) - self.elastic.count, 0) if self.elastic else 0

    def ran(self, now: float) -> float:
        return self.service if self.started_at is None else self.service + max(now - self.started_at, 0)

    def attained(self, now: float, policy: Policy) -> float:
        """GPU-seconds that it will have had after its next turn. Among new gangs, that puts the small ones first."""
        return self.size * (self.ran(now) + max(policy.min_run_time, _LEAST_RUN))

    def level(self, now: float, policy: Policy) -> int:
        return math.floor(math.log(self.attained(now, policy), _LEVEL_RATIO))

    def next_level_at(self, now: float, policy: Policy) -> float:
        return now + 1 + (_LEVEL_RATIO ** (self.level(now, policy) + 1) - self.attained(now, policy)) / self.size

    def waiting_since(self, now: float) -> float:
        """When it would have arrived, had all its waiting come in one stretch that ends now."""
        return self.gang.arrival + self.ran(now) * (1 + _WAIT_PER_RUN)

    def pausable_at(self, now: float, policy: Policy) -> float:
        """When a running gang has earned enough to take another wait without being overdue at once."""
        lacking = now - self.waiting_since(now) - policy.overdue_after * _OVERDUE_SOON
        return now + lacking / _WAIT_PER_RUN
