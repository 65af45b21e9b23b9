"""Cold loads under Zipf popularity, in simulated time.

The router's own balancer and the engines' own eviction run against the stand-in engine's scheduler. Filling the disks
takes tens of thousands of requests, which is too many to play in real time for each policy. The second half of a run
is measured.
"""

import bisect
import heapq
import itertools
import math
import random
import statistics
import zlib
from collections import Counter, deque
from dataclasses import dataclass

from oarlock.simulator.serving.timing import LLAMA_8B_H200
from oarlock_workers.engine.popularity import Popularity
from oarlock_workers.engine.shelf import Limits
from oarlock_workers.router.routing import Balancer, Demand, Replica, Route, choose
from tests.engine.batcher import Batcher, Sequence

ADAPTERS, ENGINES = 10_000, 8
LOAD_BOUND = 1.25


@dataclass(frozen=True)
class Scenario:
    room: int
    """Adapters on each engine's disk."""
    requests: int
    exponent: float = 1
    slots: int = 8
    """Adapters in one batch."""
    rate: float = 60
    load_seconds: float = 0.3
    seed: int = 0

    def weights(self):
        return [rank**-self.exponent for rank in range(1, ADAPTERS + 1)]

    def arrivals(self):
        """Time, adapter, prompt tokens and answer tokens."""
        chance, now = random.Random(self.seed), 0.0
        for rank in chance.choices(range(ADAPTERS), self.weights(), k=self.requests):
            now += chance.expovariate(self.rate)
            yield now, f"{self.seed}-{rank}", chance.randint(64, 1024), chance.randint(16, 240)

    def fewest_cold_share(self):
        """No policy can expect less: the disks hold only so many, and an adapter's first request is always cold."""
        weights, half = self.weights(), self.requests // 2
        total = sum(weights)
        firsts = sum((1 - each / total) ** half - (1 - each / total) ** (2 * half) for each in weights) / half
        return max(firsts, sum(weights[ENGINES * self.room :]) / total)


def least_loaded(replicas, demand, _now, _plan):
    """Among equals, one that has the adapter."""
    chosen = min(replicas, key=lambda each: (each.requests, not each.holds(demand.adapter), each.last_chosen))
    return Route(demand, chosen, None, 0, 0)


class BoundedHashing:
    """Consistent hashing with bounded loads (Mirrokni, Thorup and Zadimoghaddam)."""

    def __init__(self):
        self._ring = []

    def __call__(self, replicas, demand, _now, _plan):
        if not self._ring:
            chance = random.Random(0)
            self._ring = sorted((chance.getrandbits(32), index) for index in range(len(replicas)) for _ in range(256))
        bound = math.ceil(LOAD_BOUND * (sum(each.requests for each in replicas) + 1) / len(replicas))
        start = bisect.bisect(self._ring, (zlib.crc32(demand.adapter.encode()),))
        onward = (replicas[self._ring[place % len(self._ring)][1]] for place in itertools.count(start))
        return Route(demand, next(each for each in onward if each.requests < bound), None, 0, 0)


POLICIES = {"oarlock": lambda: choose, "least-loaded": lambda: least_loaded, "bounded hashing": BoundedHashing}


def simulate(scenario, policy, by_recency=False):
    return Run(scenario, policy, Recency if by_recency else Popularity).figures()


class Recency:
    """Drops the least recently used, as vLLM itself does."""

    def __init__(self):
        self._used, self._uses = {}, itertools.count()

    def use(self, adapter, _held):
        self._used[adapter] = next(self._uses)

    def least(self, adapters):
        return min(adapters, key=self._used.__getitem__)


