"""Oarlock's autoscaler and its peers, each given what it would see on a cluster.

A peer's `generosity` stands for its thresholds, one for each pool: twice the generosity asks for about twice the
replicas. Requests that wait in the router count as waiting for the pool that holds them up.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from oarlock.autoscaler.autoscaler import Autoscaler
from oarlock.autoscaler.model import DECODE, INTERVAL, PREFILL, Bounds, Goal, PoolState, Snapshot
from oarlock.simulator.serving.fleet import Fleet, Scenario

Metric = Callable[[Fleet, str], float]
"""A pool's total."""


class Policy(Protocol):
    interval: float

    def sizes(self, fleet: Fleet) -> Mapping[str, int]: ...


class Oarlock:
    """It is told the objective and the bounds: neither the engine's timing nor its start-up time."""

    interval = INTERVAL

    def __init__(self, scenario: Scenario, gpu_budget: int | None = None) -> None:
        bounds = Bounds(scenario.least, scenario.most, scenario.timing.gpus)
        objective = scenario.time_to_first_token, scenario.time_per_output_token
        self.goal = Goal(dict.fromkeys(scenario.first_sizes, bounds), *objective, gpu_budget)
        self.autoscaler = Autoscaler()

    def sizes(self, fleet: Fleet) -> Mapping[str, int]:
        self.decision = self.autoscaler.step(scrape(fleet), self.goal)
        return self.decision.sizes


def scrape(fleet: Fleet) -> Snapshot:
    pools = {
        pool: PoolState(fleet.size(pool), {engine.name: engine.sample(fleet.now) for engine in engines})
        for pool, engines in fleet.ready.items()
    }
    start_ups, fleet.start_ups = fleet.start_ups, []
    return Snapshot(fleet.now, pools, {"router": fleet.router_sample()}, start_ups)


class Schedule:
    """Sizes that were fixed beforehand, one for each interval. The last one stays."""

    def __init__(self, plan: Mapping[str, Sequence[int]], interval: float = 30.0) -> None:
        self._plan, self.interval = plan, interval

    def sizes(self, fleet: Fleet) -> Mapping[str, int]:
        place = round(fleet.now / self.interval)
        return {pool: sizes[min(place, len(sizes) - 1)] for pool, sizes in self._plan.items()}


def waiting(fleet: Fleet, pool: str) -> float:
    held_up_by = DECODE if fleet.short_of_room or PREFILL not in fleet.ready else PREFILL
    return fleet.queued if pool == held_up_by else 0


def concurrency(fleet: Fleet, pool: str) -> float:
    engines, now = fleet.ready[pool], fleet.now
    for engine in engines:
        if engine.next_answer_at <= now:
            engine.advance(now)
    return waiting(fleet, pool) + sum(len(engine.batch) + (engine.free_at > now) for engine in engines)


class Utilisation:
    """Of the GPU for prefill. A decode engine's GPU is always busy, so for it, of the KV cache."""

    def __init__(self) -> None:
        self._at = 0.0
        self._busy: dict[str, float] = {}

    def __call__(self, fleet: Fleet, pool: str) -> float:
        engines = fleet.ready[pool]
        if pool == DECODE:
            return sum(engine.sample(fleet.now).kv_tokens / engine.kv_tokens for engine in engines)
        before, seconds = self._busy, fleet.now - self._at
        self._busy, self._at = {engine.name: engine.busy_seconds(fleet.now) for engine in engines}, fleet.now
        return sum(busy - before.get(name, 0) for name, busy in self._busy.items()) / seconds


