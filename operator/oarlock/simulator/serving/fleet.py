"""A deployment under a workload: the router's queue, its choice of engines, and replicas that start and drain.

Engines are chosen by the router's own `choose`, from a short list that holds the likely winners: asking it about every
replica would make a run many times slower. The queue keeps the router's order and bounds.
"""

import heapq
import math
from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol, cast

import numpy as np

from oarlock.autoscaler.model import DECODE, PREFILL, PROMPT_BUCKETS, RouterSample
from oarlock.simulator.serving.engine import Engine
from oarlock.simulator.serving.timing import EngineTiming
from oarlock.simulator.serving.workload import BLOCK_TOKENS, Floats, Workload
from oarlock_workers.router.routing import Demand, choose
from oarlock_workers.router.routing.balancer import MAX_WAIT_SECONDS, MAX_WAITING, YIELDING
from oarlock_workers.router.routing.choice import Plan
from oarlock_workers.router.routing.speeds import Estimate, Speeds

_HOLD_SECONDS = 600.0
_TRANSFER_SECONDS = 0.01
_FREE_AT, _RESERVED = attrgetter("free_at"), attrgetter("reserved_tokens")


@dataclass(frozen=True)
class Scenario:
    workload: Workload
    timing: EngineTiming
    time_to_first_token: float
    time_per_output_token: float
    start_up: float
    first_sizes: dict[str, int]
    """The replicas that are ready at time 0. Its keys are the pools."""
    most: int = 1000
    least: int = 1


class GpuPool(Protocol):
    """Where a replica has to wait for its GPUs. It answers with `Fleet.place`."""

    def ask(self, engine: Engine, now: float) -> None: ...
    def give_back(self, engine: Engine, now: float) -> None: ...


