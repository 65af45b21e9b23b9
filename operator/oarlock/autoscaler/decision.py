"""What the autoscaler answers, and the same in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from oarlock.autoscaler.latency import Predictor
from oarlock.autoscaler.model import Goal
from oarlock.autoscaler.traffic import Load


class Reason(StrEnum):
    SIZED = "SizedForLoad"
    LEARNING = "Learning"
    NO_METRICS = "NoMetrics"
    IDLE = "Idle"
    WAKING = "Waking"
    AT_MAXIMUM = "AtMaximum"
    OVER_BUDGET = "GpuBudget"
    UNREACHABLE = "ObjectiveUnreachable"

    @property
    def is_trouble(self) -> bool:
        return self in (Reason.NO_METRICS, Reason.AT_MAXIMUM, Reason.OVER_BUDGET, Reason.UNREACHABLE)


_PLAIN = {
    Reason.LEARNING: "Holding at {} until warm engines have answered requests to learn from.",
    Reason.NO_METRICS: "Holding at {}: the pods' metrics could not be read, and missing load is not taken for none.",
    Reason.IDLE: "At {}: there are no requests.",
    Reason.WAKING: "Starting {} for requests that wait or are expected.",
}


@dataclass(frozen=True, slots=True)
class Basis:
    load: Load
    predictor: Predictor
    needed: Mapping[str, int]
    """One above the maximum means more than that."""
    start_up: float
    waiting: float


@dataclass(frozen=True, slots=True)
class Decision:
    sizes: Mapping[str, int]
    reason: Reason
    goal: Goal
    basis: Basis | None = None

    @property
    def message(self) -> str:
        sizes = " and ".join(f"{size} {pool}" for pool, size in self.sizes.items())
        if self.basis is None:
            return _PLAIN[self.reason].format(sizes)
        load, predictor = self.basis.load, self.basis.predictor
        first, each = predictor.first_token, predictor.per_token
        sentences = [
            f"{sizes} for {load.rate:.3g} requests/s, expected after a start-up of {self.basis.start_up:.0f} s,",
            f"with {load.prompt_tokens.mean:,.0f} prompt tokens/s and {load.output_tokens.mean:,.0f} output tokens/s;",
            f"{self.basis.waiting:.0f} requests wait.",
            f"Sized for a first token in {_time(first.seconds)} and {_time(each.seconds)} per token.",
        ]
        if not first.reachable:
            sentences += [f"No replica count meets timeToFirstToken: long prompts take {_time(first.idle)} unqueued."]
        if not each.reachable:
            sentences += [f"No replica count meets timePerOutputToken: a lone request takes {_time(each.idle)}."]
        for pool, needed in self.basis.needed.items():
            if needed > self.goal.pools[pool].most > 0:
                sentences += [f"The {pool} pool needs more than its replicas.max."]
            elif needed > self.sizes[pool] > 0:
                sentences += [
                    f"The {pool} pool needs {needed}, which the budget of {self.goal.gpu_budget} GPUs denies."
                ]
            elif self.sizes[pool] > max(needed, self.goal.pools[pool].least):
                sentences += [f"{needed} {pool} would do; the rest go if that lasts."]
        return " ".join(sentences)


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.3g} s"
