"""An event's cost to the scheduler's core at 5,000 nodes, 50,000 pods and 10,000 waiting jobs, and at a tenth of that.

The cluster is full, and the waiting jobs ask for 90 different things in three queues. An event's cost is the CPU
time of entering it in the snapshot and of every cycle that follows from it. The two sizes take turns, so that other
load on the machine falls on both.
"""

import gc
import itertools
import json
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

from oarlock import scheduler as core

GPU, RACK = "nvidia.com/gpu", "topology.example.com/rack"
QUEUES = ("research", "product", "serving")
SIZES = ((1, 1), (1, 4), (1, 8), (4, 8), (16, 8))
"""Pods, and the GPUs of each."""


def _shape(gpus: int) -> core.Shape:
    requests = {"cpu": 1 + 4 * gpus, "memory": f"{1 + 32 * gpus}Gi", GPU: gpus}
    return core.shape_from({"spec": {"containers": [{"name": "main", "resources": {"requests": requests}}]}})


def _node(number: int, cordoned: bool = False) -> core.Node:
    labels = {
        "kubernetes.io/hostname": f"node-{number}",
        RACK: f"rack-{number // 16}",
        "nvidia.com/gpu.product": "H100" if number // 16 % 2 else "A100",
    }
    allocatable = {"cpu": 96, "memory": "1Ti", "pods": 110, GPU: 8}
    metadata = {"name": f"node-{number}", "labels": labels}
    return core.node_from(
        {"metadata": metadata, "spec": {"unschedulable": cordoned}, "status": {"allocatable": allocatable}}
    )


class _Cluster:
    def __init__(self, nodes: int) -> None:
        self.snapshot, self.now, self.nodes = core.Snapshot(), 3600.0, nodes
        self.random, self.serial = random.Random(0), itertools.count()
        self.shapes = {gpus: _shape(gpus) for gpus in (0, 1, 4, 8)}
        self.running: list[str] = []
        for name in QUEUES:
            self.snapshot.put_queue(core.Queue(name, {GPU: nodes}))
        for number in range(nodes):
            self.snapshot.put_node(_node(number))
            for _ in range(2):
                self.snapshot.occupy(self._key(), core.Pod(f"node-{number}", self.shapes[0].requests))
            for pods in (4, 2, 1, 1):
                self._already_running(f"node-{number}", pods)
        for _ in range(2 * nodes):
            self._submit()
        self._decide()

    def job_arrives(self) -> None:
        self._submit()
        self._decide()

    def job_finishes(self) -> None:
        while not self.snapshot.members(gang := self.running.pop(self.random.randrange(len(self.running)))):
            pass
        for key in list(self.snapshot.members(gang)):
            self.snapshot.release(key)
        self.snapshot.remove_gang(gang)
        self._decide()

    def urgent_job_preempts(self) -> None:
        part = core.Part("workers", self.shapes[8], 2)
        self.snapshot.put_gang(core.Gang(key := self._key(), (part,), self.now, queue="serving", priority=100))
        self._decide()
        assert self.snapshot.members(key)

    def other_pod_comes_and_goes(self) -> None:
        node = f"node-{self.random.randrange(self.nodes)}"
        self.snapshot.occupy(key := self._key(), core.Pod(node, self.shapes[0].requests))
        self._decide()
        self.snapshot.release(key)
        self._decide()

    def node_is_cordoned_and_back(self) -> None:
        number = self.random.randrange(self.nodes)
        for cordoned in (True, False):
            self.snapshot.put_node(_node(number, cordoned))
            self._decide()

    def _key(self) -> str:
        return f"team/job-{next(self.serial)}"

    def _already_running(self, node: str, pods: int) -> None:
        key, part = self._key(), core.Part("workers", self.shapes[1], pods)
        queue, can_yield = self.random.choice(QUEUES), self.random.random() < 0.5
        self.snapshot.put_gang(core.Gang(key, (part,), 3000.0, queue=queue, can_yield=can_yield, started_at=3000.0))
        for _ in range(pods):
            self.snapshot.occupy(self._key(), core.Pod(node, part.shape.requests, key, part.name))
        self.running.append(key)

    def _submit(self) -> None:
        pods, gpus = self.random.choice(SIZES)
        where = self.random.choice([{}, {"required_topology": (RACK,)}, {"gpu_models": ("H100",)}])
        part, queue = core.Part("workers", self.shapes[gpus], pods), self.random.choice(QUEUES)
        priority = self.random.choice((-1, -2))
        self.snapshot.put_gang(core.Gang(self._key(), (part,), self.now, queue=queue, priority=priority, **where))

    def _decide(self) -> None:
        self.now += 0.1
        again = True
        while again:
            outcome = core.cycle(self.snapshot, self.now)
            again = outcome.wake_at == self.now
            for decision in outcome.decisions:
                if isinstance(decision, core.Place):
                    self.running.append(decision.gang)
                else:
                    again = True
                    for key in decision.pods:
                        self.snapshot.release(key)


EVENTS: tuple[Callable[[_Cluster], None], ...] = (
    _Cluster.job_arrives,
    _Cluster.job_finishes,
    _Cluster.urgent_job_preempts,
    _Cluster.other_pod_comes_and_goes,
    _Cluster.node_is_cordoned_and_back,
)


def _placement_rate() -> float:
    snapshot, part = core.Snapshot(), core.Part("workers", _shape(1), 1)
    for number in range(1000):
        snapshot.put_node(_node(number))
    start = time.process_time()
    for number in range(3000):
        snapshot.put_gang(core.Gang(f"job-{number}", (part,)))
    return len(core.cycle(snapshot, 0.0).decisions) / (time.process_time() - start)


def measure(nodes: int = 5000, rounds: int = 100) -> dict[str, Any]:
    """Mean milliseconds for each kind of event at both sizes, the worst ratio between them, and the core's memory."""
    rate = _placement_rate()
    tracemalloc.start()
    large = _Cluster(nodes)
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    small = _Cluster(nodes // 10)
    gc.collect()
    times: dict[str, tuple[list[float], list[float]]] = {event.__name__: ([], []) for event in EVENTS}
    for _ in range(rounds):
        for event in EVENTS:
            for cluster, taken in zip((small, large), times[event.__name__], strict=True):
                start = time.process_time()
                event(cluster)
                taken.append(1000 * (time.process_time() - start))
    means = {name: [round(statistics.fmean(taken), 3) for taken in pair] for name, pair in times.items()}
    return {
        "decision_ms": {name: {"tenth": tenth, "full": full} for name, (tenth, full) in means.items()},
        "decision_cost_ratio": round(max(full / tenth for tenth, full in means.values()), 2),
        "core_memory_mb": round(memory / 1e6),
        "core_pods_per_s": round(rate),
    }


def main() -> None:
    figures = measure()
    print(f"{'event':28}{'500 nodes, ms':>16}{'5,000 nodes, ms':>18}{'ratio':>8}")
    for name, cost in figures["decision_ms"].items():
        tenth, full = cost["tenth"], cost["full"]
        print(f"{name.replace('_', ' '):28}{tenth:16.2f}{full:18.2f}{full / tenth:8.2f}")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
