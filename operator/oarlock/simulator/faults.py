"""A trace of node faults, in InfiniteHBD's form."""

import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from oarlock.simulator.records import json_records, require
from oarlock.simulator.table import TraceError

_DAY = 86_400.0


class NodeEvent(NamedTuple):
    time: float
    node: int
    down: bool


def read_faults(path: Path) -> list[NodeEvent]:
    """In order. Nodes are numbered in a fixed random order, so that any first few are a fair sample.

    A node with several faults at once is down from the first start to the last end.
    """
    changes: list[tuple[float, int, str]] = []
    for row in json_records(path):
        require(row, "node_id", "event_time", "event_type")
        kind = row.cells["event_type"].lower()
        if kind not in ("fault_start", "fault_end"):
            raise row.error("event_type", "but it must be fault_start or fault_end")
        time = row.number("event_time", most=36_500) * _DAY
        changes.append((time, -1 if kind == "fault_start" else 1, row.cells["node_id"].lower()))
    if not changes:
        raise TraceError(f"{path} has no faults")
    names = sorted({name for _, _, name in changes})
    random.Random(0).shuffle(names)
    numbers = {name: number for number, name in enumerate(names)}
    faults, events = Counter[str](), []
    for time, change, name in sorted(changes):
        before = faults[name]
        faults[name] = max(before - change, 0)
        if bool(before) != bool(faults[name]):
            events.append(NodeEvent(time, numbers[name], down=not before))
    return events


def within(events: list[NodeEvent], start: float, seconds: float, nodes: int) -> list[NodeEvent]:
    """The faults that begin in that time, counted from `start`, on that many nodes. All end by its end.

    A cluster with more nodes than the trace has gets the same faults again on the others.
    """
    known = 1 + max((event.node for event in events), default=0)
    down: set[int] = set()
    kept = []
    for time, first, goes_down in events:
        for node in range(first, nodes, known):
            if start <= time < start + seconds and goes_down != (node in down):
                down ^= {node}
                kept.append(NodeEvent(time - start, node, goes_down))
    return kept + [NodeEvent(seconds, node, down=False) for node in sorted(down)]