class _Engine:
    def __init__(self, run, name, eviction):
        scenario = run.scenario
        self.run, self.eviction = run, eviction()
        self.held, self.users = set(), Counter()
        self.replica = Replica(name, kv_tokens=LLAMA_8B_H200.kv_tokens, adapter_slots=scenario.slots)
        self.batcher = Batcher(LLAMA_8B_H200, scenario.slots)
        self.loading, self.unstarted = {}, deque()
        self.stretch = None  # of equal steps: its start, a step's seconds, and how many

    def take(self, sequence):
        adapter = sequence.adapter
        self.eviction.use(adapter, len(self.held))
        self.users[adapter] += 1
        if adapter in self.loading:
            self.loading[adapter].append(sequence)
        elif adapter in self.held:
            self._admit([sequence])
        else:
            self.loading[adapter] = [sequence]
            self.unstarted.append(adapter)
            self.run.cold_loads += self.run.measuring
            self._start_loads()

    def _start_loads(self):
        while self.unstarted and len(self.loading) - len(self.unstarted) < Limits.concurrent_fetches:
            if len(self.held) >= self.run.scenario.room:
                self.held.remove(self.eviction.least(self.held - self.users.keys()))
            self.held.add(adapter := self.unstarted.popleft())
            self.run.at(self.run.now + self.run.scenario.load_seconds, self._loaded, adapter)

    def _loaded(self, adapter):
        self._admit(self.loading.pop(adapter))
        self.replica.adapters = self.held - self.loading.keys()
        self._start_loads()

    def _admit(self, sequences):
        self.batcher.waiting += sequences
        if self.stretch is None:
            self._plan()
        else:
            start, seconds, steps = self.stretch
            self._step_until(start, seconds, min(steps, int((self.run.now - start) / seconds) + 1))

    def _plan(self):
        self.stretch, batcher = None, self.batcher
        if batcher.running or batcher.waiting:
            seconds = batcher.plan()
            steps = min(each.answer_tokens - each.generated if each.generated else 1 for each in batcher.running)
            self._step_until(self.run.now, seconds, steps)

    def _step_until(self, start, seconds, steps):
        self.stretch = stretch = (start, seconds, steps)
        self.run.at(start + seconds * steps, self._stepped, stretch)

    def _stepped(self, stretch):
        if stretch is not self.stretch:
            return
        for sequence in self.batcher.running:
            sequence.generated += stretch[2] - 1
        for sequence in self.batcher.complete():
            self.run.advanced(sequence)
            if sequence.generated == sequence.answer_tokens:
                self.users -= {sequence.adapter: 1}
        self._plan()


class Run:
    def __init__(self, scenario, policy, eviction):
        self.scenario, self.now, self.measuring, self.cold_loads = scenario, 0.0, False, 0
        self._balancer, self._events, self._order = Balancer(POLICIES[policy]()), [], itertools.count()
        engines = [_Engine(self, str(number), eviction) for number in range(ENGINES)]
        self._engines = {engine.replica: engine for engine in engines}
        for replica in self._engines:
            self._balancer.add(replica)
        self._asked, self._waits, self._retry_at = {}, [], math.inf

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def figures(self):
        for number, (time, *request) in enumerate(self.scenario.arrivals()):
            self.at(time, self._arrive, number >= self.scenario.requests // 2, *request)
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            self._assign()
        assert not self._asked
        cuts = statistics.quantiles(self._waits, n=100)
        return {"cold_share": self.cold_loads / len(self._waits), "ttft_p50": cuts[49], "ttft_p99": cuts[98]}

    def advanced(self, sequence):
        route = sequence.listener
        if route.demand in self._asked:
            arrived, is_measured, _ = self._asked.pop(route.demand)
            self._waits += [self.now - arrived] * is_measured
            self._balancer.first_token(route, self.now)
        if sequence.generated == sequence.answer_tokens:
            self._balancer.finished(route, self.now, sequence.generated)

    def _arrive(self, is_measured, adapter, prompt_tokens, answer_tokens):
        self.measuring = is_measured
        demand = Demand(prompt_tokens, adapter=adapter)  # The router is not told how long the answer will be.
        self._asked[demand] = (self.now, is_measured, answer_tokens)
        self._balancer.submit(demand, self.now)

    def _assign(self):
        for route in self._balancer.assign(self.now):
            demand = route.demand
            sequence = Sequence(demand.prompt_tokens, self._asked[demand][2], [], demand.adapter, listener=route)
            self._engines[route.decode].take(sequence)
        if self._balancer.retry_at < (self._retry_at if self._retry_at > self.now else math.inf):
            self._retry_at = max(self._balancer.retry_at, self.now + 0.002)
            self.at(self._retry_at, lambda: None)
