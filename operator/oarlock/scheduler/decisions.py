"""What the scheduler answers."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Seat(NamedTuple):
    """Room for one pod. It is already in the ledger under `key`, until that is released or handed to the real pod."""

    key: str
    part: str
    node: str


class Purpose(StrEnum):
    START = "Start"
    REPAIR = "Repair"
    GROW = "Grow"


class Place(NamedTuple):
    """Bind pods to these seats, which are in rank order within each part."""

    gang: str
    purpose: Purpose
    seats: tuple[Seat, ...]


class Action(StrEnum):
    SHRINK = "Shrink"
    MOVE = "Move"
    PAUSE = "Pause"
    EVICT = "Evict"


class Cause(StrEnum):
    PRIORITY = "Priority"
    RECLAIM = "Reclaim"
    FAIR_SHARE = "FairShare"
    TURN = "Turn"
    SURPLUS = "Surplus"
    DEFRAGMENT = "Defragment"
    BELOW_MINIMUM = "BelowMinimum"


_CAUSES = {
    Cause.PRIORITY: "{} has a higher priority",
    Cause.RECLAIM: "{} needs guaranteed quota that this queue had borrowed",
    Cause.FAIR_SHARE: "{} has had less than its fair share",
    Cause.TURN: "it is the turn of {}, which has run less or waited long",
    Cause.SURPLUS: "{} needs GPUs that this job held beyond its minimum",
    Cause.DEFRAGMENT: "that frees the nodes that {} needs",
    Cause.BELOW_MINIMUM: "it stayed below its minimum size, with no room for a replacement",
}
_ACTIONS = {Action.SHRINK: "Shrunk", Action.MOVE: "Moved", Action.PAUSE: "Paused", Action.EVICT: "Evicted"}


class Vacate(NamedTuple):
    """Give these pods notice, then remove them. Unless it only shrinks, the gang waits again and gets a new Place."""

    gang: str
    action: Action
    pods: tuple[str, ...]
    cause: Cause
    beneficiary: str = ""

    @property
    def message(self) -> str:
        return f"{_ACTIONS[self.action]} because {_CAUSES[self.cause].format(self.beneficiary)}."


class Reason(StrEnum):
    """Why a gang waits."""

    NO_ROOM = "NoRoom"
    NO_SUITABLE_NODES = "NoSuitableNodes"
    QUOTA = "WaitingForQuota"
    EXCEEDS_QUOTA = "ExceedsQuota"
    UNKNOWN_QUEUE = "UnknownQueue"
    NAMESPACE_NOT_ALLOWED = "NamespaceNotAllowed"
    PODS_LEAVING = "WaitingForPodsToLeave"

    @property
    def more_nodes_help(self) -> bool:
        """Whether the gang's pods should show as Unschedulable, which makes node autoscalers add nodes."""
        return self in (Reason.NO_ROOM, Reason.NO_SUITABLE_NODES)


@dataclass(slots=True)
class Outcome:
    decisions: list[Place | Vacate] = field(default_factory=list)
    reasons: dict[str, Reason] = field(default_factory=dict)
    """The waiting gangs whose reason is new or has changed."""
    wake_at: float | None = None
    """When to run the next cycle if nothing happens before."""


class Explanation(NamedTuple):
    reason: Reason
    why: str
    remedy: str
    queue: str
    position: int
    """From 1, among the `waiting` gangs of its queue. 0 while it stands in no queue."""
    waiting: int

    @property
    def message(self) -> str:
        if not self.position:
            return f"{self.why} {self.remedy}"
        place = f"queue {self.queue}" if self.queue else "the queue"
        return f"{self.why} It is number {self.position} of {self.waiting} in {place}. {self.remedy}"


class Progress(NamedTuple):
    """What to store with a gang, and to hand back in `Gang` after a restart."""

    service: float
    started_at: float | None


class Usage(NamedTuple):
    """What to store with a queue: its decayed average use, in GPUs, at a time."""

    average: float
    at: float
