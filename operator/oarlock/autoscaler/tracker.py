"""Follows a noisy quantity, and says where it will be and how sure that is.

Several Kalman filters run side by side, from one that expects no change to ones that expect steep trends. Each is
trusted by how well it has lately predicted, so steady traffic is averaged over long and restless traffic over short,
with no window to choose. A change too abrupt for all of them is a jump, and is taken at once.
"""

from dataclasses import dataclass
from math import exp, log, log1p, sqrt
from typing import NamedTuple

_PERIOD = 600.0
_BELIEFS = ((0.015, 0.0), (0.05, 0.0), (0.15, 0.0), (0.45, 0.0), (0.015, 0.05), (0.05, 0.5))
"""By what share the level, and the level's change in a period, wander in a period."""
_SWITCH_SECONDS = 3600.0
"""How long a belief tends to stay right."""
_NOISE_SAMPLES = 200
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
    exposure: float = 0


class Tracker:
    """Follows `total / exposure`: requests per second if `counts`, otherwise a mean per request."""

    def __init__(self, counts: bool, floor: float) -> None:
        self._counts, self._floor = counts, floor
        self._filters = [
            _Filter(wander**2 / _PERIOD, bend**2 / _PERIOD**3, 1 / len(_BELIEFS)) for wander, bend in _BELIEFS
        ]
        self._runs = {1: _Run(), -1: _Run()}
        self._last: tuple[float, float, float] | None = None
        self._noise_samples = 5
        self.level = 0.0
        self.dispersion = 1.0
        """For counts, their variance over their mean; otherwise one request's variance over the squared mean."""

    @property
    def started(self) -> bool:
        return self._last is not None

    def observe(self, now: float, total: float, exposure: float) -> None:
        value, last, self._last = total / exposure, self._last, (now, total / exposure, exposure)
        if last is None:
            self._restart(value, exposure)
            return
        self._learn_noise(value, exposure, *last[1:])
        if run := self._jump(value, exposure):
            self._restart(run.total / run.exposure, run.exposure)
            return
        seconds, scale = min(now - last[0], _PERIOD), max(self.level, self._floor)
        noise, mixing = self.dispersion * self._unit_noise(self.level, exposure), min(seconds / _SWITCH_SECONDS, 1)
        fits = [each.update(value, noise, seconds, scale) for each in self._filters]
        best = max(fits)
        trusts = [each.trust * exp(fit - best) for each, fit in zip(self._filters, fits, strict=True)]
        share = (1 - mixing) / sum(trusts)
        for each, trust in zip(self._filters, trusts, strict=True):
            each.trust = trust * share + mixing / len(trusts)
        self.level = sum(each.trust * each.level for each in self._filters)

    def forecast(self, seconds: float) -> Forecast:
        """A fall is not anticipated: replicas are removed at once, so there is no need to."""
        scale = max(self.level, self._floor)
        mean = square = 0.0
        for each in self._filters:
            level, variance = each.ahead(seconds, scale)
            mean += each.trust * level
            square += each.trust * (level * level + variance)
        highest = max(mean, self.level)
        return Forecast(highest, sqrt(max(square - mean * mean, 0)) / max(highest, self._floor))

    def _unit_noise(self, level: float, exposure: float) -> float:
        level = max(level, self._floor)
        return (level if self._counts else level * level) / exposure

    def _learn_noise(self, value: float, exposure: float, previous: float, previous_exposure: float) -> None:
        """From one sample to the next the level hardly moves, so their difference is noise."""
        if self.level < self._floor:
            return
        expected = self._unit_noise(self.level, exposure) + self._unit_noise(self.level, previous_exposure)
        seen = min((value - previous) ** 2 / expected, 12 * self.dispersion)
        self._noise_samples = min(self._noise_samples + 1, _NOISE_SAMPLES)
        self.dispersion = max(self.dispersion + (seen - self.dispersion) / self._noise_samples, 0.05)

    def _jump(self, value: float, exposure: float) -> _Run | None:
        noise = self.dispersion * self._unit_noise((value + self.level) / 2, exposure)
        doubt = sum(each.trust * each.level_variance for each in self._filters)
        surprise = (value - self.level) / sqrt(noise + doubt)
        for side, run in self._runs.items():
            run.evidence += side * surprise - _JUMP_SLACK
            run.total += value * exposure
            run.exposure += exposure
            if run.evidence <= 0:
                run.evidence = run.total = run.exposure = 0
            elif run.evidence > _JUMP_EVIDENCE:
                return run
        return None

    def _restart(self, level: float, exposure: float) -> None:
        self.level = level
        self._runs = {1: _Run(), -1: _Run()}
        for each in self._filters:
            each.level, each.level_variance = level, self.dispersion * self._unit_noise(level, exposure)
            each.slope = each.covariance = each.slope_variance = 0
