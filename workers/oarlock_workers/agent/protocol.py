"""What processes, agents and the coordinator say to each other: one JSON object a line, named by its `type`.

An agent always sends its whole state, never a change to it. So a new connection, or a new operator, needs no history.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

VERSION = 1
SOCKET_VARIABLE = "OARLOCK_AGENT"
TOKEN_AUDIENCE = "oarlock.dev/coordinator"
INVALID_COMMAND = 64  # the agent's exit code
MAX_PROCESSES = 128
MAX_MESSAGE_CHARACTERS = 2000

Message = dict[str, Any]

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Dist(Network|Store)Error|nccl(Remote|System)Error|communicator was aborted|"
    r"remote process exited|Watchdog caught collective operation timeout|gloo/transport|connectFullMesh failed|"
    r"(ActorDied|ActorUnavailable|NodeDied)Error"
)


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


class Trouble(str, Enum):
    EXIT = "exit"
    OUT_OF_MEMORY = "oom"
    STOPPED = "stopped"  # by SIGSTOP
    FATAL = "fatal"  # known to recur
    COLLECTIVE = "collective"  # the process lives, and the fault is probably another's


@dataclass(frozen=True)
class Failure:
    trouble: Trouble
    local_rank: int
    message: str
    exit_code: int | None = None  # 128 plus the number, for a signal
    reason: str = ""
    serial: int = 0  # tells a repeat from a state that is merely sent again

    @property
    def second_hand(self) -> bool:
        """Whether it looks like the consequence of another rank's failure."""
        exited = self.trouble is Trouble.EXIT and _LOST_PEER.search(self.message) is not None
        return exited or self.trouble is Trouble.COLLECTIVE


@dataclass(frozen=True)
class WorkerState:
    """A worker's processes, counted. `joined` and `stepping` are for those that use the library."""

    generation: int = 0
    alive: int = 0
    joined: int = 0
    stepping: int = 0
    finished: int = 0
    port: int = 0  # for the next generation's store
    library: bool = False
    saves: bool = False
    terminating: bool = False
    failure: Failure | None = None


@dataclass(frozen=True)
class Progress:
    """A worker's heartbeat. The position is that of its rearmost process, and the means cover the newest steps."""

    step: int
    local_rank: int
    phase: Phase
    excused: bool  # some process is in a phase that may take any time
    loss: float | None
    step_seconds: float
    step_samples: float
    usual_busy_seconds: float  # the median of its processes; 0 if none had work
    busy_seconds: float
    busiest_rank: int


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}, separators=(",", ":")).encode() + b"\n"
