"""Amounts of resources as integers: CPU in millicores, all else in its own unit, rounded up as Kubernetes does."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

Requests = tuple[tuple[str, int], ...]
"""What one pod takes from a node, sorted by name, with no zeros."""

_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?")
_SUFFIXES = {
    **{f"{letter}i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", 1)},
    **{letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", -3)},
}
_GPU = re.compile(r".*/(v?gpu([._-]shared)?|mig-.*|gaudi|tpu|neuron(device|core)?|i915|xe|[nd]cu|npu|Ascend\w+)")
_MIG_SLICES = re.compile(r".*/mig-(\d)g\b.*")
_SLICES_PER_GPU = 7
_MILLICORES_PER_GPU = 16_000


@lru_cache(maxsize=4096)
def parse_amount(resource: str, quantity: str | float) -> int:
    """Turn a Kubernetes quantity such as `500m` or `2Gi` into the scheduler's unit for that resource."""
    match = _QUANTITY.fullmatch(str(quantity).strip())
    if not match:
        raise ValueError(f"{quantity!r} is not a quantity of {resource}: write it like 8, 500m or 16Gi")
    number, exponent, suffix = match.groups()
    value = Fraction(number) * (_SUFFIXES[suffix] if suffix else Fraction(10) ** int(exponent or 0))
    return math.ceil(value * 1000 if resource == "cpu" else value)


def parse_amounts(quantities: Mapping[str, str | float] | None) -> dict[str, int]:
    return {resource: parse_amount(resource, quantity) for resource, quantity in (quantities or {}).items()}


def format_amount(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount / 1000:g}"
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        return f"{amount / 2**30:.4g}Gi"
    return str(amount)


def as_requests(amounts: Mapping[str, int]) -> Requests:
    return _shared(tuple(sorted(item for item in amounts.items() if item[1] > 0)))


@lru_cache(maxsize=4096)
def _shared(requests: Requests) -> Requests:
    """Equal requests share one object, which keeps 50,000 pods small."""
    return requests


@lru_cache(maxsize=1024)
def is_gpu(resource: str) -> bool:
    """Whether packing and fair share count this resource as an accelerator. Every resource is fitted regardless."""
    return _GPU.fullmatch(resource) is not None


@lru_cache(maxsize=4096)
def gpus_in(requests: Requests) -> int:
    return sum(amount for resource, amount in requests if is_gpu(resource))


@lru_cache(maxsize=4096)
def size_of(requests: Requests) -> float:
    """One number to compare pods by, in GPUs. A MIG profile is its part of a GPU; a pod with none counts its CPU."""
    size = 0.0
    for resource, amount in requests:
        if is_gpu(resource):
            profile = _MIG_SLICES.fullmatch(resource)
            size += amount * int(profile[1]) / _SLICES_PER_GPU if profile else amount
    return size or max(dict(requests).get("cpu", 0), 100) / _MILLICORES_PER_GPU


def add_to(total: dict[str, int], requests: Requests, times: int = 1) -> None:
    for resource, amount in requests:
        total[resource] = total.get(resource, 0) + amount * times
