"""What a run assumes where the user says nothing. No policy has a say in it."""

import math
from dataclasses import replace

import numpy as np

from oarlock.autoscaler.model import DECODE, PREFILL
from oarlock.autoscaler.sizing import fewest
from oarlock.simulator.serving.fleet import Scenario
from oarlock.simulator.serving.policies import Schedule
from oarlock.simulator.serving.replay import Outcome, replay
from oarlock.simulator.serving.timing import EngineTiming
from oarlock.simulator.serving.workload import Workload

_SLOWDOWN = 2
_OPENING_SECONDS = 600
_OPENING_MISSES = 0.005


def scenario_for(
    workload: Workload,
    timing: EngineTiming,
    start_up: float = 120,
    first_token: float | None = None,
    per_token: float | None = None,
    split: bool = True,
    most: int = 1000,
    least: int = 1,
) -> Scenario:
    """The objective defaults to twice an idle engine's time for the 99th-percentile request.

    Every policy starts with the fewest replicas that serve the first ten minutes, as a deployment in service would.
    """
    prompt = float(np.quantile(workload.prompts, 0.99))
    first_token = first_token or float(f"{_SLOWDOWN * timing.prefill_seconds(prompt):.2g}")
    per_token = per_token or float(f"{_SLOWDOWN * timing.step_seconds(1, prompt):.2g}")
    opening = workload.until(_OPENING_SECONDS)
    sizes = dict.fromkeys((PREFILL, DECODE) if split else (DECODE,), 1)
    scenario = Scenario(workload, timing, first_token, per_token, start_up, sizes, most, least)
    if not len(opening):
        return scenario

    def missed_share(sizes: dict[str, int]) -> float:
        return fixed(replace(scenario, workload=opening), sizes).misses / len(opening)

    sizes = dict.fromkeys(sizes, min(ample(replace(scenario, workload=opening)), most))
    for pool in reversed(sizes):
        allowed = missed_share(sizes) + _OPENING_MISSES / len(sizes)
        found = fewest(lambda size: missed_share(sizes | {pool: size}), allowed, sizes[pool] // 3, sizes[pool])  # noqa: B023
        sizes[pool] = max(found, least)
    return replace(scenario, first_sizes=sizes)


def fixed(scenario: Scenario, sizes: dict[str, int]) -> Outcome:
    return replay(replace(scenario, first_sizes=sizes), Schedule({pool: [size] for pool, size in sizes.items()}))


def ample(scenario: Scenario) -> int:
    """A size at which neither pool is what holds requests up, even in the busiest minute."""
    workload, timing = scenario.workload, scenario.timing
    prompts, outputs = workload.prompts.astype(float), workload.outputs
    step = max(scenario.time_per_output_token, 1.1 * timing.per_step)
    contexts = prompts + outputs / 2
    batching = outputs * (timing.per_sequence + timing.per_kv_token * contexts) / (1 - timing.per_step / step)
    room = outputs * step * np.maximum(contexts / timing.kv_tokens, 1 / timing.max_sequences)
    computing = timing.per_prompt + prompts * (timing.per_prompt_token + timing.per_prompt_token_squared * prompts)
    work = computing + np.maximum(batching, room)
    busiest = np.bincount((workload.arrivals // 60).astype(int), work).max() / min(60, workload.seconds)
    return math.ceil(1.3 * float(busiest)) + 3
