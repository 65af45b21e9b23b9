"""Turns the counters of successive snapshots into what happened between them."""

from dataclasses import dataclass, field
from operator import sub
from typing import NamedTuple

from oarlock.autoscaler.model import (
    INTERVAL,
    PROMPT_BUCKETS,
    EngineCounters,
    EngineSample,
    RouterSample,
    Snapshot,
)

STALE_AFTER = 12 * INTERVAL
"""A difference over a longer gap says little about the present."""


class EngineWork(NamedTuple):
    pool: str
    engine: str
    seconds: float
    done: EngineCounters
    before: EngineSample
    after: EngineSample


@dataclass(slots=True)
class Offered:
    """What arrived at the routers in `seconds`."""

    seconds: float
    prompts: list[float]
    prompt_tokens: float = 0

    @property
    def requests(self) -> float:
        return sum(self.prompts)


@dataclass(slots=True)
class Reading:
    offered: Offered | None = None
    """None if no router gave two samples in a row."""
    work: list[EngineWork] = field(default_factory=list)
    failed: int = 0
    """Scrapes."""


class Meter:
    def __init__(self) -> None:
        self._at: float | None = None
        self._engines: dict[str, tuple[float, EngineSample]] = {}
        self._routers: dict[str, tuple[float, RouterSample]] = {}

    def read(self, snapshot: Snapshot) -> Reading:
        reading = Reading()
        self._read_engines(snapshot, reading)
        self._read_routers(snapshot, reading)
        self._at = snapshot.now
        return reading

    def _read_engines(self, snapshot: Snapshot, reading: Reading) -> None:
        now, known, self._engines = snapshot.now, self._engines, {}
        for pool, state in snapshot.pools.items():
            for engine, sample in state.engines.items():
                last = known.get(engine)
                if sample is None:
                    reading.failed += 1
                    if last:
                        self._engines[engine] = last
                    continue
                self._engines[engine] = now, sample
                if last and 0 < now - last[0] <= STALE_AFTER:
                    done = EngineCounters._make(map(sub, sample.counters, last[1].counters))
                    if min(done) >= 0:  # Otherwise the engine restarted, at an unknown time.
                        reading.work.append(EngineWork(pool, engine, now - last[0], done, last[1], sample))

    def _read_routers(self, snapshot: Snapshot, reading: Reading) -> None:
        now, known, self._routers = snapshot.now, self._routers, {}
        heard: list[tuple[float, list[float], float]] = []
        for router, sample in snapshot.routers.items():
            last = known.get(router)
            if sample is None:
                reading.failed += 1
                if last:
                    self._routers[router] = last
                continue
            self._routers[router] = now, sample
            if last and 0 < now - last[0] <= STALE_AFTER:
                prompts = [*map(sub, sample.prompts, last[1].prompts)]
                tokens = sample.prompt_tokens - last[1].prompt_tokens
                if min(prompts) >= 0 and tokens >= 0:
                    heard.append((now - last[0], prompts, tokens))
        if not heard or self._at is None or now <= self._at:
            return
        offered = reading.offered = Offered(now - self._at, [0.0] * (len(PROMPT_BUCKETS) + 1))
        for seconds, prompts, tokens in heard:
            # Routers share the load, so one that wasn't heard is taken to have had as much as the others.
            scale = offered.seconds / seconds * len(snapshot.routers) / len(heard)
            offered.prompts = [total + count * scale for total, count in zip(offered.prompts, prompts, strict=True)]
            offered.prompt_tokens += tokens * scale
