"""One engine as routing sees it: the work that it was given, and from that, how soon it could do more."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

from oarlock_workers.router.routing.prefixes import Prefixes
from oarlock_workers.router.routing.speeds import Speeds

_KV_FILL = 0.95
"""Beyond this, an engine would soon preempt an answer to make room for another."""
_FIRST_SEATS = 256
_OVERDUE_SHARE = 0.25
"""A prompt that takes longer than predicted is expected to need this much of its delay again."""
_PACE_LEARNING = 0.1
_PACE_MEMORY_SECONDS = 60


@dataclass(slots=True, eq=False)
class Demand:
    prompt_tokens: int
    max_tokens: int | None = None
    prefix: Sequence[int] = ()
    """A number for each block of the prompt. Equal numbers mean equal prompts up to the end of that block."""
    block_tokens: float = 256
    adapter: str | None = None
    splittable: bool = True
    """Whether another engine may do the prefill."""
    streamed: bool = True
    """Otherwise, nobody sees when the first token comes."""
    key: str = ""
    """Keys get equal shares when requests have to wait."""
    accepts: Callable[[Replica], bool] | None = None
    """Which replicas may serve it, if not all."""
    adapter_followers: float = 0
    """How many more requests for the adapter a replica can expect soon."""


@dataclass(slots=True, eq=False)
class Work:
    """One request on one replica."""

    demand: Demand
    tokens: int
    new_tokens: float
    seconds: float
    """Of prefill. Zero if the prompt's KV comes from another engine."""
    kv_tokens: float
    sent_at: float
    cold: bool
    """Whether its adapter had to be loaded."""
    first_token_at: float | None = None
    batch: tuple[float, float] = (0, 0)
    """The replica's requests and tokens at the first token."""


