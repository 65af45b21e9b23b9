"""A TrainingJob's status. It is also all that the coordinator keeps: a new operator goes on from it."""

import re
from datetime import datetime
from typing import Literal

from oarlock.api.base import Model, Service, Status

Cause = Literal["User", "Infrastructure", "Preemption"]

_NAMES_ERROR = re.compile(r"(Error|Exception)\b")


class Membership(Model):
    """Which pods train together. It is stored before any of them is told."""

    generation: int = 0
    """Grows with each start, recovery and resize."""
    pods: list[str] = []
    """The pods that train, in the order of their ranks."""
    ended: bool = True
    """Whether the generation is over and the next has yet to form."""
    library: bool = False
    """Whether the script uses Oarlock's library, and so recovers and resizes without a restart."""
    saves: bool = False
    """Whether the script saves a checkpoint when it is given notice."""
    fenced: list[str] = []
    """Pods that still exist but may never take part again."""


class Failure(Model):
    """What failed first in one incident."""

    time: datetime
    """When it was seen."""
    cause: Cause
    """Only failures of the user's spend `failurePolicy.maxRestarts`."""
    reason: str
    """Such as Error, OutOfMemory, Killed, Hung, Frozen, HardwareError, WorkerLost or Evicted."""
    rank: int | None = None
    """Unset for a process that had no rank yet."""
    pod: str | None = None
    """Its log has the whole output."""
    node: str | None = None
    """The pod's node."""
    exit_code: int | None = None
    """For a signal, 128 plus its number."""
    message: str = ""
    """The last lines of output. Older failures keep only one."""

    def summary(self) -> str:
        who = f"Rank {self.rank}" if self.rank is not None else "A worker" if self.pod else "The job"
        node = f" on node {self.node}" if self.node else ""
        where = f" (pod {self.pod}{node})" if self.pod else ""
        code = f" with exit code {self.exit_code}" if self.exit_code else ""
        what = "had to go" if self.cause == "Preemption" else f"failed{code}"
        return f"{who}{where} {what}: {self.gist() or self.reason}"

    def gist(self) -> str:
        """The last line that names an error, since warnings at exit often follow it."""
        lines = self.message.splitlines() or [""]
        return next((line for line in reversed(lines) if _NAMES_ERROR.search(line)), lines[-1])[:500]


class Restarts(Model):
    """Restarts and recoveries, by cause."""

    user: int = 0
    """Errors in the script, which count against `failurePolicy.maxRestarts`."""
    infrastructure: int = 0
    """Lost, killed, frozen and hung workers, and hardware errors."""
    preemption: int = 0
    """Evictions, drains and preemptions."""


class Progress(Model):
    """Reported by scripts that use the library."""

    step: int = 0
    """Committed steps."""
    loss: float | None = None
    """Of a recent step. Unset while it isn't a finite number."""
    samples_per_second: float = 0
    """Over all ranks, in recent steps."""
    goodput: float = 0
    """The share of `runningSeconds` that went into steps done for the first time."""
    running_seconds: float = 0
    """How long the job has had workers."""
    checkpoint_step: int | None = None
    """The step of the newest checkpoint."""


class Publication(Model):
    """An adapter that the job published."""

    revision: str
    """Its digest."""
    step: int
    """The step that it was taken at."""


class TrainingJobStatus(Status):
    state: str | None = None
    """The conditions in one word, such as Queued, Starting, Running, Restarting, Suspended, Succeeded or Failed."""
    workers: int = 0
    """Workers in the present generation."""
    start_time: datetime | None = None
    """When the gang was first placed, since it was last resumed."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    progress: Progress | None = None
    """Step, loss, throughput and goodput."""
    published: Publication | None = None
    """The newest adapter from this job."""
    restarts: Restarts = Restarts()
    """Restarts and recoveries, by cause."""
    failures: list[Failure] = []
    """The last ten failures, newest first."""
    slow_worker: str | None = None
    """Names a rank that keeps the others waiting."""
    membership: Membership | None = None
    """The present generation."""
    service: Service | None = None
    """How long the job has run, which orders it in its queue."""
