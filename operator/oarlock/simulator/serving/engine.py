"""One modelled engine. Its events are a prompt's start and end and an answer's end, never a token.

All answers of a batch advance together, so the engine counts steps, and an answer ends at a known count. A prompt that
is computed on a decode engine holds up its batch for as long as it takes.

The router's policy sees it as a `Replica` whose estimates are exact.
"""

import heapq
import math
from collections.abc import Callable

from oarlock.autoscaler.model import EngineCounters, EngineSample
from oarlock.simulator.serving.timing import EngineTiming
from oarlock_workers.router.routing import Demand, Replica
from oarlock_workers.router.routing.speeds import Speeds

_KV_FILL = 0.95


class Engine(Replica):
    def __init__(
        self, name: str, pool: str, timing: EngineTiming, speeds: Speeds, answered: Callable[[int, float], None]
    ) -> None:
        super().__init__(name, pool, kv_tokens=timing.kv_tokens, speeds=speeds)
        self.timing, self._answered = timing, answered
        self.asked_at = self.placed_at = self.ready_at = math.inf
        self.failed = False
        self.free_at = 0.0
        """When it has computed the prompts that it was given."""
        self.next_answer_at = math.inf
        self.last_answer_at = 0.0
        self.reserved_tokens = 0.0
        """With `requests`, this includes those whose prompt is still being computed."""
        self.batch: list[tuple[float, int, float, int]] = []
        """By the step at which each ends; with the request, its KV tokens, and its answer's length."""
        self._batch_tokens = self._clock = 0.0
        self._step = timing.per_step
        self._busy = self._steps = self._generated = self._first_tokens = self._finished = self._output_tokens = 0.0
        self._prefill_total = self._prompt_tokens = self._prompt_squares = self._prompt_time = 0.0

    def backlog(self, now: float) -> float:
        return self.free_at - now if self.free_at > now else 0

    def step_seconds(self) -> float:
        timing = self.timing
        return timing.per_step + timing.per_sequence * self.requests + timing.per_kv_token * self.reserved_tokens

    def pace(self, now: float) -> float:
        return 1

    def answer_tokens(self, demand: Demand) -> float:
        return self.speeds.answer_tokens

    def room_wait(self, demand: Demand) -> float:
        fits = self.reserved_tokens + demand.prompt_tokens <= _KV_FILL * self.kv_tokens
        return 0 if not self.requests or (fits and self.requests < self.timing.max_sequences) else self._step

    def compute(self, now: float, seconds: float) -> float:
        """Takes a prompt, and returns when it is done."""
        if self.batch:
            self.advance(now)
        self.free_at = (self.free_at if self.free_at > now else now) + seconds
        self._prompt_time += seconds
        self.next_answer_at += seconds
        return self.free_at

    def computed(self, tokens: float, seconds: float) -> None:
        self._prefill_total += seconds
        self._prompt_tokens += tokens
        self._prompt_squares += tokens * tokens
        if self.pool == "prefill":
            self._finished += 1

    def join(self, now: float, request: int, kv_tokens: float, output: int) -> None:
        """The request has its first token, and the batch generates the others."""
        self.advance(now)
        self._first_tokens += 1
        self._batch_tokens += kv_tokens
        heapq.heappush(self.batch, (self._steps + output - 1, request, kv_tokens, output))
        self._plan(now)

    def advance(self, now: float) -> None:
        while self.next_answer_at <= now:
            at = self.last_answer_at = self.next_answer_at
            self._run(at)
            _, request, kv_tokens, output = heapq.heappop(self.batch)
            self._batch_tokens -= kv_tokens
            self.reserved_tokens -= kv_tokens
            self.requests -= 1
            self._finished += 1
            self._output_tokens += output
            self._plan(at)
            self._answered(request, at)
        self._run(now)

    def _run(self, until: float) -> None:
        seconds = until - (self.free_at if self.free_at > self._clock else self._clock)
        if seconds > 0 and self.batch:
            steps = seconds / self._step
            self._busy += seconds
            self._steps += steps
            self._generated += steps * len(self.batch)
        self._clock = until

    def _plan(self, now: float) -> None:
        if not self.batch:
            self.next_answer_at, self._batch_tokens = math.inf, 0
            return
        self._step = self.timing.step_seconds(len(self.batch), self._batch_tokens)
        left = self.batch[0][0] - self._steps
        self.next_answer_at = (self.free_at if self.free_at > now else now) + (left * self._step if left > 0 else 0)

    def busy_seconds(self, now: float) -> float:
        self.advance(now)
        return self._busy + self._prompt_time - self.backlog(now)

    def sample(self, now: float) -> EngineSample:
        """What a scrape of vLLM would show."""
        counters = EngineCounters(
            round(self.busy_seconds(now), 6),
            self._steps,
            self._prompt_tokens,
            self._first_tokens,
            self._generated,
            self._finished,
            self._prefill_total,
            self._prompt_tokens,
            self._prompt_squares,
            self._output_tokens,
        )
        # The router sends a few requests more than an engine has seats for, and those wait in the engine.
        full = self.requests >= self.timing.max_sequences
        running = self.requests if full else len(self.batch) + (self.free_at > now)
        return EngineSample(counters, running, int(full), self._batch_tokens, self.kv_tokens)