class Fleet:
    def __init__(self, scenario: Scenario, gpus: GpuPool | None = None) -> None:
        self.scenario, self._gpus = scenario, gpus
        self.now = 0.0
        self.ready: dict[str, list[Engine]] = {pool: [] for pool in scenario.first_sizes}
        self.start_ups: list[float] = []
        self.lives: list[tuple[str, float, float]] = []
        """For each replica that is gone: its pool, and from when to when it held GPUs."""
        workload, timing = scenario.workload, scenario.timing
        self._arrivals: list[float] = [*workload.arrivals.tolist(), math.inf]
        self._prompts: list[int] = workload.prompts.tolist()
        self._outputs: list[int] = workload.outputs.tolist()
        self._first_tokens, self._ends = [math.inf] * len(workload), [math.inf] * len(workload)
        self._arrived = self._counted = self._named = self._offered_tokens = 0
        self._offered = [0] * (len(PROMPT_BUCKETS) + 1)
        self._queue: list[tuple[float, int]] = []
        self._prefills: list[tuple[float, int, Engine, Engine, float, float]] = []
        self._starting: list[Engine] = []
        self._draining: list[tuple[float, Engine]] = []
        self._decodes = self.ready[DECODE]
        self._plan = Plan()
        self._speeds = Speeds(
            prefill=Estimate(timing.per_prompt, timing.per_prompt_token, 2 * timing.per_prompt_token_squared),
            transfer=Estimate(_TRANSFER_SECONDS),
            answer_tokens=float(workload.outputs.mean()),
            transfers=1 << 30,
            transferred_at=math.inf,
        )
        self.short_of_room = False
        """Whether the queue waits for decode rather than for prefill."""
        for pool, size in scenario.first_sizes.items():
            self.resize(pool, size)

    def size(self, pool: str) -> int:
        return len(self.ready[pool]) + sum(engine.pool == pool for engine in self._starting)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def resize(self, pool: str, size: int) -> None:
        missing = size - self.size(pool)
        for _ in range(missing):
            self._named += 1
            engine = Engine(f"{pool}-{self._named}", pool, self.scenario.timing, self._speeds, self._ends.__setitem__)
            engine.asked_at = self.now
            self._starting.append(engine)
            if self._gpus:
                self._gpus.ask(engine, self.now)
            else:
                self.place(engine, self.now, warm=not self.now)
        for _ in range(-missing):
            starting = [engine for engine in self._starting if engine.pool == pool]
            engine = starting[-1] if starting else self.ready[pool][-1]
            (self._starting if starting else self.ready[pool]).remove(engine)
            self._draining.append((self.now, engine))

    def place(self, engine: Engine, now: float, warm: bool = False) -> None:
        engine.placed_at, engine.ready_at = now, now + (0 if warm else self.scenario.start_up)

    def fail(self, engine: Engine) -> None:
        """Its requests count as missed, and it is replaced."""
        engine.advance(self.now)
        engine.failed, size = True, self.size(engine.pool)
        for engines in (self._starting, self.ready[engine.pool]):
            if engine in engines:
                engines.remove(engine)
        self._draining = [each for each in self._draining if each[1] is not engine]
        self._retire(engine, self.now)
        self.resize(engine.pool, size)

    def run_until(self, until: float) -> None:
        while self._starting and (engine := min(self._starting, key=attrgetter("ready_at"))).ready_at <= until:
            self._serve_until(engine.ready_at)
            self._starting.remove(engine)
            self.ready[engine.pool].append(engine)
            if engine.ready_at > engine.placed_at:
                self.start_ups.append(engine.ready_at - engine.asked_at)
            self._dispatch(engine.ready_at)
        self._serve_until(until)
        if self._queue:
            oldest = until - (MAX_WAIT_SECONDS if self._decodes else max(_HOLD_SECONDS, self.scenario.start_up))
            if self._decodes and len(self._decodes) == 1:
                oldest = oldest if self._decodes[0].ready_at < oldest else -math.inf  # Held for it, until just now.
            self._queue = [entry for entry in self._queue if self._arrivals[entry[1]] >= oldest]
            heapq.heapify(self._queue)
        for since, engine in [*self._draining]:
            engine.advance(until)
            if not engine.requests and engine.free_at <= until:
                self._draining.remove((since, engine))
                self._retire(engine, max(since, engine.free_at, engine.last_answer_at))

    def _retire(self, engine: Engine, at: float) -> None:
        if engine.placed_at <= at:
            self.lives.append((engine.pool, engine.placed_at, at))
        if self._gpus:
            self._gpus.give_back(engine, self.now)

    def finish(self) -> tuple[Floats, Floats]:
        """Serves what is left. Returns each request's time to first token and time per token; inf if it was refused."""
        end, self._gpus = self.now, None
        for engine in [*self._starting, *(e for each in self.ready.values() for e in each)]:
            self._retire(engine, end)
        for _, engine in self._draining:
            self._retire(engine, end)
        draining, self._draining = self._draining, []
        while (self._queue or self._prefills) and self.now < end + _HOLD_SECONDS:
            self.run_until(self.now + 5)
        self._queue.clear()
        self._serve_until(1e18)
        for engine in [*self._decodes, *(engine for _, engine in draining)]:
            engine.advance(1e18)
        workload, first, ends = self.scenario.workload, np.array(self._first_tokens), np.array(self._ends)
        answered = np.isfinite(ends)
        per_token = np.where(answered, ends - np.where(answered, first, 0), np.inf) / np.maximum(
            workload.outputs - 1, 1
        )
        return first - workload.arrivals, np.where(answered & (workload.outputs == 1), 0, per_token)

    def router_sample(self) -> RouterSample:
        for tokens in self._prompts[self._counted : self._arrived]:
            self._offered[bisect_left(PROMPT_BUCKETS, tokens)] += 1
            self._offered_tokens += tokens
        self._counted = self._arrived
        in_flight = len(self._queue) + sum(engine.requests for engine in self._decodes)
        return RouterSample(tuple(self._offered), self._offered_tokens, len(self._queue), in_flight)

    def _serve_until(self, until: float) -> None:
        arrivals, prefills = self._arrivals, self._prefills
        while True:
            arrival, computed = arrivals[self._arrived], prefills[0][0] if prefills else math.inf
            room = min((e.next_answer_at for e in self._decodes), default=math.inf) if self.short_of_room else math.inf
            now = min(arrival, computed, room)
            if now > until:
                self.now = until
                return
            if now == computed:
                self._first_token(*heapq.heappop(prefills))
            elif now == arrival:
                self._arrived += 1
                self._arrive(now, self._arrived - 1)
                continue
            self.short_of_room = False
            if self._queue:
                self._dispatch(max(now, self.now))

    def _arrive(self, now: float, request: int) -> None:
        queue = self._queue
        if (not queue and self._send(now, request)) or len(queue) >= MAX_WAITING:
            return
        heapq.heappush(queue, (now + YIELDING * self.scenario.timing.prefill_seconds(self._prompts[request]), request))
        if len(queue) > 1 and queue[0][1] == request:
            self._dispatch(now)

    def _dispatch(self, now: float) -> None:
        self.short_of_room = False
        while self._queue and self._send(now, self._queue[0][1]):
            heapq.heappop(self._queue)

    def _send(self, now: float, request: int) -> bool:
        """False if the request has to wait."""
        decodes, partners, blocks = self._decodes, self.ready.get(PREFILL), self.scenario.workload.blocks
        if not decodes:
            return False
        for engine in decodes:
            if engine.next_answer_at <= now:
                engine.advance(now)
        demand = Demand(self._prompts[request], None, blocks[request] if blocks else (), BLOCK_TOKENS)
        free = partners or [engine for engine in decodes if engine.free_at <= now] or decodes
        decode, computer = min(decodes if partners else free, key=_RESERVED), min(free, key=_FREE_AT)
        # An idle prefill engine beside a decode engine with a batch to protect leaves nothing to choose.
        if blocks or not partners or computer.free_at > now or decode.requests < 2 or decode.room_wait(demand):
            short_list = [decode, computer]
            if blocks and len(free) > 1:
                short_list.append(max(free, key=lambda engine: engine.prefixes.matched(demand.prefix)))
            route = choose(short_list, demand, now, self._plan)
            if route and route.wait > 1e-3 and blocks:  # Those behind it in the queue would take the free engine.
                route = choose(short_list[:2], demand, now, self._plan)
            assert route
            if route.wait > 1e-3:
                self.short_of_room = route.decode.room_wait(demand) > 0
                return False
            decode, computer = cast(Engine, route.decode), cast(Engine, route.prefill or route.decode)
        tokens = demand.prompt_tokens
        if blocks:
            tokens = int(computer.prefill(demand)[0])
            computer.remember(demand)
        seconds = self.scenario.timing.prefill_seconds(demand.prompt_tokens, demand.prompt_tokens - tokens)
        decode.requests += 1
        decode.reserved_tokens += demand.prompt_tokens + self._outputs[request] / 2
        heapq.heappush(self._prefills, (computer.compute(now, seconds), request, computer, decode, tokens, seconds))
        return True

    def _first_token(
        self, now: float, request: int, computer: Engine, decode: Engine, tokens: float, seconds: float
    ) -> None:
        kv_tokens = self._prompts[request] + self._outputs[request] / 2
        if computer.failed or decode.failed:
            decode.requests -= 1
            decode.reserved_tokens -= kv_tokens
            return
        computer.computed(tokens, seconds)
        decode.join(now, request, kv_tokens, self._outputs[request])
        self._first_tokens[request] = now if computer is decode else now + _TRANSFER_SECONDS
