"""Follows a noisy rate, and says where it will be and how sure that is.

Several Kalman filters run side by side, from one that expects no change to ones that expect steep trends. Each is
trusted by how well it has lately predicted, so steady traffic is averaged over long and restless traffic over short,
with no window to choose. A change too abrupt for all of them is a jump, and is taken at once.
"""

from collections import deque
from dataclasses import dataclass
from math import exp, log, log1p, sqrt
from typing import NamedTuple

_PERIOD = 600.0
_BELIEFS = ((0.02, 0.0), (0.06, 0.0), (0.15, 0.0), (0.3, 0.0), (0.6, 0.0), (0.02, 0.05), (0.05, 0.5))
"""By what share the level, and the level's change in a period, wander in a period."""
_SWITCH_SECONDS = 1800.0
"""How long a belief tends to stay right."""
_SETTLING_SECONDS = 300.0
_NOISE_SAMPLES = 300
_BLOCK = 4
"""Clients that send in step make single samples noisier than their sum. Queues feel the sum."""
_FLOOR = 1 / 60  # requests per second
_JUMP_SLACK, _JUMP_EVIDENCE = 1.25, 4.0


class Forecast(NamedTuple):
    mean: float
    spread: float
    """The standard deviation, as a share of the mean."""


@dataclass(slots=True)
class _Filter:
    wander: float
    bend: float
    trust: float
    level: float = 0
    slope: float = 0
    level_variance: float = 0
    covariance: float = 0
    slope_variance: float = 0

    def ahead(self, seconds: float, scale: float) -> tuple[float, float]:
        drift = seconds * (2 * self.covariance + seconds * self.slope_variance + self.wander * scale * scale)
        return self.level + self.slope * seconds, self.level_variance + drift

    def update(self, value: float, noise: float, seconds: float, scale: float) -> float:
        """Returns the log-likelihood of the value, with heavy tails."""
        level, variance = self.ahead(seconds, scale)
        covariance = self.covariance + seconds * self.slope_variance
        total, surprise = variance + noise, value - level
        self.level = max(level + variance / total * surprise, 0)
        self.slope += covariance / total * surprise
        self.level_variance, self.covariance = variance * noise / total, covariance * noise / total
        self.slope_variance += self.bend * scale * scale * seconds - covariance * covariance / total
        return -0.5 * log(total) - 4.5 * log1p(surprise * surprise / total / 8)


@dataclass(slots=True)
class _Run:
    """Samples in a row that lean to one side."""

    evidence: float = 0
    total: float = 0
    seconds: float = 0


class _Dispersion:
    """The variance of arrivals over that of independent requests of one size. From block to block of samples the level
    hardly moves, so their difference is noise."""

    def __init__(self, block: int, guess: float) -> None:
        self.value, self._block, self._count = guess, block, 5 * block
        self._samples = deque[float](maxlen=2 * block)

    def learn(self, value: float, unit_noise: float) -> None:
        self._samples.append(value)
        if len(self._samples) == 2 * self._block:
            samples = [*self._samples]
            seen = (sum(samples[: self._block]) - sum(samples[self._block :])) ** 2 / (len(samples) * unit_noise)
            self._count = min(self._count + 1, _NOISE_SAMPLES)
            self.value = max(self.value + (min(seen, 9 * self.value) - self.value) / self._count, 0.05)

    def interrupt(self) -> None:
        self._samples.clear()


class Tracker:
    """Follows an amount per second, which arrives in requests of about `size` each."""

    def __init__(self, dispersion: float) -> None:
        self._filters = [
            _Filter(wander**2 / _PERIOD, bend**2 / _PERIOD**3, 1 / len(_BELIEFS)) for wander, bend in _BELIEFS
        ]
        self._runs = {1: _Run(), -1: _Run()}
        self._jitter, self.dispersion = _Dispersion(1, dispersion), _Dispersion(_BLOCK, dispersion)
        self._size, self._age = 1.0, 0.0
        self.started = False
        self.level = 0.0

    @property
    def settled(self) -> bool:
        return self._age >= _SETTLING_SECONDS

    def observe(self, total: float, seconds: float, size: float = 1) -> None:
        value, self._size = total / seconds, max(size, 1)
        self._age += seconds
        if not self.started:
            self._restart(value, seconds)
            return
        if run := self._jump(value, seconds):
            self._restart(run.total / run.seconds, run.seconds)
            return
        scale, unit_noise = self._scale(self.level), self._unit_noise(self.level, seconds)
        if self.level >= scale:
            self._jitter.learn(value, unit_noise)
            self.dispersion.learn(value, unit_noise)
        noise, mixing = self.dispersion.value * unit_noise, min(seconds / _SWITCH_SECONDS, 1)
        fits = [each.update(value, noise, min(seconds, _PERIOD), scale) for each in self._filters]
        best = max(fits)
        trusts = [each.trust ** (1 - mixing) * exp(fit - best) for each, fit in zip(self._filters, fits, strict=True)]
        share = (1 - mixing / 10) / sum(trusts)
        for each, trust in zip(self._filters, trusts, strict=True):
            each.trust = trust * share + mixing / 10 / len(trusts)
        self.level = sum(each.trust * each.level for each in self._filters)

    def forecast(self, seconds: float) -> Forecast:
        """A fall is not anticipated: replicas are removed at once, so there is no need to."""
        scale = self._scale(self.level)
        mean = square = 0.0
        for each in self._filters:
            level, variance = each.ahead(seconds, scale)
            mean += each.trust * level
            square += each.trust * (level * level + variance)
        highest = max(mean, self.level)
        spread = sqrt(max(square - mean * mean, 0)) / self._scale(highest)
        # Having only just begun to look, as after a restart, is no reason to add replicas.
        young = max(1 - self._age / _SETTLING_SECONDS, 0)
        return Forecast(highest * (1 - young**4 * min(spread, 0.3)), spread * (1 - young))

    def _scale(self, level: float) -> float:
        return max(level, _FLOOR * self._size)

    def _unit_noise(self, level: float, seconds: float) -> float:
        return self._scale(level) * self._size / seconds

    def _jump(self, value: float, seconds: float) -> _Run | None:
        noise = max(self._jitter.value, self.dispersion.value) * self._unit_noise((value + self.level) / 2, seconds)
        doubt = sum(each.trust * each.level_variance for each in self._filters)
        surprise = (value - self.level) / sqrt(noise + doubt)
        for side, run in self._runs.items():
            run.evidence += side * surprise - _JUMP_SLACK
            run.total += value * seconds
            run.seconds += seconds
            if run.evidence <= 0:
                run.evidence = run.total = run.seconds = 0
            elif run.evidence > _JUMP_EVIDENCE:
                return run
        return None

    def _restart(self, level: float, seconds: float) -> None:
        self.level, self.started = level, True
        self._runs = {1: _Run(), -1: _Run()}
        self._jitter.interrupt()
        self.dispersion.interrupt()
        for each in self._filters:
            each.level, each.level_variance = level, self.dispersion.value * self._unit_noise(level, seconds)
            each.slope = each.covariance = each.slope_variance = 0
