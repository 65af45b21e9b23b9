"""Predicts the share of requests that would miss the objective with a given number of replicas.

Prompts queue for engines: their backlog is a Brownian motion that starts from today's and can't fall below zero, which
covers a steady queue, an overload and its recovery in one formula. Answers share an engine, whose step gets slower
with the batch, which makes the batch larger still. Both are averaged over the loads that the forecast allows.
"""

from math import e, erfc, exp, hypot, sqrt
from typing import NamedTuple

from oarlock.autoscaler.capacity import Costs
from oarlock.autoscaler.traffic import Load
from oarlock_workers.router.routing.balancer import MAX_WAIT_SECONDS, YIELDING

_OUTLOOKS = ((-1, 0.3085), (0, 0.383), (1, 0.224), (1.75, 0.0677), (2.5, 0.0148), (3.25, 0.002))
"""Deviations from the forecast, with their chances."""
_MAX_SPREAD = 0.25
_OVER_AN_ANSWER = 2 / e
"""The variance of a batch's mean over the time in which it turns over, as a share of that at one moment."""
_LEAST_FIRST_TOKEN = 1.0
_SLOWDOWN = 2.0
"""With no objective, or one out of reach, latency may be this many times that of an idle engine."""
_TOLERATED = 0.05
"""The share of prompts that may be too long for the objective before it counts as out of reach."""


class Objective(NamedTuple):
    seconds: float
    idle: float
    """What an idle engine takes."""
    reachable: bool = True


def _above(deviations: float) -> float:
    return 0.5 * erfc(deviations * 0.7071067811865476)


class Predictor:
    def __init__(
        self, costs: Costs, load: Load, first_token: float | None, per_token: float | None, horizon: float
    ) -> None:
        self._costs, self._load, self._horizon = costs, load, horizon
        prompt = load.prompt_tokens.mean / load.rate
        times = [(share, costs.prefill_seconds(length * prompt)) for share, length in load.lengths]
        self.prompt_seconds = sum(share * seconds for share, seconds in times)
        self._prompt_square = sum(share * seconds * seconds for share, seconds in times)
        self._sequence_seconds = costs.per_sequence + costs.per_kv_token * load.context
        self._step = idle_step = costs.per_step + self._sequence_seconds

        usual, longest = (_quantile(times, share) + idle_step for share in (1 - _TOLERATED, 0.99))
        self.first_token = _objective(first_token, usual, max(_SLOWDOWN * longest, _LEAST_FIRST_TOKEN))
        self.per_token = _objective(per_token, idle_step, _SLOWDOWN * idle_step)
        self._patience = _patience(times, self.first_token.seconds - idle_step)

    @property
    def prompt_work(self) -> float:
        """How many replicas the prompts keep busy."""
        return self._load.rate * self.prompt_seconds

    def late_first_tokens(self, replicas: int, backlog: float) -> float:
        """`backlog` is the seconds of work that wait when these replicas are ready."""
        load, horizon = self._load, self._horizon
        spread = min(load.prompt_tokens.spread, _MAX_SPREAD)
        variance = load.rate * (self._prompt_square + (load.burstiness - 1) * self.prompt_seconds**2)
        if variance <= 0:
            return 0
        missed = 0.0
        for deviations, chance in _OUTLOOKS:
            factor = 1 + deviations * spread
            work = self.prompt_work * factor
            drift, noise = work - replicas, variance * factor
            width, end = sqrt(noise * horizon), backlog + drift * horizon
            queued = _chance_to_queue(replicas, work, load.burstiness)
            for share, patience, passing in self._patience:
                limit = max(patience * replicas - passing * work, 0)
                late = _above((limit - end) / width)
                if (reflected := _above((limit + end) / width)) > 0:
                    late += queued * exp(min(2 * drift * limit / noise, 700)) * reflected
                missed += chance * share * min(late, 1)
        return missed

    def slow_answers(self, replicas: int, local_share: float) -> float:
        """`local_share` of the prompts is computed on these replicas, and holds up their answers."""
        load, costs = self._load, self._costs
        output, spread = load.output_tokens.mean / load.rate, min(load.output_tokens.spread, _MAX_SPREAD)
        room = min((costs.kv_capacity or 1e18) / max(load.context, 1), costs.max_sequences or 1e18)
        # Long contexts come with long prompts, so a batch's cost varies more than its size does.
        lumpiness = (load.burstiness + 1) / 2
        uneven = sum(share * length * length for share, length in load.lengths) - 1
        weight = costs.per_kv_token * load.context / self._sequence_seconds if self._sequence_seconds else 0
        missed = 0.0
        for deviations, chance in _OUTLOOKS:
            rate = load.rate * (1 + deviations * spread) / replicas
            tokens, free = rate * output, 1 - rate * local_share * self.prompt_seconds
            slack = free - tokens * self._sequence_seconds
            if slack <= 0:
                missed += chance
                continue
            if tokens <= 0:
                continue
            step = self._step / slack
            batch = tokens * step
            variance = batch * free / slack / replicas
            crowding = (
                self._sequence_seconds / free * sqrt(_OVER_AN_ANSWER * variance * (lumpiness + uneven * weight**2))
            )
            stalls = sqrt(rate * local_share * self._prompt_square * step / max(output / 3, 1)) / free
            slow = _above((self.per_token.seconds - step) / max(hypot(crowding, stalls), 1e-9))
            full = _above(
                (max(room, 1) - batch) / sqrt(variance * (lumpiness + uneven * (room != costs.max_sequences)))
            )
            missed += chance * max(slow, full)
        return missed


def _objective(asked: float | None, idle: float, relaxed: float) -> Objective:
    if asked is not None and asked > idle:
        return Objective(asked, idle)
    return Objective(relaxed, idle, reachable=asked is None)


def _quantile(times: list[tuple[float, float]], share: float) -> float:
    for each, seconds in times:
        share -= each
        if share <= 0:
            return seconds
    return times[-1][1]


def _patience(times: list[tuple[float, float]], allowed: float) -> list[tuple[float, float, float]]:
    """Shares of the requests, how long they can wait, and how many seconds of arriving work pass them in the router.

    Prompts that no replica could finish in time are left out.
    """
    groups, total = [], sum(share * seconds for share, seconds in times) or 1
    for share, seconds in times:
        if allowed / 8 < seconds < allowed:
            patience = min(allowed - seconds, MAX_WAIT_SECONDS)
            shorter = (each * own * min(YIELDING * (seconds - own), patience) for each, own in times if own < seconds)
            groups.append((share, patience, sum(shorter) / total))
    short = [(share, seconds) for share, seconds in times if seconds <= allowed / 8]
    if together := sum(share for share, _ in short):
        own = sum(share * seconds for share, seconds in short) / together
        groups.append((together, min(allowed - own, MAX_WAIT_SECONDS), 0))
    return groups


def _chance_to_queue(replicas: int, work: float, burstiness: float) -> float:
    """Erlang's C, by Sakasegawa's approximation. Bursts act as fewer, larger replicas do."""
    if work >= replicas:
        return 1
    return float((work / replicas) ** (sqrt(2 * (max(replicas / burstiness, 1) + 1)) - 1))
