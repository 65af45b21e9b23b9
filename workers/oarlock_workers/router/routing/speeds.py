"""What engines have shown of their speed. Nothing is profiled: every request that is served is a measurement."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

_ROUGH_SAMPLES = 4
_SLOWEST_LEARNING = 0.05
_MOST_SURPRISE = 4
"""One stall, such as a compilation, moves an estimate only so far."""


class Estimate:
    """Seconds as a weighted sum of three amounts.

    The first samples scale all weights alike, so a guess that is a hundred times off, as on a CPU, is soon forgotten.
    Later ones correct each weight by a factor, in proportion to its part in the sum, so it stays positive.
    """

    __slots__ = ("first", "fixed", "samples", "second")

    def __init__(self, fixed: float, first: float = 0, second: float = 0) -> None:
        self.fixed, self.first, self.second = fixed, first, second
        self.samples = 0

    def __call__(self, first: float = 0, second: float = 0) -> float:
        return self.fixed + self.first * first + self.second * second

    def learn(self, seconds: float, first: float = 0, second: float = 0) -> None:
        predicted = self(first, second)
        self.samples += 1
        if self.samples <= _ROUGH_SAMPLES:
            self.become(self, min(max(seconds / predicted, 1 / 8), 100))
            return
        rate = max(_SLOWEST_LEARNING, 0.9 / (1 + self.samples / 8))
        step = rate * min(max(seconds, 1e-4) / predicted - 1, _MOST_SURPRISE) / predicted
        self.fixed *= 1 + step * self.fixed
        self.first *= 1 + step * self.first * first
        self.second *= 1 + step * self.second * second

    def become(self, other: Estimate, factor: float = 1) -> None:
        self.fixed, self.first, self.second = other.fixed * factor, other.first * factor, other.second * factor


@dataclass(slots=True)
class Speeds:
    """Shared by the replicas of one pool and revision. The first guesses are only orders of magnitude."""

    prefill: Estimate = field(default_factory=lambda: Estimate(0.02, 3e-5, 1e-9))
    """Of new tokens, and of the pairs of tokens that their attention covers."""
    step: Estimate = field(default_factory=lambda: Estimate(0.01, 1e-4, 3e-8))
    """Between two tokens of an answer: of the requests in the batch, and of the tokens that they hold."""
    transfer: Estimate = field(default_factory=lambda: Estimate(0.03, 3e-6))
    """From the end of a remote prefill to the first token: of the tokens that move."""
    adapter_load: Estimate = field(default_factory=lambda: Estimate(0.3))
    answer_tokens: float = 128
    transfers: int = 0
    transferred_at: float = -math.inf

    def answered(self, tokens: int) -> None:
        self.answer_tokens += _SLOWEST_LEARNING * (tokens - self.answer_tokens)
