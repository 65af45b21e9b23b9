"""What processes, agents and the coordinator say to each other: one JSON object a line, named by its `type`.

An agent always sends its whole state, never a change to it. So a new connection, or a new operator, needs no history.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from enum import Enum
from typing import Any

VERSION = 1
SOCKET_VARIABLE = "OARLOCK_AGENT"
MAX_LINE_BYTES = 1 << 20

Message = dict[str, Any]


class Notice(str, Enum):
    """Why a process should leave its generation. Each ends in `Link.join`."""

    CHANGE = "change"  # at the next step boundary
    STOP = "stop"  # at the next step boundary, after saving a checkpoint
    ABORT = "abort"  # now: a peer is gone and collectives may never return


class Phase(str, Enum):
    START = "start"  # from joining to the end of the first step; may take any time
    COMPUTE = "compute"
    WAIT = "wait"  # in a collective, so a delay is another rank's fault
    PAUSE = "pause"  # evaluating or saving; may take any time


@dataclass(frozen=True)
class Generation:
    """One membership of a job, as one process sees it.

    Ranks below `world_size` train. Those from there up to `size` are leaving: they take part only to hand their state
    over, and then join again.
    """

    number: int  # only ever grows, so it can fence writes to storage
    rank: int
    world_size: int
    size: int
    local_rank: int
    local_world_size: int  # the same on every worker, whose ranks are consecutive
    nodes: tuple[int, ...]  # for each of the `size` ranks; equal numbers share a node
    store_host: str
    store_port: int  # the one that rank 0 offered when it joined
    trained_steps: int  # the job is known to have committed at least this many

    @property
    def leaving(self) -> bool:
        return self.rank >= self.world_size


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}, separators=(",", ":")).encode() + b"\n"
