"""Requests wait here, not in the engines, until an engine can start on them.

An engine serves its queue in order, and a request in it can't move. Here a short prompt can pass a long one, a quiet
key can pass a busy one, and each takes whichever engine turns out to be free first.
"""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from oarlock_workers.router.routing.affinity import RecentUses
from oarlock_workers.router.routing.choice import Plan, Route, choose
from oarlock_workers.router.routing.replica import Demand, Replica

MAX_WAITING = 2048
MAX_WAIT_SECONDS: float = 60

YIELDING = 8
"""A request lets later ones pass for this many times its own prefill, so none starves."""
_PLANNED = 24
"""How many requests that have to wait are looked at, in search of one that doesn't."""

Policy = Callable[[Sequence[Replica], Demand, float, Plan], Route | None]
_Entry = tuple[float, int, Demand]


@dataclass(slots=True)
class _Line:
    """The waiting requests of one key."""

    served_tokens: float
    entries: list[_Entry] = field(default_factory=list)


class Balancer:
    """`submit` a request, then call `assign`, and again after each event below and when `retry_at` has come."""

    def __init__(self, policy: Policy = choose) -> None:
        self._policy = policy
        self.replicas: list[Replica] = []
        self.retry_at = math.inf
        self._lines: dict[str, _Line] = {}
        self._entries: dict[Demand, _Entry] = {}
        self._served_tokens = 0.0
        self._turns = itertools.count(1)
        self._adapter_uses = RecentUses()

    @property
    def waiting(self) -> int:
        return len(self._entries)

    def add(self, replica: Replica) -> None:
        for other in self.replicas:
            if (other.pool, other.revision) == (replica.pool, replica.revision):
                replica.speeds = other.speeds
        self.replicas.append(replica)

    def remove(self, replica: Replica) -> None:
        """It gets no more requests. Those that it has still have to be finished."""
        self.replicas.remove(replica)

    def submit(self, demand: Demand, now: float) -> None:
        """`now` may be the time of a first attempt, which keeps a retry's place."""
        if demand.adapter:
            demand.adapter_followers = self._adapter_uses.add(demand.adapter, now) / max(len(self.replicas), 1)
        seconds = min((replica.prefill(demand)[1] for replica in self.replicas), default=0)
        entry = self._entries[demand] = now + YIELDING * seconds, next(self._turns), demand
        line = self._lines.setdefault(demand.key, _Line(0))
        line.served_tokens = max(line.served_tokens, self._served_tokens)  # Being idle earns no credit.
        insort(line.entries, entry)

    def withdraw(self, demand: Demand) -> None:
        if entry := self._entries.pop(demand, None):
            entries = self._lines[demand.key].entries
            del entries[bisect_left(entries, entry[:2])]

    def last_of_longest_line(self) -> Demand | None:
        """The request to refuse when too many are waiting."""
        entries = max((line.entries for line in self._lines.values()), key=len, default=None)
        return entries[-1][2] if entries else None

    def assign(self, now: float) -> list[Route]:
        """The requests to send now. Each is counted on its replicas until `finished`."""
        routes, plan, left = [], Plan(), _PLANNED
        self.retry_at = math.inf
        if not self._entries or not self.replicas:
            return []
        for demand in self._in_order():
            route = self._policy(self.replicas, demand, now, plan)
            if route is None:
                continue
            if route.wait <= 1e-3:
                self._begin(route, now)
                routes.append(route)
                continue
            plan.add(route, now)
            self.retry_at = min(self.retry_at, now + route.wait)
            if not (left := left - 1):
                break
        for route in routes:
            self.withdraw(route.demand)
        return routes

    def prefilled(self, route: Route, now: float, *, transferred: bool = True) -> None:
        """The remote prefill has ended. If nothing is `transferred`, decode computes the prompt after all."""
        if route.prefill and route.prefill_work and route.decode_work:
            if transferred:
                route.prefill.first_token(route.prefill_work, now)
                route.decode_work.sent_at = now
                if not route.decode.speeds.prefill.samples:
                    route.decode.speeds.prefill.become(route.prefill.speeds.prefill)
            else:
                route.decode.finish(route.decode_work, now)
                route.decode_work = route.decode.begin(route.demand, now)
            route.prefill.finish(route.prefill_work, now)
            route.prefill_work = None

    def first_token(self, route: Route, now: float) -> None:
        if route.decode_work:
            route.decode.first_token(route.decode_work, now)

    def finished(self, route: Route, now: float, tokens: int = 0) -> None:
        """However it ended. `tokens` is the length of an answer that was completed."""
        if route.prefill and route.prefill_work:
            route.prefill.finish(route.prefill_work, now)
        if route.decode_work:
            route.decode.finish(route.decode_work, now, tokens)
        route.prefill_work = route.decode_work = None

    def _begin(self, route: Route, now: float) -> None:
        route.decode.last_chosen = next(self._turns)
        route.decode_work = route.decode.begin(route.demand, now, computes=route.prefill is None)
        if route.prefill:
            route.prefill.last_chosen = route.decode.last_chosen
            route.decode.speeds.transfers += 1
            route.decode.speeds.transferred_at = now
            route.prefill_work = route.prefill.begin(route.demand, now)
        line = self._lines[route.demand.key]
        self._served_tokens = max(self._served_tokens, line.served_tokens)
        line.served_tokens += route.decode_work.kv_tokens

    def _in_order(self) -> Iterator[Demand]:
        """Always from the key that would have had the fewest tokens so far."""
        self._lines = {
            key: line for key, line in self._lines.items() if line.entries or line.served_tokens > self._served_tokens
        }
        heads = [(line.served_tokens, line.entries[0][1], 0, line) for line in self._lines.values() if line.entries]
        heapq.heapify(heads)
        while heads:
            tokens, turn, place, line = heapq.heappop(heads)
            yield (demand := line.entries[place][2])
            if place + 1 < len(line.entries):
                tokens += demand.prompt_tokens + self.replicas[0].answer_tokens(demand) / 2
                heapq.heappush(heads, (tokens, turn, place + 1, line))
