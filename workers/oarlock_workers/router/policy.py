"""Which engines serve a request. Pure: a snapshot in, a route out."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

COLD_ADAPTER_COST = 8
"""In requests. An adapter stays on the engines that hold it until they are this much busier than another."""


class Replica(Protocol):
    @property
    def pool(self) -> str: ...
    @property
    def revision(self) -> str: ...
    @property
    def load(self) -> int:
        """Requests in flight."""

    @property
    def last_chosen(self) -> int:
        """Rises with each choice, so that equal replicas take turns."""

    def holds(self, adapter: str) -> bool: ...


R = TypeVar("R", bound=Replica)


@dataclass(frozen=True, slots=True)
class Demand:
    adapter: str | None
    splittable: bool
    """Whether another engine may do the prefill."""


@dataclass(frozen=True, slots=True)
class Route(Generic[R]):
    decode: R
    prefill: R | None


def choose(replicas: Iterable[R], demand: Demand, avoid: Set[R] = frozenset()) -> Route[R] | None:
    """Prefill is paired only within decode's revision. Where it has none, decode does both phases."""

    def cost(replica: R) -> tuple[int, int]:
        cold = demand.adapter is not None and not replica.holds(demand.adapter)
        return replica.load + cold * COLD_ADAPTER_COST, replica.last_chosen

    usable = [replica for replica in replicas if replica not in avoid]
    decode = min((replica for replica in usable if replica.pool == "decode"), key=cost, default=None)
    if decode is None:
        return None
    partners = (replica for replica in usable if replica.pool == "prefill" and replica.revision == decode.revision)
    return Route(decode, min(partners, key=cost, default=None) if demand.splittable else None)
