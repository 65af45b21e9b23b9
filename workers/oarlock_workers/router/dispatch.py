"""Takes one call through prefill and decode, and tries elsewhere if an engine fails before the first token.

A prefill engine lends its KV blocks for a lease. A decode that reads them later gets another request's blocks and
answers with wrong text, and no error. So decode is chosen, and has its adapter, before prefill starts; parameters are
sent once, only in the first half of the lease; and a stream whose first token comes after the lease is thrown away.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from oarlock_workers.engine import protocol
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import metrics
from oarlock_workers.router.answers import Answer, engine_failed, refusal_from
from oarlock_workers.router.calls import Call
from oarlock_workers.router.fleet import Engine, Fleet
from oarlock_workers.router.policy import Demand, Route, choose

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
"""Also bounds how many engines a request that crashes them can take down."""


@dataclass(frozen=True, slots=True)
class _Transfer:
    parameters: dict[str, Any]
    send_by: float
    expires_at: float


@dataclass(slots=True)
class _Progress:
    """What a request has learned from its failed attempts."""

    avoid: set[Engine]
    may_split: bool
    transferred: bool = False


class Dispatcher:
    def __init__(self, fleet: Fleet, catalog: str | None, hold_seconds: float) -> None:
        self._fleet, self._catalog, self._hold_seconds = fleet, catalog, hold_seconds

    @asynccontextmanager
    async def answer(self, call: Call) -> AsyncIterator[Answer]:
        """Leaving the context releases the engine, and aborts its work if the answer isn't complete."""
        progress = _Progress(set(), call.splittable)
        route = self._route(call, progress) or await self._hold(call, progress)
        for attempt in range(1, MAX_ATTEMPTS + 1):
            async with AsyncExitStack() as stack:
                stack.enter_context(route.decode.reserved(call.digest))
                try:
                    answer = await self._attempt(call, route, progress, stack)
                except aiohttp.ClientError:
                    failure = engine_failed()
                except Refusal as refusal:
                    if refusal.status < 500:
                        raise
                    failure = refusal
                else:
                    yield answer
                    return
            log.warning("attempt %d on %s failed: %s", attempt, route.decode.address, failure.code)
            metrics.FAILED_ATTEMPTS.labels("decode").inc()
            progress.avoid.add(route.decode)
            # The fault may have been the transfer's. Decode can do without one, even this same engine.
            progress.may_split &= not progress.transferred
            another = self._route(call, progress) or (Route(route.decode, None) if progress.transferred else None)
            if another is None:
                break
            route = another
        raise failure

    def _route(self, call: Call, progress: _Progress) -> Route[Engine] | None:
        # During a rollout, engines may differ in their model's name or their catalog.
        able = (
            engine
            for engine in self._fleet.ready.values()
            if (engine.state.catalog == self._catalog if call.adapter else engine.state.model == call.model)
        )
        return choose(able, Demand(call.digest, progress.may_split), progress.avoid)

    async def _hold(self, call: Call, progress: _Progress) -> Route[Engine]:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._hold_seconds):
                while (route := self._route(call, progress)) is None:
                    await self._fleet.until_it_grows()
                return route
        raise Refusal(503, "no_engine", "no engine is ready; the ServingDeployment's conditions say why")

    async def _attempt(self, call: Call, route: Route[Engine], progress: _Progress, stack: AsyncExitStack) -> Answer:
        progress.transferred = False
        transfer = await _prefill(call, route.prefill, route.decode) if route.prefill else None
        body, headers = call.encoded, call.headers
        if transfer and (fresh_for := transfer.send_by - time.monotonic()) > 0:
            body, headers = call.for_decode(transfer.parameters), headers | {protocol.FRESH_FOR_HEADER: str(fresh_for)}
            progress.transferred = True
        metrics.PREFILLS.labels("prefill" if progress.transferred else "decode").inc()
        answer = await Answer.begin(await stack.enter_async_context(await route.decode.post(call.path, body, headers)))
        if transfer and progress.transferred and answer.streamed and time.monotonic() > transfer.expires_at:
            raise Refusal(503, "stale_transfer", "the first token came after the KV lease had ended")
        return answer


async def _prefill(call: Call, prefill: Engine, decode: Engine) -> _Transfer | None:
    """None if prefill fails for any reason: decode then does the work, or gives the true error for a bad request."""
    with prefill.reserved(call.digest):
        if call.digest and call.digest not in decode.state.adapters:
            loads = await asyncio.gather(_load(call, decode), _load(call, prefill), return_exceptions=True)
            if loads[0]:
                raise loads[0]
        sent_at = time.monotonic()
        try:
            async with await prefill.post(call.path, call.for_prefill(), call.headers) as reply:
                data = await reply.read()
            if 400 <= reply.status < 500 and reply.status != 401:
                return None
            parameters = orjson.loads(data)["kv_transfer_params"]
            # Counted from the sending, so that time for which the reply lay unread counts against the lease.
            began, lease = sent_at + float(reply.headers[protocol.ELAPSED_HEADER]), prefill.state.kv_lease_seconds
        except (aiohttp.ClientError, ValueError, KeyError):
            log.warning("prefill on %s failed", prefill.address)
            metrics.FAILED_ATTEMPTS.labels("prefill").inc()
            return None
    return _Transfer(parameters, began + lease / 2, began + lease) if parameters else None


async def _load(call: Call, engine: Engine) -> None:
    async with await engine.post(protocol.LOAD_PATH, b"", call.headers) as reply:
        if reply.status != 200:
            raise refusal_from(reply.status, await reply.read())
