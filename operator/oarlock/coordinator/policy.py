"""What the coordinator is told about a job."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Policy:
    min_workers: int
    max_workers: int
    multiple_of: int = 1
    max_restarts: int = 3
    fatal_exit_codes: tuple[int, ...] = ()
    backoff_seconds: float = 1
    hang_seconds: float = 300
    recovery_seconds: float = 30
    notice_seconds: float = 120
    replace_slow: bool = False
    first_worker_decides: bool = False  # the others only serve it, as Ray's nodes do

    def size_for(self, available: int) -> int:
        """The largest allowed size, or 0."""
        size = min(available, self.max_workers) // self.multiple_of * self.multiple_of
        return size if size >= self.min_workers else 0


@dataclass(frozen=True)
class Timing:
    beat: float = 2
    silence: float = 10  # before a worker that says nothing, or a stopped process, is suspected
    blame: float = 5  # that a broken connection waits for the failure that explains it
    settle: float = 0.5  # that survivors have their machines to themselves, before lost processes start again
    gather: float = 60  # that ready workers wait for others that are still starting
    slow: float = 60
    healthy: float = 600  # of running that ends a streak of failures


class Departure(NamedTuple):
    reason: str
    message: str
    disruptive: bool = True  # False where the user asked for it, or the job only changes size
    deadline: float | None = None  # by default the policy's notice


class Seat(NamedTuple):
    """A worker that has a node."""

    name: str
    node: str
    node_ready: bool = True
    departure: Departure | None = None
