"""What the scheduler is told. All of it is immutable, and times are seconds on any one clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.scheduler.resources import Requests


class Requirement(NamedTuple):
    key: str
    operator: str  # In, NotIn, Exists, DoesNotExist, Gt or Lt
    values: tuple[str, ...] = ()
    on_field: bool = False
    """It asks for the node's name, not for a label."""

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value (None where it is absent) meets the requirement."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or len(self.values) != 1 or not (_is_integer(value) and _is_integer(self.values[0])):
            return False
        difference = int(value) - int(self.values[0])
        return (self.operator == "Gt" and difference > 0) or (self.operator == "Lt" and difference < 0)


def _is_integer(text: str) -> bool:
    digits = text[1:] if text[:1] in "+-" else text
    return digits.isascii() and digits.isdigit() and len(digits) < 64 and -(2**63) <= int(text) < 2**63


Term = tuple[Requirement, ...]
"""Requirements that must all hold."""


def selects(term: Term, labels: Mapping[str, str]) -> bool:
    return all(requirement.accepts(labels.get(requirement.key)) for requirement in term)


class Taint(NamedTuple):
    key: str
    value: str = ""
    effect: str = "NoSchedule"


class Toleration(NamedTuple):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        return self.operator == "Exists" or (self.operator == "Equal" and self.value == taint.value)


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    allocatable: Mapping[str, int]
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    """A cordon, and a node that is not ready, appear here as the taints that Kubernetes gives them."""
    gpu_model: str = ""


class Rules(NamedTuple):
    """Which nodes a pod may use, and which it likes."""

    required: tuple[tuple[Term, ...], ...] = ()
    """One group each for the selector, the node affinity and every volume. A node must meet a term of every group."""
    preferred: tuple[tuple[int, Term], ...] = ()
    tolerations: tuple[Toleration, ...] = ()


class Shape(NamedTuple):
    """All that placement needs to know of a pod."""

    requests: Requests
    rules: Rules = Rules()
    apart: tuple[str, ...] = ()
    """Node labels of which no two of these pods may share a value: their own anti-affinity, or host ports."""
    spread: tuple[str, ...] = ()
    """Node labels over whose values these pods are spread evenly."""


@dataclass(frozen=True, slots=True)
class Part:
    """Pods of one shape. With `maximum` above `count`, the part is elastic."""

    name: str
    shape: Shape
    count: int
    maximum: int = 0
    multiple_of: int = 1
    labels: Mapping[str, str] = field(default_factory=dict)
    """The pods' labels, which disruption budgets select by."""

    def __post_init__(self) -> None:
        if self.count < 1 or self.multiple_of < 1 or self.count % self.multiple_of:
            raise ValueError(f"part {self.name}: {self.count} pods is not a positive multiple of {self.multiple_of}")
        if 0 != self.maximum < self.count:
            raise ValueError(f"part {self.name}: the maximum, {self.maximum}, is below the minimum, {self.count}")

    @property
    def most(self) -> int:
        return max(self.count, self.maximum - self.maximum % self.multiple_of)


@dataclass(frozen=True, slots=True)
class Gang:
    """Pods that start together or not at all."""

    key: str
    parts: tuple[Part, ...]
    arrival: float = 0.0
    """All time since then that it didn't run counts as waiting."""
    namespace: str = "default"
    queue: str = ""
    priority: int = 0
    may_preempt: bool = True
    """False for `preemptionPolicy: Never`."""
    preemptible: bool = True
    """If not, it is stopped only to give back another queue's guaranteed quota."""
    can_yield: bool = False
    """It can stop and go on later without losing work."""
    endless: bool = False
    """It never finishes by itself, as a serving replica doesn't, so nobody waits for it to."""
    notice: float = 30.0
    """How long its pods may take to go, once told to."""
    required_topology: tuple[str, ...] = ()
    preferred_topology: tuple[str, ...] = ()
    gpu_models: tuple[str, ...] = ()
    """Acceptable models, best first. With none, any one model."""
    excluded_nodes: frozenset[str] = frozenset()
    disliked_nodes: frozenset[str] = frozenset()
    near_nodes: frozenset[str] = frozenset()
    service: float = 0.0
    """Seconds run before the current run. Read, like `started_at`, only when the snapshot first sees the gang."""
    started_at: float | None = None

    def __post_init__(self) -> None:
        if not self.parts or len({part.name for part in self.parts}) < len(self.parts):
            raise ValueError(f"gang {self.key} needs at least one part, and a different name for each")
        if sum(part.most > part.count for part in self.parts) > 1:
            raise ValueError(f"gang {self.key} has more than one elastic part")


class Pod(NamedTuple):
    """A bound, unfinished pod, whoever placed it."""

    node: str
    requests: Requests
    gang: str = ""
    """Empty for a pod that isn't Oarlock's, which is never touched."""
    part: str = ""
    leaves_by: float | None = None
    """Set once it is terminating or was told to go. It is no member then, but it keeps its resources."""


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    guaranteed: Mapping[str, int] = field(default_factory=dict)
    borrowing_limit: Mapping[str, int] = field(default_factory=dict)
    """How far it may go beyond its guarantee. A resource that isn't named has no limit."""
    weight: float = 1.0
    namespaces: frozenset[str] | None = None
    """None allows every namespace."""

    def __post_init__(self) -> None:
        if not self.weight > 0:
            raise ValueError(f"queue {self.name}: the weight must be above 0, not {self.weight}")


@dataclass(frozen=True, slots=True)
class Budget:
    """A PodDisruptionBudget."""

    key: str
    namespace: str
    selector: Term | None
    """None selects no pod, and an empty term selects all."""
    allowed: int


@dataclass(frozen=True, slots=True)
class Policy:
    """The scheduler's time scales, in seconds."""

    min_run_time: float = 300.0
    """A gang isn't paused, moved or evicted this soon after it started."""
    reserve_after: float = 3600.0
    """After this wait, nodes are kept for a gang from gangs that can't yield."""
    overdue_after: float = 6 * 3600.0
    """After this wait in all, a gang goes ahead of its equals, and may pause them."""
    resize_cooldown: float = 60.0
    """An elastic gang doesn't grow this soon after its size changed."""
    repair_timeout: float = 300.0
    """A gang that stays below its minimum for this long gives up its other pods."""
    exit_patience: float = 120.0
    """A pod that is still there this long after it should have gone is no longer waited for."""
    usage_half_life: float = 24 * 3600.0

    @property
    def drift_interval(self) -> float:
        """How often fair shares are looked at again when nothing happens."""
        return self.usage_half_life / 48
