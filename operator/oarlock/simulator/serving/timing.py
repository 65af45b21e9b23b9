"""How long an engine's work takes: a few coefficients, fitted to measurements.

A step of the engine costs a fixed time, plus a time for each sequence that it extends, plus one for each token of
context that it reads. A prompt costs a fixed time, plus one for each token, plus one for each pair of tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from oarlock.autoscaler.regression import Regression


class PrefillTime(NamedTuple):
    prompt_tokens: float
    batch: float
    seconds: float


class DecodeTime(NamedTuple):
    batch: float
    kv_tokens: float
    """The context of all sequences together."""
    seconds: float


@dataclass(frozen=True, slots=True)
class EngineTiming:
    """All times are in seconds."""

    name: str
    gpus: int
    kv_tokens: int
    """What the KV cache holds."""
    per_prompt: float
    per_prompt_token: float
    per_prompt_token_squared: float
    per_step: float
    per_sequence: float
    per_kv_token: float
    max_sequences: int = 256

    def prefill_seconds(self, prompt_tokens: float, cached_tokens: float = 0) -> float:
        """For one prompt on an idle engine. Cached tokens aren't computed, but the others still attend to them."""
        new = prompt_tokens - cached_tokens
        per_token = self.per_prompt_token + self.per_prompt_token_squared * (prompt_tokens + cached_tokens)
        return self.per_prompt + new * per_token

    def step_seconds(self, batch: float, kv_tokens: float) -> float:
        """For one more token of each of `batch` sequences, whose contexts add up to `kv_tokens`."""
        return self.per_step + self.per_sequence * batch + self.per_kv_token * kv_tokens


class Fit(NamedTuple):
    timing: EngineTiming
    prefill_error: float
    """Mean absolute error, as a share of the measured time."""
    decode_error: float


def fit(name: str, gpus: int, kv_tokens: int, prefills: Sequence[PrefillTime], decodes: Sequence[DecodeTime]) -> Fit:
    prefill, prefill_error = _fit([((1, n * batch, n * n * batch), seconds) for n, batch, seconds in prefills])
    decode, decode_error = _fit([((1, batch, kv), seconds) for batch, kv, seconds in decodes])
    return Fit(EngineTiming(name, gpus, kv_tokens, *prefill, *decode), prefill_error, decode_error)


def _fit(samples: list[tuple[tuple[float, float, float], float]]) -> tuple[tuple[float, float, float], float]:
    # A run that did more work in half the time of another was cut short, as by running out of memory.
    quickest: dict[tuple[float, float, float], float] = {}
    for work, seconds in samples:
        quickest[work] = min(seconds, quickest.get(work, seconds))
    sound = [
        (work, seconds)
        for work, seconds in samples
        if not any(
            other > 2 * seconds and less[1] <= work[1] and less[2] <= work[2] for less, other in quickest.items()
        )
    ]
    regression = Regression.of(3)
    for work, seconds in sound:
        regression.add(work, seconds)
    a, b, c = regression.solve()
    return (a, b, c), fmean(abs((a + b * work[1] + c * work[2]) / seconds - 1) for work, seconds in sound)


LLAMA_70B_A100 = EngineTiming(
    "llama2-70b/a100-80gb/4", 4, 450_000, 0.01416, 2.369e-4, 1.448e-9, 0.04352, 2.079e-4, 3.176e-7
)
"""Fitted to the measurements of Splitwise (Patel et al., ISCA 2024; Mutinifni/splitwise-sim, MIT)."""

LLAMA_8B_H200 = EngineTiming(
    "llama3.1-8b/h200/1", 1, 945_029, 0.01855, 1.411e-5, 4.921e-10, 0.004452, 2.225e-5, 3.159e-8
)
"""Fitted to the planner's test data of NVIDIA Dynamo (Apache-2.0): vLLM, FP8."""

BUILT_IN = {timing.name: timing for timing in (LLAMA_70B_A100, LLAMA_8B_H200)}
