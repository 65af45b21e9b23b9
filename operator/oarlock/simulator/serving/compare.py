"""`oarlock simulate serving`: Oarlock with its defaults, then every other policy tuned against its result."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from oarlock.simulator.serving.clairvoyant import clairvoyant
from oarlock.simulator.serving.fleet import Scenario
from oarlock.simulator.serving.policies import BASELINES, Oarlock
from oarlock.simulator.serving.replay import Outcome, replay
from oarlock.simulator.serving.tuning import best_fixed, best_within, tune

POLICIES = ("oarlock", *BASELINES, "static", "clairvoyant")
_TUNING_REQUESTS = 600_000
"""How many requests are replayed to tune one form of a peer, unless that would be very few or very many runs."""


def tuning_runs(scenario: Scenario) -> int:
    return min(max(_TUNING_REQUESTS // len(scenario.workload), 6), 12)


def compare(
    scenario: Scenario, policies: Sequence[str], runs: int, processes: int = 1, gpu_budget: int | None = None
) -> dict[str, Outcome]:
    ours = replay(scenario, Oarlock(scenario, gpu_budget))
    hours = {pool: ours.gpu_hours(pool) or 1e-9 for pool in scenario.first_sizes}
    # Peers that follow a queue overshoot wildly, so their users set a maximum. They get a good one.
    peak = int(max(ours.replicas(pool)[1].max(initial=1) for pool in hours))
    capped = replace(scenario, most=min(peak + 1 + peak // 5, scenario.most))
    results: dict[str, Callable[[], Outcome]] = {"oarlock": lambda: ours}
    with _executor(processes) as executor:
        if "clairvoyant" in policies:
            results["clairvoyant"] = executor.submit(clairvoyant, scenario, ours).result
        tunings = {
            name: [executor.submit(tune, capped, name, form, hours, runs) for form in forms]
            for name, forms in BASELINES.items()
            if name in policies
        }
        if "static" in policies:
            results["static"] = executor.submit(best_fixed, scenario, hours, max(runs // 4, 2)).result
        outcomes = {name: result() for name, result in results.items()}
        for name, futures in tunings.items():
            outcomes[name] = best_within([future.result().outcome for future in futures], ours.gpu_hours())
    return {name: outcomes[name] for name in POLICIES if name in outcomes}


@contextmanager
def _executor(processes: int) -> Iterator[Executor]:
    spawning = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(processes, spawning) if processes > 1 else ThreadPoolExecutor(1)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
