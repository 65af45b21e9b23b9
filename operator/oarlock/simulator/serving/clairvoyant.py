"""The cheapest sizes for a number of misses, for one who knows every request to come.

Each pool is replayed at fixed sizes, which shows what each size misses in each half minute. Dynamic programming then
finds the cheapest path through those sizes for a price per miss, paying for every start-up. The plan is replayed like
any policy, so its figures are ones that can be had, not a bound.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from oarlock.simulator.serving.fleet import Scenario
from oarlock.simulator.serving.policies import Schedule
from oarlock.simulator.serving.replay import Outcome, replay
from oarlock.simulator.serving.scenarios import ample, fixed
from oarlock.simulator.serving.workload import Floats

_WINDOW = 30.0
_PRICES = 64
_SIZES_REPLAYED = 12
_MOST_STATES = 48


def clairvoyant(scenario: Scenario, rival: Outcome) -> Outcome:
    """With no more misses than `rival`, whose own plan is one that a clairvoyant could follow."""
    workload = scenario.workload
    per_request = max(rival.gpu_hours() * 3600 / rival.gpus / len(workload), 1e-9)
    prices = per_request * np.geomspace(0.1, 3000, _PRICES)  # in replica-seconds
    plans = {
        pool: _cheapest_paths(*_misses_by_size(scenario, pool, rival), prices, scenario.start_up)
        for pool in scenario.first_sizes
    }
    best, low, high = rival, -1, _PRICES
    while high - low > 1:
        middle = (low + high) // 2
        plan = {pool: _started_early(paths[middle], scenario.start_up) for pool, paths in plans.items()}
        first_sizes = {pool: sizes[0] for pool, sizes in plan.items()}
        outcome = replay(replace(scenario, first_sizes=first_sizes), Schedule(plan, _WINDOW))
        if outcome.misses > rival.misses:
            low = middle
        else:
            high, best = middle, min(best, outcome, key=Outcome.gpu_hours)
    return best


def _misses_by_size(scenario: Scenario, pool: str, rival: Outcome) -> tuple[NDArray[np.int64], Floats]:
    """The sizes, and for each of them the misses in each window."""
    plenty = min(ample(scenario), scenario.most)
    counts = rival.replicas(pool)[1]
    least, most = max(int(0.6 * counts.min(initial=plenty)), 1), int(counts.max(initial=1))
    windows = np.minimum(scenario.workload.arrivals // _WINDOW, math.ceil(scenario.workload.seconds / _WINDOW) - 1)
    replayed: list[int] = []
    rows: list[Floats] = []
    for size in _spaced(min(least, most), min(most + 1, scenario.most), _SIZES_REPLAYED):
        missed = fixed(scenario, dict.fromkeys(scenario.first_sizes, plenty) | {pool: size}).missed
        replayed.append(size)
        rows.append(
            np.bincount(windows.astype(int), missed, math.ceil(scenario.workload.seconds / _WINDOW)).astype(float)
        )
        if not missed.any():
            break
    sizes = np.array(_spaced(replayed[0], replayed[-1], _MOST_STATES))
    return sizes, np.expm1([np.interp(sizes, replayed, np.log1p(column)) for column in np.array(rows).T])


def _spaced(least: int, most: int, count: int) -> list[int]:
    if most - least < count:
        return [*range(least, most + 1)]
    return sorted({round(size) for size in np.geomspace(least, most, count)})


def _cheapest_paths(sizes: NDArray[np.int64], misses: Floats, prices: Floats, start_up: float) -> NDArray[np.int64]:
    """For each price, a size for each window."""
    starting = np.maximum(sizes[None, :] - sizes[:, None], 0) * max(start_up, 1)
    costs = np.zeros((len(prices), len(sizes)))
    came_from = np.empty((len(misses), *costs.shape), np.uint8)
    for window, missed in enumerate(misses):
        options = costs[:, :, None] + starting
        came_from[window] = options.argmin(axis=1)
        costs = options.min(axis=1) + sizes * _WINDOW + prices[:, None] * missed
    state, paths = costs.argmin(axis=1), np.empty((len(prices), len(misses)), np.int64)
    for window in reversed(range(len(misses))):
        paths[:, window] = sizes[state]
        state = came_from[window, np.arange(len(prices)), state]
    return paths


def _started_early(path: NDArray[np.int64], start_up: float) -> list[int]:
    lead, sizes = math.ceil(start_up / _WINDOW), path.tolist()
    return [max(sizes[window : window + lead + 1]) for window in range(len(sizes))]
