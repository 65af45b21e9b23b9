"""Jobs and serving replicas on one pool of nodes that fail, under Oarlock's own scheduler."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from oarlock.scheduler import Action, Gang, Node, Part, Place, Purpose, Shape, Snapshot, Vacate, cycle
from oarlock.simulator.faults import NodeEvent
from oarlock.simulator.job_replay import GPU, RESUME_SECONDS, parts_for
from oarlock.simulator.job_trace import GPUS_PER_NODE, Job

NOTICE_SECONDS = 10.0
"""From a decision until a worker has reached its step boundary and freed its GPUs. A resize stalls a job as long."""
MOST_GROWTH = 2
"""A job that spans nodes may grow to this many times its request. Others keep their size."""


@dataclass(slots=True)
class _Progress:
    left: float
    """Seconds at the requested size."""
    since: float = math.inf
    speed: float = 0
    started: bool = False

    def left_at(self, now: float) -> float:
        return max(self.left - self.speed * (now - self.since), 0) if now > self.since else self.left


@dataclass(slots=True)
class _Replica:
    placed: Callable[[float], None]
    lost: Callable[[], None]
    pods: list[str] = field(default_factory=list)


class Pool:
    def __init__(self, jobs: Sequence[Job], nodes: int, faults: Sequence[NodeEvent], efficiency: float) -> None:
        """With twice its GPUs, an elastic job runs `2 * efficiency` times as fast."""
        self.finishes = [math.inf] * len(jobs)
        self.held: list[tuple[float, int, int]] = [(0, 0, 0)]
        """From each time on: the GPUs that training holds, and those that serving does."""
        self.now = 0.0
        self._jobs, self._exponent = jobs, math.log2(2 * efficiency)
        self._snapshot = Snapshot()
        self._progress: dict[int, _Progress] = {}
        self._replicas: dict[str, _Replica] = {}
        self._pods: dict[str, tuple[str, str, int]] = {}  # the gang, the node and the GPUs
        self._training = self._serving = 0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._wake_at = math.inf
        for node in range(nodes):
            self._change_node(node, down=False)
        for number, job in enumerate(jobs):
            self.at(job.arrival, partial(self._arrive, number))
        for time, node, down in faults:
            self.at(time, partial(self._change_node, node, down))

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def add_replica(self, key: str, gpus: int, placed: Callable[[float], None], lost: Callable[[], None]) -> None:
        """Serving has the higher priority."""
        self._replicas[key] = _Replica(placed, lost)
        part = Part("engine", Shape(((GPU, min(gpus, GPUS_PER_NODE)),)), math.ceil(gpus / GPUS_PER_NODE))
        self._snapshot.put_gang(Gang(key, (part,), self.now, priority=1, preemptible=False, endless=True))
        self._wake_at = self.now

    def remove_replica(self, key: str) -> None:
        for pod in self._replicas.pop(key).pods:
            self._release(pod)
        self._snapshot.remove_gang(key)
        self._wake_at = self.now

    def work_done(self) -> float:
        """GPU-seconds so far, at the sizes that the jobs asked for."""
        return sum(
            job.gpus * (job.duration - (self._progress[number].left_at(self.now) if number in self._progress else 0))
            for number, job in enumerate(self._jobs)
            if job.arrival <= self.now
        )

    def run_until(self, until: float) -> None:
        events = self._events
        while (now := min(events[0][0] if events else math.inf, self._wake_at)) <= until and now < math.inf:
            self.now = now
            while events and events[0][0] <= now:
                heapq.heappop(events)[2]()
            outcome = cycle(self._snapshot, now)
            self._wake_at = math.inf if outcome.wake_at is None else outcome.wake_at
            for decision in outcome.decisions:
                if isinstance(decision, Place):
                    self._place(decision)
                else:
                    self._vacate(decision)
            if self.held[-1][1:] != (self._training, self._serving):
                self.held.append((now, self._training, self._serving))
            if until == math.inf and not self._progress:
                return
        self.now = until

    def _arrive(self, number: int) -> None:
        (part,) = parts_for(self._jobs[number].gpus)
        if part.count > 1:
            part = replace(part, maximum=MOST_GROWTH * part.count)
        self._progress[number] = _Progress(self._jobs[number].duration)
        self._snapshot.put_gang(Gang(str(number), (part,), self.now, can_yield=True, notice=NOTICE_SECONDS))

    def _place(self, decision: Place) -> None:
        for seat in decision.seats:
            gpus = dict(self._snapshot.members(decision.gang)[seat.key].requests)[GPU]
            self._pods[seat.key] = decision.gang, seat.node, gpus
            self._count(decision.gang, gpus)
        if replica := self._replicas.get(decision.gang):
            replica.pods += [seat.key for seat in decision.seats]
            replica.placed(self.now)
            return
        progress = self._progress[int(decision.gang)]
        pause = NOTICE_SECONDS if decision.purpose is Purpose.GROW else RESUME_SECONDS * progress.started
        progress.started = True
        self._set_speed(int(decision.gang), pause)

    def _vacate(self, decision: Vacate) -> None:
        for pod in decision.pods:
            self.at(self.now + NOTICE_SECONDS, partial(self._release, pod))
        self._set_speed(int(decision.gang), NOTICE_SECONDS, stopped=decision.action is not Action.SHRINK)

    def _set_speed(self, number: int, pause: float, stopped: bool = False) -> None:
        progress, asked = self._progress[number], self._jobs[number].pods()[0]
        pods = 0 if stopped else len(self._snapshot.members(str(number)))
        resumes_at = max(self.now + pause, progress.since if progress.speed else 0)
        progress.left, progress.since = progress.left_at(self.now), resumes_at
        progress.speed = (pods / asked) ** self._exponent if pods >= asked else 0
        end = self.finishes[number] = resumes_at + progress.left / progress.speed if progress.speed else math.inf
        if progress.speed:
            self.at(end, partial(self._finish, number))

    def _finish(self, number: int) -> None:
        if self.finishes[number] == self.now and number in self._progress:
            del self._progress[number]
            for pod in [*self._snapshot.members(str(number))]:
                self._release(pod)
            self._snapshot.remove_gang(str(number))

    def _release(self, pod: str) -> None:
        if held := self._pods.pop(pod, None):
            self._count(held[0], -held[2])
            self._snapshot.release(pod)

    def _count(self, gang: str, gpus: int) -> None:
        if gang.isdecimal():
            self._training += gpus
        else:
            self._serving += gpus

    def _change_node(self, number: int, down: bool) -> None:
        name = f"node-{number}"
        if not down:
            self._snapshot.put_node(Node(name, {GPU: GPUS_PER_NODE}))
            return
        lost = {pod: gang for pod, (gang, node, _) in self._pods.items() if node == name}
        for pod in lost:
            self._release(pod)
        self._snapshot.remove_node(name)
        for gang in dict.fromkeys(lost.values()):
            if gang in self._replicas:
                self._replicas[gang].lost()
            elif gang.isdecimal() and int(gang) in self._progress:
                self._set_speed(int(gang), NOTICE_SECONDS)
