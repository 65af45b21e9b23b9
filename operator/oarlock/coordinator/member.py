"""What the coordinator knows of one worker."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.coordinator.policy import Departure
from oarlock_workers.agent.protocol import Notice, Progress, WorkerState


@dataclass(frozen=True)
class Contact:
    host: str
    probe_port: int
    processes: int


class Order(NamedTuple):
    worker: str
    kind: str
    fields: dict[str, Any]


@dataclass(slots=True, eq=False)
class Member:
    name: str
    node: str
    heard: float
    node_ready: bool = True
    departure: Departure | None = None
    contact: Contact | None = None
    connected: bool = False
    state: WorkerState = field(default_factory=WorkerState)
    orders: int = 0  # given on this connection
    current: bool = False  # `state` reflects all of them
    newcomer: bool = False  # it has processes that were in no generation yet
    blamable: bool = True  # its next failure is a new incident, not a consequence of the last
    judged: int = 0  # the serial of its last failure
    notice: Notice | None = None
    stopping: bool = False
    exiting: bool = False
    progress: Progress | None = None
    probers: set[str] = field(default_factory=set)
    probe_at: float = 0

    @property
    def processes(self) -> int:
        return self.contact.processes if self.contact else 1

    @property
    def idle(self) -> bool:
        return self.current and not self.state.alive

    @property
    def joined(self) -> bool:
        return self.current and self.state.joined == self.processes

    @property
    def finished(self) -> bool:
        return self.state.finished == self.processes
