"""What the autoscaler is told. Times are seconds; `Snapshot.now` counts from any midnight, such as the epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

PREFILL, DECODE = "prefill", "decode"
INTERVAL = 5.0
"""How often a snapshot is taken."""
PROMPT_BUCKETS = tuple(2**power for power in range(4, 21))
"""Upper bounds, in tokens. One more bucket takes the rest."""


class EngineCounters(NamedTuple):
    """Totals since the engine started."""

    busy_seconds: float = 0
    steps: float = 0
    prompt_tokens: float = 0
    """Computed here: neither cached nor received from a prefill engine."""
    first_tokens: float = 0
    generated_tokens: float = 0
    finished: float = 0
    """Requests. The totals below count a request when it finishes."""
    finished_prefill_seconds: float = 0
    finished_prompt_tokens: float = 0
    finished_prompt_squares: float = 0
    finished_output_tokens: float = 0


class EngineSample(NamedTuple):
    counters: EngineCounters
    running: float = 0
    waiting: float = 0
    kv_tokens: float = 0
    kv_capacity: float = 0
    """0 where it isn't known."""


class RouterSample(NamedTuple):
    """Totals count a request when it arrives, so they include what is then queued or refused."""

    prompts: tuple[float, ...]
    """Requests in each of `PROMPT_BUCKETS`."""
    prompt_tokens: float
    queued: float = 0
    in_flight: float = 0


class PoolState(NamedTuple):
    size: int
    """Replicas that are asked for, those that are starting too."""
    engines: Mapping[str, EngineSample | None]
    """The ready replicas. None is a scrape that failed."""


class Snapshot(NamedTuple):
    now: float
    pools: Mapping[str, PoolState]
    routers: Mapping[str, RouterSample | None]
    start_ups: Sequence[float] = ()
    """How long each replica took that became ready since the last snapshot."""


class Bounds(NamedTuple):
    least: int
    most: int
    gpus: int = 1
    """Of one replica."""


@dataclass(frozen=True, slots=True)
class Goal:
    """What the user asks for. Without a prefill pool, decode does both phases."""

    pools: Mapping[str, Bounds]
    time_to_first_token: float | None = None
    time_per_output_token: float | None = None
    gpu_budget: int | None = None
    scale_down_after: float | None = None
