"""Finds a peer's thresholds with the fewest misses within a number of GPU-hours, with hindsight.

A pool's GPU-hours rise with its generosity, and hardly depend on the other pool's. So each run adds a point to both
curves, and the search is over how the hours are divided, with the rest found by interpolation.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from oarlock.autoscaler.model import DECODE, PREFILL
from oarlock.simulator.serving.fleet import Fleet, Scenario
from oarlock.simulator.serving.policies import BASELINES, Utilisation, concurrency
from oarlock.simulator.serving.replay import Outcome, replay
from oarlock.simulator.serving.scenarios import fixed

_CLOSE = 0.985
_DIVISIONS = (0.8, 1.25, 0.9, 1.1, 0.95, 1.05)
_RUNS_A_DIVISION = 3


class Tuned(NamedTuple):
    outcome: Outcome
    generosity: dict[str, float]


def best_within(outcomes: list[Outcome], gpu_hours: float) -> Outcome:
    """Or the cheapest, if none is within."""
    return min(outcomes, key=lambda each: (max(each.gpu_hours() - gpu_hours - 1e-9, 0), each.misses, each.gpu_hours()))


def tune(scenario: Scenario, name: str, form: str, hours: Mapping[str, float], runs: int) -> Tuned:
    """`hours` gives the total, and the first division to try."""
    make, budget = BASELINES[name][form], sum(hours.values())
    tried: list[Tuned] = []
    for generosity in _candidates(_first_guess(scenario, name, form), hours, tried):
        tried.append(Tuned(replay(scenario, make(generosity)), generosity))
        if len(tried) >= runs:
            break
    best = best_within([each.outcome for each in tried], budget)
    return next(each for each in tried if each.outcome is best)


def _candidates(first: dict[str, float], hours: Mapping[str, float], tried: list[Tuned]) -> Iterator[dict[str, float]]:
    budget = sum(hours.values())
    yield first
    for turn in range(1000):
        best = best_within([each.outcome for each in tried], budget)
        division = _DIVISIONS[(turn - 1) % len(_DIVISIONS)]
        # Later rounds aim a little lower, and so land on other points of curves that are not smooth.
        total = budget * (0.995 - 0.01 * (turn // len(_DIVISIONS) % 6))
        if PREFILL not in hours:
            yield {DECODE: _aim(tried, DECODE, total)}
            continue
        decode_hours = best.gpu_hours(DECODE) * division if turn else hours[DECODE] * 0.995
        for attempt in range(_RUNS_A_DIVISION + 2 * (turn == 0)):
            if attempt == 0 or (turn == 0 and attempt < 3):
                decode = _aim(tried, DECODE, decode_hours)
            else:
                decode_hours = tried[-1].outcome.gpu_hours(DECODE)
            generosity = {PREFILL: _aim(tried, PREFILL, max(total - decode_hours, 0.05 * total)), DECODE: decode}
            if all(generosity != each.generosity for each in tried):
                yield generosity
            if _CLOSE * budget <= tried[-1].outcome.gpu_hours() <= budget:
                break


def _aim(tried: list[Tuned], pool: str, hours: float) -> float:
    # In a run that collapsed, one pool starved the other, whose hours then say nothing of its own generosity.
    tolerable = max(3 * min(each.outcome.misses for each in tried), 0.05 * len(tried[0].outcome.missed))
    leanest = min(each.generosity[pool] for each in tried if each.outcome.misses <= tolerable)
    telling = [each for each in tried if each.outcome.misses <= tolerable or each.generosity[pool] < leanest]
    points = [(math.log(each.generosity[pool]), math.log(each.outcome.gpu_hours(pool) or 1e-9)) for each in telling]
    wanted = math.log(hours)
    above = min((point for point in points if point[1] > wanted), default=None)
    below = max((point for point in points if point[1] <= wanted and (not above or point < above)), default=None)
    if above and below:
        share = (wanted - below[1]) / (above[1] - below[1])
        return math.exp(below[0] + (above[0] - below[0]) * min(max(share, 0.1), 0.9))
    edge = above or max(points)
    # Where the curve has been flat, as it is at the minimum size, take longer strides.
    flat = sum(abs(point[1] - edge[1]) < 0.02 for point in points)
    return math.exp(edge[0] + min(max((wanted - edge[1]) * flat**2, -0.3 * flat), 0.7 * flat))


def _first_guess(scenario: Scenario, name: str, form: str) -> dict[str, float]:
    """The thresholds at which the opening minutes would hold the first sizes."""
    sizes = scenario.first_sizes
    if name == "dynamo":
        return dict.fromkeys(sizes, 1.3)
    if form == "waiting requests":
        return dict.fromkeys(sizes, 1 / 5)
    metric: Callable[[Fleet, str], float] = Utilisation() if name == "hpa" else concurrency
    fleet, totals, samples = Fleet(scenario), dict.fromkeys(sizes, 0.0), 40
    for sample in range(1, samples + 1):
        fleet.run_until(sample * min(600, scenario.workload.seconds) / samples)
        totals = {pool: total + metric(fleet, pool) / samples for pool, total in totals.items()}
    return {pool: size / (totals[pool] or 1) for pool, size in sizes.items()}


def best_fixed(scenario: Scenario, hours: Mapping[str, float], runs: int) -> Outcome:
    """Fixed sizes, there from the start."""
    each = scenario.workload.seconds * scenario.timing.gpus / 3600
    total = max(int(sum(hours.values()) / each + 1e-9), len(hours))
    if PREFILL not in hours:
        return fixed(scenario, {DECODE: total})
    decodes = sorted(range(1, total), key=lambda size: abs(size - hours[DECODE] / each))[:runs]
    outcomes = [fixed(scenario, {PREFILL: total - size, DECODE: size}) for size in decodes]
    return min(outcomes, key=lambda outcome: outcome.misses)
