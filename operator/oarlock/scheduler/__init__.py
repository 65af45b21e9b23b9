"""The scheduler's core: no I/O and no clock, so that the operator and the simulator run the same code.

Keep a `Snapshot` up to date, call `cycle` after each change and at `Outcome.wake_at`, and carry out its decisions.
"""

from oarlock.scheduler.convert import budget_from, node_from, requests_of, selector_from, shape_from
from oarlock.scheduler.cycle import cycle
from oarlock.scheduler.decisions import (
    Action,
    Cause,
    Explanation,
    Outcome,
    Place,
    Progress,
    Purpose,
    Reason,
    Seat,
    Usage,
    Vacate,
)
from oarlock.scheduler.delegation import Repellers, why_delegated
from oarlock.scheduler.explain import explain
from oarlock.scheduler.model import Budget, Gang, Node, Part, Pod, Policy, Queue, Shape, selects
from oarlock.scheduler.resources import Requests, parse_amounts
from oarlock.scheduler.snapshot import Snapshot

__all__ = [
    "Action", "Budget", "Cause", "Explanation", "Gang", "Node", "Outcome", "Part", "Place", "Pod", "Policy", "Progress",
    "Purpose", "Queue", "Reason", "Repellers", "Requests", "Seat", "Shape", "Snapshot", "Usage", "Vacate",
    "budget_from", "cycle", "explain", "node_from", "parse_amounts", "requests_of", "selector_from", "selects",
    "shape_from", "why_delegated",
]  # fmt: skip
