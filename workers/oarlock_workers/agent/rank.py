"""What the agent knows of one running rank, and the heartbeat that sums up a worker's ranks."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from .process import Process
from .protocol import Failure, Message, Phase, Progress, encode


@dataclass
class Rank:
    local_rank: int
    process: Process
    link: asyncio.StreamWriter | None = None
    listener: asyncio.Future[None] | None = None
    burial: asyncio.Future[None] | None = None
    store_port: int | None = None  # set while it waits in `join`
    stepping: bool = False
    dismissed: bool = False  # the agent ended it, so its exit says nothing
    verdict: Failure | None = None  # to report once it has ended
    stopped_since: float | None = None
    step: int = 0
    phase: Phase = Phase.START
    loss: float | None = None
    means: Sequence[float] = (0.0, 0.0, 0.0)  # a step's seconds, busy seconds and samples
    _totals: Sequence[float] = field(default=(0, 0.0, 0.0, 0), repr=False)
    _averaged: Sequence[float] = field(default=(0, 0.0, 0.0, 0), repr=False)

    def send(self, kind: str, **fields: Any) -> None:
        if self.link:
            self.link.write(encode(kind, **fields))

    def record(self, report: Message) -> None:
        self.step, self.phase, self.loss = report["step"], Phase(report["phase"]), report["loss"]
        self._totals = report["totals"]

    def average(self) -> None:
        steps, *sums = (now - before for now, before in zip(self._totals, self._averaged))
        if steps:
            self.means, self._averaged = [total / steps for total in sums], self._totals


def summarize(ranks: Sequence[Rank]) -> Progress:
    for rank in ranks:
        rank.average()
    rearmost = min(ranks, key=lambda rank: (rank.phase is Phase.WAIT, rank.step))
    busiest = max(ranks, key=lambda rank: rank.means[1])
    return Progress(
        step=rearmost.step,
        local_rank=rearmost.local_rank,
        phase=rearmost.phase,
        excused=any(rank.phase in (Phase.START, Phase.PAUSE) for rank in ranks),
        loss=rearmost.loss,
        step_seconds=rearmost.means[0],
        step_samples=rearmost.means[2],
        usual_busy_seconds=median_low([rank.means[1] for rank in ranks if rank.means[1]] or [0.0]),
        busy_seconds=busiest.means[1],
        busiest_rank=busiest.local_rank,
    )
