"""The baselines: Kueue's two queue orders, with best-fit placement and no preemption."""

import heapq
import math
from bisect import insort
from collections import deque
from collections.abc import Sequence

from oarlock.simulator.faults import NodeEvent
from oarlock.simulator.job_replay import RESUME_SECONDS
from oarlock.simulator.job_trace import GPUS_PER_NODE, Job


class _Nodes:
    def __init__(self, count: int) -> None:
        self._free = [GPUS_PER_NODE] * count
        self._by_free: list[set[int]] = [set() for _ in range(GPUS_PER_NODE)] + [set(range(count))]

    def fit(self, job: Job) -> bool:
        pods, gpus = job.pods()
        return sum(map(len, self._by_free[gpus:])) >= pods

    def take(self, job: Job) -> list[tuple[int, int]]:
        (pods, gpus), taken = job.pods(), []
        for _ in range(pods):
            node = min(next(nodes for nodes in self._by_free[gpus:] if nodes))
            self.change(node, -gpus)
            taken.append((node, gpus))
        return taken

    def change(self, node: int, gpus: int) -> None:
        self._by_free[self._free[node]].remove(node)
        self._free[node] += gpus
        self._by_free[self._free[node]].add(node)


def replay_fifo(jobs: Sequence[Job], node_count: int, strict: bool, faults: Sequence[NodeEvent] = ()) -> list[float]:
    """When each job finishes. In strict order the oldest job blocks the rest; otherwise any job that fits starts.

    A job whose node fails keeps its progress and its place in the order.
    """
    nodes, finishes = _Nodes(node_count), [math.inf] * len(jobs)
    waiting: dict[int, deque[int]] = {}
    running: list[tuple[float, int, list[tuple[int, int]]]] = []
    arrived, events, left = 0, deque(faults), [job.duration for job in jobs]
    while arrived < len(jobs) or running or events:
        now = min(jobs[arrived].arrival if arrived < len(jobs) else math.inf, running[0][0] if running else math.inf)
        now = min(now, events[0].time) if events else now
        while running and running[0][0] <= now:
            for node, gpus in heapq.heappop(running)[2]:
                nodes.change(node, gpus)
        while events and events[0].time <= now:
            _, failed, down = events.popleft()
            for end, number, taken in [each for each in running if any(node == failed for node, _ in each[2])]:
                running.remove((end, number, taken))
                left[number] = end - now + RESUME_SECONDS
                insort(waiting.setdefault(jobs[number].gpus, deque()), number)
                for node, gpus in taken:
                    nodes.change(node, gpus)
            heapq.heapify(running)
            nodes.change(failed, -GPUS_PER_NODE if down else GPUS_PER_NODE)
        while arrived < len(jobs) and jobs[arrived].arrival <= now:
            waiting.setdefault(jobs[arrived].gpus, deque()).append(arrived)
            arrived += 1
        while heads := [line[0] for line in waiting.values() if strict or nodes.fit(jobs[line[0]])]:
            job = jobs[oldest := min(heads)]
            if not nodes.fit(job):
                break
            waiting[job.gpus].popleft()
            if not waiting[job.gpus]:
                del waiting[job.gpus]
            finishes[oldest] = now + left[oldest]
            heapq.heappush(running, (finishes[oldest], oldest, nodes.take(job)))
    return finishes