class Hpa:
    """Kubernetes' algorithm, on the mean of the last `samples` values of a metric. KEDA feeds the same."""

    interval = 15.0

    def __init__(self, generosity: Mapping[str, float], metric: Metric, samples: int) -> None:
        self._generosity, self._metric = generosity, metric
        self._values = {pool: deque[float](maxlen=samples) for pool in generosity}
        self._wishes = {pool: deque[int](maxlen=int(300 / self.interval)) for pool in generosity}

    def sizes(self, fleet: Fleet) -> Mapping[str, int]:
        return {pool: self._size(fleet, pool) for pool in self._generosity}

    def _size(self, fleet: Fleet, pool: str) -> int:
        values, wishes = self._values[pool], self._wishes[pool]
        values.append(self._metric(fleet, pool))
        size, ready = fleet.size(pool), len(fleet.ready[pool])
        wanted = sum(values) / len(values) * self._generosity[pool]
        rising = wanted > ready  # Starting pods then count as idle.
        ratio = wanted / max(size if rising else ready, 1)
        if not wishes:
            wishes.append(size)
        wishes.append(size if abs(ratio - 1) <= 0.1 or rising != (ratio > 1) else math.ceil(wanted))
        return min(wishes[-1], max(size + 4, 2 * size)) if wishes[-1] > size else min(size, max(wishes))


class Kpa:
    """Knative's pod autoscaler."""

    interval = 2.0

    def __init__(self, generosity: Mapping[str, float]) -> None:
        self._generosity = generosity
        self._values = {pool: deque[float](maxlen=30) for pool in generosity}
        self._calm_at = dict.fromkeys(generosity, 60.0)  # It starts in panic, so as not to shrink on no data.

    def sizes(self, fleet: Fleet) -> Mapping[str, int]:
        return {pool: self._size(fleet, pool) for pool in self._generosity}

    def _size(self, fleet: Fleet, pool: str) -> int:
        values, ready = self._values[pool], max(len(fleet.ready[pool]), 1)
        values.appendleft(concurrency(fleet, pool) * self._generosity[pool])
        if len(values) < 3:
            return fleet.size(pool)
        stable, sudden = math.ceil(sum(values) / len(values)), math.ceil((values[0] + values[1] + values[2]) / 3)
        if sudden >= 2 * ready:
            self._calm_at[pool] = fleet.now + 60
        return max(stable, sudden, fleet.size(pool)) if fleet.now < self._calm_at[pool] else max(stable, ready // 2)


class Dynamo:
    """NVIDIA Dynamo's SLA planner, with the exact profile of the engine. It expects the last interval's load again."""

    interval = 180.0

    def __init__(self, generosity: Mapping[str, float]) -> None:
        self._generosity = generosity

    def sizes(self, fleet: Fleet) -> Mapping[str, int]:
        scenario = fleet.scenario
        workload, timing = scenario.workload, scenario.timing
        first, last = workload.arrivals.searchsorted([fleet.now - self.interval, fleet.now])
        if first == last:
            return dict.fromkeys(self._generosity, 1)
        rate = (last - first) / self.interval
        prompt, output = workload.prompts[first:last].mean(), workload.outputs[first:last].mean()
        context = prompt + output / 2
        per_sequence = max(timing.step_seconds(1, context) - timing.per_step, 1e-9)
        batch = (scenario.time_per_output_token - timing.per_step) / per_sequence
        batch = max(min(batch, timing.kv_tokens / context, timing.max_sequences), 1)
        # Its corrections of observed over profiled latency are 1 here: the profile is the engine.
        loads = {
            PREFILL: rate * timing.prefill_seconds(prompt),
            DECODE: rate * output * timing.step_seconds(batch, batch * context) / batch,
        }
        if PREFILL not in self._generosity:
            loads[DECODE] += loads[PREFILL]
        return {pool: math.ceil(loads[pool] * generosity) for pool, generosity in self._generosity.items()}


BASELINES: dict[str, dict[str, Callable[[Mapping[str, float]], Policy]]] = {
    "hpa": {
        "utilisation over 15 s": lambda generosity: Hpa(generosity, Utilisation(), 1),
        "utilisation over 60 s": lambda generosity: Hpa(generosity, Utilisation(), 4),
    },
    "keda": {
        "waiting requests": lambda generosity: Hpa(generosity, waiting, 1),
        "running and waiting requests over 60 s": lambda generosity: Hpa(generosity, concurrency, 4),
    },
    "kpa": {"concurrency": Kpa},
    "dynamo": {"token rates": Dynamo},
}
"""Each is tuned in each of its forms."""
