"""One policy on one scenario, and its figures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oarlock.simulator.serving.fleet import Fleet, Scenario
from oarlock.simulator.serving.policies import Policy
from oarlock.simulator.serving.workload import Floats


@dataclass(frozen=True)
class Outcome:
    first_token: Floats
    per_token: Floats
    missed: NDArray[np.bool_]
    lives: list[tuple[str, float, float]]
    gpus: int
    """Of one replica."""

    @property
    def misses(self) -> int:
        return int(self.missed.sum())

    def gpu_hours(self, pool: str | None = None) -> float:
        """From a replica's getting its GPUs, through start-up and draining."""
        return sum(end - start for each, start, end in self.lives if pool in (None, each)) * self.gpus / 3600

    def replicas(self, pool: str | None = None) -> tuple[Floats, Floats]:
        """The times at which the count changes, and the count from each on."""
        lives = np.array([(start, end) for each, start, end in self.lives if pool in (None, each)]).reshape(-1, 2)
        times = np.unique(lives)[:-1]
        started, ended = (np.searchsorted(np.sort(column), times, side="right") for column in lives.T)
        return times, (started - ended).astype(float)

    def figures(self) -> dict[str, float]:
        answered = np.isfinite(self.per_token)
        figures = {"missed_share": self.misses / len(self.missed), "gpu_hours": self.gpu_hours()}
        figures["refused_share"] = 1 - float(answered.mean())
        if answered.any():
            figures["ttft_p99_s"] = float(np.quantile(self.first_token[answered], 0.99))
            figures["tpot_p99_s"] = float(np.quantile(self.per_token[answered], 0.99))
        figures["peak_gpus"] = float(self.replicas()[1].max(initial=0)) * self.gpus
        figures["replica_starts"] = sum(start > 0 for _, start, _ in self.lives)
        return {name: float(f"{value:.6g}") for name, value in figures.items()}


def apply(policy: Policy, fleet: Fleet) -> None:
    scenario = fleet.scenario
    for pool, size in policy.sizes(fleet).items():
        least = scenario.least if fleet.queued == 0 else max(scenario.least, 1)
        fleet.resize(pool, min(max(size, least), scenario.most))


def outcome_of(fleet: Fleet) -> Outcome:
    scenario = fleet.scenario
    first_token, per_token = fleet.finish()
    missed = (first_token > scenario.time_to_first_token) | (per_token > scenario.time_per_output_token)
    return Outcome(first_token, per_token, missed, fleet.lives, scenario.timing.gpus)


def replay(scenario: Scenario, policy: Policy) -> Outcome:
    fleet, seconds = Fleet(scenario), scenario.workload.seconds
    for tick in range(1, int(np.ceil(seconds / policy.interval))):
        fleet.run_until(tick * policy.interval)
        apply(policy, fleet)
    fleet.run_until(seconds)
    return outcome_of(fleet)