@dataclass(slots=True, eq=False)
class Replica:
    name: str
    pool: str = "decode"
    revision: str = ""
    kv_tokens: float = math.inf
    adapter_slots: float = math.inf
    """How many adapters one batch can mix."""
    adapters: Set[str] = frozenset()
    """Those that are loaded."""
    speeds: Speeds = field(default_factory=Speeds)
    prefixes: Prefixes = field(default_factory=Prefixes)
    requests: int = 0
    by_adapter: dict[str, list[Work]] = field(default_factory=dict)
    """The requests in flight that use an adapter, oldest first."""
    last_chosen: int = 0
    failed_at: float = -math.inf
    _seats: float = _FIRST_SEATS
    _had_waiting: bool = False
    _held_tokens: float = 0
    _kv_scale: float = 1
    _prefilling: dict[Work, None] = field(default_factory=dict)
    _prefill_seconds: float = 0
    _head_since: float = 0
    _pace: float = 1
    _paced_at: float = 0

    def report(self, running: int, waiting: int, kv_usage: float) -> None:
        """The engine's own counts. They show limits that it doesn't state, and KV that requests share."""
        full, self._had_waiting = waiting > 0 and self._had_waiting, waiting > 0
        self._seats = running + max(8, running // 2) if full else max(_FIRST_SEATS, 2 * running)
        measured = self._held_tokens >= 1 and kv_usage and self.kv_tokens < math.inf
        self._kv_scale = min(kv_usage * self.kv_tokens / self._held_tokens, 2) if measured else 1

    def holds(self, adapter: str) -> bool:
        """Or is about to: requests for an adapter that is still loading should wait there, not load it elsewhere."""
        return adapter in self.adapters or adapter in self.by_adapter

    def pace(self, now: float) -> float:
        """Its time over its pool's. That fades, so a replica that was shunned for being slow is tried again."""
        return 1 + (self._pace - 1) * math.exp(min(self._paced_at - now, 0) / _PACE_MEMORY_SECONDS)

    def prefill(self, demand: Demand) -> tuple[float, float]:
        """The tokens that it would have to compute, and the seconds for that."""
        tokens = self._taken(demand)
        new = max(tokens - self.prefixes.matched(demand.prefix) * demand.block_tokens, 1)
        speed = self.speeds.prefill
        return new, new * (speed.first + speed.second * (tokens - new / 2))

    def backlog(self, now: float) -> float:
        """Seconds until it has computed the prompts that it was given."""
        while self._prefilling:
            head = next(iter(self._prefilling))
            spent = max(now - self._head_since, 0)
            if spent <= head.seconds:
                return self._prefill_seconds - spent
            if (head.demand.streamed or self.pool == "prefill") and not head.cold:
                return self._prefill_seconds - head.seconds
            self._prefilled(head, self._head_since + head.seconds)
        return 0

    def overdue(self, now: float) -> float:
        """A reason to prefer another replica, but not to wait: one stuck request must not close an engine."""
        head = next(iter(self._prefilling), None)
        return max(now - self._head_since - head.seconds, 0) * _OVERDUE_SHARE if head else 0

    def step_seconds(self) -> float:
        return self.speeds.step(self.requests, self._held_tokens)

    def answer_tokens(self, demand: Demand) -> float:
        return min(self.speeds.answer_tokens, demand.max_tokens or math.inf)

    def room_wait(self, demand: Demand) -> float:
        """Seconds until enough answers have ended for it to have a seat and KV for the request."""
        if not self.requests:
            return 0
        needed = self._taken(demand) + self.answer_tokens(demand)
        over = self._held_tokens * self._kv_scale + needed - _KV_FILL * self.kv_tokens
        share = max(over / max(self._held_tokens, 1), (self.requests + 1 - self._seats) / self.requests, 0)
        return min(share, 1) * self.speeds.answer_tokens * self.step_seconds()

    def begin(self, demand: Demand, now: float, *, computes: bool = True) -> Work:
        new, seconds = self.prefill(demand)
        tokens = self._taken(demand)
        cold = demand.adapter is not None and demand.adapter not in self.adapters
        work = Work(demand, tokens, new, seconds * computes, tokens + self.answer_tokens(demand) / 2, now, cold)
        self.requests += 1
        self._held_tokens += work.kv_tokens
        self.remember(demand)
        if demand.adapter:
            self.by_adapter.setdefault(demand.adapter, []).append(work)
        if computes:
            self.backlog(now)
            if not self._prefilling:
                self._head_since, self._prefill_seconds = now, 0
            self._prefilling[work] = None
            self._prefill_seconds += work.seconds
        return work

    def remember(self, demand: Demand) -> None:
        self.prefixes.use(demand.prefix, self.kv_tokens / demand.block_tokens)

    def first_token(self, work: Work, now: float, *, measured: bool = True) -> None:
        work.first_token_at, work.batch = now, (self.requests, self._held_tokens)
        if measured:
            self._learn(work, now)
        if work in self._prefilling:
            self._prefilled(work, now)

    def finish(self, work: Work, now: float, tokens: int = 0) -> None:
        """`tokens` is the length of an answer that ran to its end at the engine's own pace."""
        if tokens:
            self.speeds.answered(tokens)
        if tokens > 1 and work.first_token_at is not None:
            batch = (work.batch[0] + self.requests) / 2, (work.batch[1] + self._held_tokens) / 2
            self.speeds.step.learn((now - work.first_token_at) / (tokens - 1), *batch)
        if work in self._prefilling:
            self._prefilled(work, now)
        self.requests -= 1
        self._held_tokens = self._held_tokens - work.kv_tokens if self.requests else 0
        self.remember(work.demand)
        if adapter := work.demand.adapter:
            if work.cold and (tokens or work.first_token_at is not None):
                self.adapters = {*self.adapters, adapter}  # until the engine's next report says so
            self.by_adapter[adapter].remove(work)
            if not self.by_adapter[adapter]:
                del self.by_adapter[adapter]

    def _learn(self, work: Work, now: float) -> None:
        speed, amounts = self.speeds.prefill, (work.new_tokens, work.new_tokens * (work.tokens - work.new_tokens / 2))
        if not work.seconds:
            self.speeds.transfer.learn(now - work.sent_at, work.new_tokens)
        elif work.cold:
            self.speeds.adapter_load.learn(now - work.sent_at - speed(*amounts))
        elif work is next(iter(self._prefilling), None):
            took, pace = now - max(self._head_since, work.sent_at), self.pace(now)
            speed.learn(took, *amounts)
            self._pace, self._paced_at = pace + _PACE_LEARNING * (min(took / speed(*amounts), 4 * pace) - pace), now

    def _taken(self, demand: Demand) -> int:
        """A prompt that can never fit is refused by the engine at once, so nobody should wait for it."""
        return demand.prompt_tokens if demand.prompt_tokens < self.kv_tokens else 1

    def _prefilled(self, work: Work, at: float) -> None:
        if work is next(iter(self._prefilling)):
            self._head_since = at
        del self._prefilling[work]
        self._prefill_seconds -= work.seconds
