"""The autoscaler on simulated engines, with what it sees open to tampering."""

import numpy as np

from oarlock.autoscaler.autoscaler import Autoscaler
from oarlock.autoscaler.model import INTERVAL, Bounds, Goal
from oarlock.simulator.serving.fleet import Fleet, Scenario
from oarlock.simulator.serving.policies import scrape
from oarlock.simulator.serving.replay import outcome_of
from oarlock.simulator.serving.timing import EngineTiming
from oarlock.simulator.serving.workload import Workload

ENGINE = EngineTiming("test", 1, 200_000, 0.02, 3e-4, 1e-8, 0.03, 1e-3, 3e-7)
"""A prompt of 1,000 tokens takes 0.33 s, and a lone answer 31 ms a token."""


def traffic(*phases, seed=0):
    """Each phase is (seconds, requests a second), and may go on with mean prompt and output lengths."""
    random, start, columns = np.random.default_rng(seed), 0, []
    for seconds, rate, *lengths in phases:
        count, (prompt, output) = random.poisson(seconds * rate), lengths or (1000, 100)
        arrivals = start + np.sort(random.uniform(0, seconds, count))
        columns.append((arrivals, *(random.integers(mean // 2, 3 * mean // 2 + 1, count) for mean in (prompt, output))))
        start += seconds
    return Workload(*map(np.concatenate, zip(*columns, strict=True)), start)


class Rig:
    def __init__(self, workload, *, engine=ENGINE, start_up=60, least=1, most=50, slo=(2, 0.06), goal=None, **sizes):
        sizes = sizes or {"prefill": 2, "decode": 1}
        self.fleet = Fleet(Scenario(workload, engine, *(each or 1e9 for each in slo), start_up, sizes))
        self.goal = Goal(dict.fromkeys(sizes, Bounds(least, most)), *slo, **(goal or {}))
        self.autoscaler = Autoscaler()
        self.history = []

    def run(self, until, tamper=lambda snapshot: snapshot):
        while self.fleet.now < until:
            self.fleet.run_until(self.fleet.now + INTERVAL)
            self.decision = self.autoscaler.step(tamper(scrape(self.fleet)), self.goal)
            self.history.append((self.fleet.now, self.decision))
            for pool, size in self.decision.sizes.items():
                self.fleet.resize(pool, size)
        return self.decision

    def sizes(self, pool, since=0):
        return [decision.sizes[pool] for now, decision in self.history if now > since]

    def missed(self, since=0):
        """It ends the run."""
        return outcome_of(self.fleet).missed[self.fleet.scenario.workload.arrivals >= since].mean()
