"""The parts of a ServingDeployment that say how it is sized."""

from typing import Annotated

from pydantic import Field, StringConstraints

from oarlock.api.base import Model, Rule

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

Duration = Annotated[
    str,
    StringConstraints(max_length=12, pattern=r"^[0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h)$"),
    Rule("self.matches('[1-9]')", "must be above 0"),
]


def seconds_of(duration: str | None) -> float | None:
    if duration is None:
        return None
    number = duration.rstrip("msh")
    return float(number) * _UNITS[duration[len(number) :]]


class Replicas(Model):
    """The size of a pool."""

    rules = (Rule("!has(self.max) || self.max >= self.min", "must be at least min", ".max"),)

    min: Annotated[int, Field(ge=0, le=1000)] = 1
    """The fewest replicas. With 0, an idle pool has none, and routers hold requests while one starts. For decode,
    `kubectl scale`, HPA and KEDA set this field."""
    max: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The most replicas. Above `min`, it turns the autoscaler on. Defaults to `min`, or to 1 if that is 0."""

    @property
    def most(self) -> int:
        return (self.min or 1) if self.max is None else self.max


class Slo(Model):
    """The latency that 99% of requests should get. What is left out is taken as twice an idle engine's."""

    time_to_first_token: Duration | None = None
    """From a request's arrival at a router to its first token, such as 500ms."""
    time_per_output_token: Duration | None = None
    """The mean time between the tokens of one answer, such as 40ms."""


class Autoscaling(Model):
    """Limits on the autoscaler."""

    gpu_budget: Annotated[int, Field(ge=1)] | None = None
    """The most GPUs of both pools together. They go to the pool that needs them more. Minimums come first, as does one
    replica for each pool while there are requests."""
    scale_down_after: Duration | None = None
    """How long a replica must have been spare before it goes. By default the measured start-up time, and at least a
    minute; for the last replica, three start-ups, and at least five minutes."""


class AutoscalingStatus(Model):
    """What the autoscaler decided and learned. The Autoscaled condition gives the reasons."""

    replicas: dict[str, int]
    """The size of each pool."""
    revision: str | None = None
    """The engines that it learned from."""
    start_up_seconds: int | None = None
    """How long a replica takes to start, which is how far it looks ahead."""
    memory: str | None = None
    """Engine costs, request lengths and the daily pattern, as versioned JSON in zlib and Base64."""


class WarmNodes(Model):
    """Nodes whose cache holds the model. New replicas prefer them."""

    revision: str
    """The engines that they are warm for."""
    nodes: list[str]
    """The latest last."""
