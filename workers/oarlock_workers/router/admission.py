"""The router's bounds: what a key may hold, and how many requests wait for an engine, and for how long."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import metrics
from oarlock_workers.router.routing import MAX_WAIT_SECONDS, MAX_WAITING, Balancer, Demand, Route

_SOONEST_SECONDS = 0.002


class Overloaded(Refusal):
    def __init__(self, message: str, retry_seconds: float = 1) -> None:
        super().__init__(429, "overloaded", message)
        self._retry_seconds = max(math.ceil(retry_seconds), 1)

    def response(self) -> web.Response:
        response = super().response()
        response.headers["Retry-After"] = str(self._retry_seconds)
        return response


class Shares:
    """A key may take more only while it holds less than is free. So it gets at most half, and newcomers find room."""

    def __init__(self, what: str, total: int) -> None:
        self._what, self._free = what, total
        self._held: Counter[bytes] = Counter()

    @contextmanager
    def taken(self, key: bytes, amount: int) -> Iterator[None]:
        if self._held[key] >= self._free:
            metrics.REFUSED.inc()
            raise Overloaded(f"this API key has its whole share of the router's {self._what}")
        self._held[key] += amount
        self._free -= amount
        try:
            yield
        finally:
            self._held[key] -= amount
            self._free += amount
            if not self._held[key]:
                del self._held[key]


class Admission:
    """Runs the balancer on the event loop."""

    def __init__(self, balancer: Balancer) -> None:
        self.balancer = balancer
        self.max_waiting, self.max_wait_seconds = MAX_WAITING, MAX_WAIT_SECONDS
        self._waiters: dict[Demand, asyncio.Future[Route]] = {}
        self._recent_wait = 0.0
        self._timer: asyncio.Handle | None = None
        self._due = self._closed = False

    async def route(self, demand: Demand, arrived: float, hold_seconds: float) -> Route:
        """The caller must `finish` it. `hold_seconds` bounds the wait while no engine could serve the request."""
        if self._closed:
            raise _stopping()
        started = time.monotonic()
        waiter = self._waiters[demand] = asyncio.Future[Route]()
        self.balancer.submit(demand, arrived)
        try:
            if len(self._waiters) == 1:
                self._assign()
            else:
                self.reconsider()
            if self.balancer.waiting > self.max_waiting and (last := self.balancer.last_of_longest_line()):
                self._refuse(last, Overloaded("too many requests are waiting for an engine", self._recent_wait))
            if not waiter.done():
                await self._wait(demand, waiter, hold_seconds)
            route = waiter.result()
        except asyncio.CancelledError:
            if waiter.done() and not waiter.exception():
                self.finish(waiter.result())
            raise
        finally:
            self._waiters.pop(demand, None)
            self.balancer.withdraw(demand)
        metrics.QUEUE_SECONDS.observe(waited := time.monotonic() - started)
        self._recent_wait += (min(waited, self.max_wait_seconds) - self._recent_wait) / 8
        return route

    def finish(self, route: Route, tokens: int = 0) -> None:
        self.balancer.finished(route, time.monotonic(), tokens)
        self.reconsider()

    def reconsider(self) -> None:
        """Something has changed that may let a request go. Changes that come together are looked at together."""
        if self._waiters and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._assign)

    def close(self) -> None:
        self._closed = True
        for demand in [*self._waiters]:
            self._refuse(demand, _stopping())

    async def _wait(self, demand: Demand, waiter: asyncio.Future[Route], hold_seconds: float) -> None:
        def servable() -> bool:
            return any(demand.accepts is None or demand.accepts(replica) for replica in self.balancer.replicas)

        started = queued = time.monotonic()
        while not waiter.done():
            now = time.monotonic()
            if not servable():
                queued = now
                if now - started >= hold_seconds:
                    message = "no engine is ready; the ServingDeployment's conditions say why"
                    self._refuse(demand, Refusal(503, "no_engine", message))
            elif now - queued >= self.max_wait_seconds:
                message = f"no engine had room within {self.max_wait_seconds:g} s"
                self._refuse(demand, Overloaded(message, self._recent_wait))
            await asyncio.wait([waiter], timeout=min(self.max_wait_seconds, 1))

    def _refuse(self, demand: Demand, refusal: Refusal) -> None:
        metrics.REFUSED.inc()
        self.balancer.withdraw(demand)
        self._waiters.pop(demand).set_exception(refusal)

    def _assign(self) -> None:
        self._due = False
        if self._timer:
            self._timer.cancel()
        for route in self.balancer.assign(now := time.monotonic()):
            self._waiters.pop(route.demand).set_result(route)
        if self.balancer.retry_at < math.inf:
            delay = max(self.balancer.retry_at - now, _SOONEST_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self._assign)


def _stopping() -> Refusal:
    return Refusal(503, "router_stopping", "the router stopped before the answer was complete")
