"""What a replica can do, learned from the work that engines report. No profile is read.

The fits are of costs, not of one throughput figure, so they still hold when prompts get longer or batches larger.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from oarlock.autoscaler.meter import EngineWork
from oarlock.autoscaler.model import DECODE, PREFILL
from oarlock.autoscaler.regression import Regression

WARM_UP_SECONDS = 5.0
"""An engine's first work is slow: it compiles kernels and fills caches."""
ASSUMED_START_UP = 120.0
_MEMORY_SECONDS = 20_000.0  # of busy engines
_GUESS_WEIGHT = 0.01
_START_UPS_KEPT = 5
_FULL_IN_A_ROW = 3


class Costs(NamedTuple):
    """In seconds, but for the last two."""

    per_prompt: float
    per_prompt_token: float
    per_prompt_token_squared: float
    per_step: float
    per_sequence: float
    per_kv_token: float
    kv_capacity: float | None
    max_sequences: float | None

    def prefill_seconds(self, tokens: float) -> float:
        return self.per_prompt + tokens * (self.per_prompt_token + tokens * self.per_prompt_token_squared)


@dataclass(slots=True)
class Capacity:
    """All of it is stored, and so survives a restart."""

    prefill: Regression = field(default_factory=lambda: Regression.of(3))
    """Seconds from prompts, their tokens, and the squares of those."""
    decode: Regression = field(default_factory=lambda: Regression.of(4))
    """Seconds from steps, generated tokens, context tokens read, and prompt tokens computed in between."""
    kv_capacity: float | None = None
    largest_batch: float = 0
    max_sequences: float | None = None
    start_ups: list[float] = field(default_factory=list)

    @property
    def start_up(self) -> float:
        return median(self.start_ups) if self.start_ups else ASSUMED_START_UP

    def costs(self, generates: bool) -> Costs | None:
        """Embeddings are all prefill, and leave nothing to learn of decode."""
        if not self.prefill.weight or (generates and not self.decode.weight):
            return None
        prompt, token, square = self.prefill.solve()
        step, sequence, kv_token, _ = self.decode.solve()
        return Costs(prompt, token, square, step, sequence, kv_token, self.kv_capacity, self.max_sequences)

    def doubted(self) -> "Capacity":
        """For engines of another revision: the old costs serve until the first new samples outweigh them."""
        prefill, decode = (
            each.faded(_GUESS_WEIGHT / each.weight) if each.weight else each for each in (self.prefill, self.decode)
        )
        return Capacity(prefill, decode, start_ups=self.start_ups)


class Learner:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._unspent: dict[str, float] = {}  # by engine: busy time that no finished prompt accounts for yet
        self._full: dict[str, int] = {}

    def learn(self, work: Sequence[EngineWork], start_ups: Sequence[float], split: bool) -> None:
        capacity = self.capacity
        capacity.start_ups = [*capacity.start_ups, *start_ups][-_START_UPS_KEPT:]
        unspent, full = {}, {}
        # Routers may give a prefill pool nothing, as they do while prompts are short.
        unused = not capacity.prefill.weight and not any(each.done.finished for each in work if each.pool == PREFILL)
        computes_all = not split or unused
        for each in work:
            warm = each.before.counters.busy_seconds >= WARM_UP_SECONDS
            if each.pool == PREFILL or computes_all:
                unspent[each.engine] = self._learn_prefill(each, warm)
            if each.pool == DECODE:
                full[each.engine] = self._learn_room(each)
                if warm:
                    self._learn_decode(each)
        self._unspent, self._full = unspent, full
        if capacity.prefill.weight > 1.1 * _MEMORY_SECONDS:
            capacity.prefill = capacity.prefill.faded(0.9)
        if capacity.decode.weight > 1.1 * _MEMORY_SECONDS:
            capacity.decode = capacity.decode.faded(0.9)

    def _learn_prefill(self, work: EngineWork, warm: bool) -> float:
        done, fit = work.done, self.capacity.prefill
        known = work.engine in self._unspent or not work.before.running
        busy = self._unspent.get(work.engine, 0) + done.busy_seconds
        if not done.finished:
            return busy
        # Prompts that share a step each report all of its time, which the engine spent once.
        seconds = min(done.finished_prefill_seconds, busy) if known else 0
        if warm and seconds > 0:
            count, tokens, squares = done.finished, done.finished_prompt_tokens, done.finished_prompt_squares
            if not fit.weight:  # Until lengths have varied, take time to be in proportion to length.
                fit.add((count, 8 * tokens, 64 * squares), 8 * seconds, _GUESS_WEIGHT * seconds)
            fit.add((count, tokens, squares), seconds, seconds)
        if not work.after.running:
            return 0
        return min(busy - seconds, done.busy_seconds) if work.pool == PREFILL else busy - seconds

    def _learn_decode(self, work: EngineWork) -> None:
        done, fit = work.done, self.capacity.decode
        if done.steps < 2 or done.generated_tokens <= 0 or done.busy_seconds <= 0:
            return
        running = work.before.running + work.after.running
        if not running:
            context = (done.finished_prompt_tokens + done.finished_output_tokens / 2) / max(done.finished, 1)
        else:
            context = (work.before.kv_tokens + work.after.kv_tokens) / running
        tokens, busy = done.generated_tokens, done.busy_seconds
        if not fit.weight:  # Until batches have varied, take twice the batch to cost half as much again.
            fit.add(
                (done.steps, 2 * tokens, 2 * tokens * context, done.prompt_tokens), 1.5 * busy, _GUESS_WEIGHT * busy
            )
        # A long prompt's tokens are counted at its end, maybe a scrape after its time was spent. Few steps show that.
        regular = min(1, done.steps * self._usual_step() / busy) ** 4 if fit.weight >= 1 else 1
        fit.add((done.steps, tokens, tokens * context, done.prompt_tokens), busy, busy * regular)

    def _usual_step(self) -> float:
        fit = self.capacity.decode
        return fit.weight / fit.moments[0]

    def _learn_room(self, work: EngineWork) -> int:
        """An engine's limit on sequences shows as a batch that stays at its largest while requests wait."""
        capacity, sample = self.capacity, work.after
        capacity.kv_capacity = sample.kv_capacity or capacity.kv_capacity
        if sample.running > capacity.largest_batch:
            capacity.largest_batch, capacity.max_sequences = sample.running, None
        has_memory = sample.kv_tokens <= 0.8 * sample.kv_capacity
        if not (sample.waiting and has_memory and sample.running == capacity.largest_batch > 0):
            return 0
        streak = self._full.get(work.engine, 0) + (work.done.finished > 0)
        if streak >= _FULL_IN_A_ROW:
            capacity.max_sequences = sample.running
        return streak
