"""Jobs under Oarlock's own scheduler. The replay stands where the cluster would: it alone knows when a job ends."""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache

from oarlock.scheduler import Gang, Node, Part, Place, Policy, Shape, Snapshot, cycle
from oarlock.simulator.job_trace import GPUS_PER_NODE, Job

GPU = "nvidia.com/gpu"
RESUME_SECONDS = 60.0
"""A job that was paused or moved holds its GPUs for this long before it makes progress again."""


@lru_cache(maxsize=1024)
def parts_for(gpus: int) -> tuple[Part, ...]:
    pods, each = Job(0, 0, gpus).pods()
    return (Part("workers", Shape(((GPU, each),)), pods),)


class JobReplay:
    def __init__(self, jobs: Sequence[Job], node_count: int, can_yield: bool, policy: Policy | None = None) -> None:
        self.finishes = [math.inf] * len(jobs)
        """When each job finished, or will if it runs on undisturbed."""
        self.interruptions = 0
        self._jobs, self._can_yield = jobs, can_yield
        self._snapshot = Snapshot(policy)
        self._ends: list[tuple[float, int]] = []
        self._left: dict[int, float] = {}
        """The work that remained when a job was last stopped."""
        for number in range(node_count):
            self._snapshot.put_node(Node(f"node-{number}", {GPU: GPUS_PER_NODE}))

    def run(self) -> list[float]:
        jobs, ends, snapshot = self._jobs, self._ends, self._snapshot
        arrived, wake_at = 0, math.inf
        while True:
            while ends and ends[0][0] != self.finishes[ends[0][1]]:
                heapq.heappop(ends)
            arrival = jobs[arrived].arrival if arrived < len(jobs) else math.inf
            now = min(arrival, ends[0][0] if ends else math.inf, wake_at)
            if now == math.inf:
                return self.finishes
            while ends and ends[0][0] <= now:
                end, number = heapq.heappop(ends)
                if end == self.finishes[number]:
                    self._finish(number)
            while arrived < len(jobs) and jobs[arrived].arrival <= now:
                gang = Gang(str(arrived), parts_for(jobs[arrived].gpus), now, can_yield=self._can_yield, notice=0.0)
                snapshot.put_gang(gang)
                arrived += 1
            wake_at = self._schedule(now)

    def _finish(self, number: int) -> None:
        for key in list(self._snapshot.members(str(number))):
            self._snapshot.release(key)
        self._snapshot.remove_gang(str(number))
        self._left.pop(number, None)

    def _schedule(self, now: float) -> float:
        """Returns when to do so again."""
        outcome, stopped = cycle(self._snapshot, now), False
        for decision in outcome.decisions:
            number = int(decision.gang)
            if isinstance(decision, Place):
                left = self._left.get(number)
                self.finishes[number] = now + (self._jobs[number].duration if left is None else RESUME_SECONDS + left)
                heapq.heappush(self._ends, (self.finishes[number], number))
                continue
            self._left[number] = min(self.finishes[number] - now, self._left.get(number, math.inf))
            self.finishes[number] = math.inf
            self.interruptions += 1
            stopped = True
            for key in decision.pods:
                self._snapshot.release(key)
        return now if stopped else math.inf if outcome.wake_at is None else outcome.wake_at
