"""`oarlock simulate cluster`: jobs and serving on one pool, beside the same nodes divided between them.

Weeks of requests for hundreds of GPUs can't be replayed one by one. So serving is several copies of one deployment
with the same load. One copy is replayed request by request for some days, and is the last to get its GPUs; the others
follow its sizes. On the other days, all repeat those sizes.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise
from statistics import fmean
from typing import NamedTuple

from oarlock.autoscaler.model import DECODE, PREFILL
from oarlock.simulator.faults import NodeEvent, within
from oarlock.simulator.fifo import replay_fifo
from oarlock.simulator.job_trace import GPUS_PER_NODE, Job
from oarlock.simulator.pool import Pool
from oarlock.simulator.queue import check_fit
from oarlock.simulator.serving.engine import Engine
from oarlock.simulator.serving.fleet import Fleet, Scenario
from oarlock.simulator.serving.policies import Oarlock
from oarlock.simulator.serving.replay import Outcome, apply, outcome_of
from oarlock.simulator.serving.scenarios import fixed
from oarlock.simulator.serving.workload import DAY
from oarlock.simulator.table import TraceError

_WARM_UP = 2 * DAY
"""Requests are replayed once jobs have had this long to fill the cluster."""


@dataclass(frozen=True)
class Cluster:
    jobs: Sequence[Job]
    seconds: float
    nodes: int
    faults: list[NodeEvent]
    scenario: Scenario
    copies: int
    efficiency: float


class Result(NamedTuple):
    figures: dict[str, float]
    held: list[tuple[float, int, int]]
    """From each time on: the GPUs that training holds, and those that serving does."""


def middle_of(jobs: Sequence[Job], seconds: float) -> tuple[float, list[Job]]:
    """That long a part around the median job, since traces begin and end thin, and its start."""
    start = max(min(jobs[len(jobs) // 2].arrival - seconds / 2, jobs[-1].arrival - seconds), 0)
    return start, [job._replace(arrival=job.arrival - start) for job in jobs if 0 <= job.arrival - start <= seconds]


def cluster_of(
    jobs: Sequence[Job],
    days: float,
    nodes: int,
    faults: list[NodeEvent],
    scenario: Scenario,
    copies: int,
    efficiency: float,
) -> Cluster:
    start, jobs = middle_of(jobs, days * DAY)
    seconds = max(min(days * DAY, jobs[-1].arrival), scenario.workload.seconds)
    start = min(start, max(faults[-1].time - seconds, 0)) if faults else 0
    return Cluster(jobs, seconds, nodes, within(faults, start, seconds, nodes), scenario, copies, efficiency)


class _Serving:
    """The replicas of all copies, in groups of one for each copy."""

    def __init__(self, pool: Pool, cluster: Cluster, start: float) -> None:
        self._pool, self._cluster, self._start = pool, cluster, start
        self._numbers = count()
        self._groups: dict[object, list[str]] = {}
        self._spare: list[object] = []
        self.fleet: Fleet | None = None
        self.waits: list[float] = []
        self.sizes: list[tuple[float, int]] = []

    def keep(self, size: int) -> None:
        """Replicas that no request is replayed on."""
        while len(self._spare) < size:
            self._spare.append(object())
            self._add(self._spare[-1])
        while len(self._spare) > size:
            self._remove(self._spare.pop())

    def ask(self, engine: Engine, now: float) -> None:
        if self._spare and self.fleet is None:
            self._remove(self._spare.pop())
        self._add(engine)
        self.sizes.append((now, len(self._groups)))

    def give_back(self, engine: Engine, now: float) -> None:
        self._remove(engine)
        self.sizes.append((now, len(self._groups)))

    def end_replay(self) -> None:
        self._spare, self.fleet = [*self._groups], None

    def _add(self, group: object) -> None:
        self._groups[group] = [self._add_one(group, copy) for copy in range(self._cluster.copies)]

    def _add_one(self, group: object, copy: int) -> str:
        key, gpus = f"replica-{next(self._numbers):09}", self._cluster.scenario.timing.gpus
        self._pool.add_replica(key, gpus, partial(self._placed, group, copy), partial(self._lost, group, copy))
        return key

    def _remove(self, group: object) -> None:
        for key in self._groups.pop(group):
            self._pool.remove_replica(key)

    def _replayed(self, group: object, copy: int) -> Engine | None:
        return group if isinstance(group, Engine) and copy == self._cluster.copies - 1 else None

    def _placed(self, group: object, copy: int, now: float) -> None:
        if self.fleet and (engine := self._replayed(group, copy)):
            self.fleet.place(engine, now - self._start, warm=not engine.asked_at)
            self.waits.append(now - self._start - engine.asked_at)

    def _lost(self, group: object, copy: int) -> None:
        if self.fleet and (engine := self._replayed(group, copy)):
            self.fleet.fail(engine)
        else:
            self._pool.remove_replica(self._groups[group][copy])
            self._groups[group][copy] = self._add_one(group, copy)


def one_pool(cluster: Cluster) -> tuple[Result, Outcome]:
    scenario, period = cluster.scenario, cluster.scenario.workload.seconds
    start = min(_WARM_UP, cluster.seconds - period)
    pool = Pool(cluster.jobs, cluster.nodes, cluster.faults, cluster.efficiency)
    serving = _Serving(pool, cluster, start)
    serving.keep(sum(scenario.first_sizes.values()))
    pool.run_until(start)
    fleet = serving.fleet = Fleet(scenario, serving)
    policy = Oarlock(scenario)
    for tick in range(1, math.ceil(period / policy.interval) + 1):
        now = min(tick * policy.interval, period)
        pool.run_until(start + now)
        fleet.run_until(now)
        apply(policy, fleet)
    serving.end_replay()
    served = outcome_of(fleet)

    sizes = dict(serving.sizes)
    for repeat in range(1, math.ceil((cluster.seconds - start) / period)):
        for time, size in sizes.items():
            if (at := start + repeat * period + time) < cluster.seconds:
                pool.at(at, partial(serving.keep, size))
    pool.run_until(cluster.seconds)
    work, held = pool.work_done(), [*pool.held]
    serving.keep(0)
    pool.run_until(math.inf)
    figures = _figures(cluster, pool.finishes, work, held, served)
    figures |= {"mean_gpu_wait_s": round(fmean(serving.waits or [0]), 1), "scaling_efficiency": cluster.efficiency}
    return Result(figures, held), served


def split(cluster: Cluster, rival: Outcome) -> Result:
    """Serving gets the most nodes with which it still misses as often as `rival`, and training gets the rest.

    Within nodes of its own, the HPA with the fewest misses is one that stays at its maximum. No fault hits those nodes.
    """
    sizes, served = _division(cluster.scenario, rival)
    serving = sum(sizes.values()) * cluster.copies * cluster.scenario.timing.gpus
    nodes = cluster.nodes - math.ceil(serving / GPUS_PER_NODE)
    try:
        check_fit(cluster.jobs, max(nodes, 0))
    except TraceError as error:
        raise TraceError(f"serving takes {cluster.nodes - nodes} nodes, and for the rest, {error}") from None
    faults = [event for event in cluster.faults if event.node < nodes]
    finishes = replay_fifo(cluster.jobs, nodes, strict=False, faults=faults)
    changes = sorted(
        change
        for job, end in zip(cluster.jobs, finishes, strict=True)
        for change in ((end - job.duration, job.gpus), (end, -job.gpus))
    )
    held, training = [(0.0, 0, serving)], 0
    for time, gpus in changes[: bisect_left(changes, (cluster.seconds, 0))]:
        training += gpus
        held.append((time, training, serving))
    work = _gpu_seconds(held, cluster.seconds)[0]
    figures = _figures(replace(cluster, faults=faults), finishes, work, held, served)
    return Result(figures | {"serving_nodes": cluster.nodes - nodes}, held)


def _division(scenario: Scenario, rival: Outcome) -> tuple[dict[str, int], Outcome]:
    sizes = {pool: int(rival.replicas(pool)[1].max()) for pool in scenario.first_sizes}
    outcome = fixed(scenario, sizes)
    while outcome.misses < rival.misses and max(sizes.values()) > 1:
        smaller = [sizes | {pool: sizes[pool] - 1} for pool in (PREFILL, DECODE) if sizes.get(pool, 0) > 1]
        sizes, outcome = min(((each, fixed(scenario, each)) for each in smaller), key=lambda pair: pair[1].misses)
    return sizes, outcome


def _gpu_seconds(held: list[tuple[float, int, int]], end: float) -> tuple[float, float]:
    spans = [(later[0] - time, *gpus) for (time, *gpus), later in pairwise([*held, (end, 0, 0)])]
    return sum(span[0] * span[1] for span in spans), sum(span[0] * span[2] for span in spans)


def _figures(
    cluster: Cluster, finishes: list[float], work: float, held: list[tuple[float, int, int]], served: Outcome
) -> dict[str, float]:
    # A job that grew may finish early. That earns no credit against the waits of others.
    delays = sorted(max(end - job.arrival - job.duration, 0) for job, end in zip(cluster.jobs, finishes, strict=True))
    training, serving = _gpu_seconds(held, cluster.seconds)
    down = sum(-time if goes_down else time for time, _, goes_down in cluster.faults)
    healthy = (cluster.nodes * cluster.seconds - down) * GPUS_PER_NODE
    return {
        "mean_delay_s": round(fmean(delays), 1),
        "p99_delay_s": round(delays[math.ceil(0.99 * len(delays)) - 1], 1),
        "missed_share": served.figures()["missed_share"],
        "training_work_gpu_hours": round(work / 3600, 1),
        "serving_gpu_hours": round(serving / 3600, 1),
        "idle_gpu_hours": round((healthy - training - serving) / 3600, 1),
    }
