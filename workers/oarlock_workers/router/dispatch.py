"""One attempt at a call: a place in the queue, prefill, and decode up to its first token.

A prefill engine lends its KV blocks for a lease. A decode that reads them later may get another request's blocks and
answer with wrong text, and no error. So decode is chosen, and has its adapter, before prefill starts; parameters are
sent once, only in the first half of the lease; and a stream whose first token comes after the lease is thrown away.
"""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any, cast

import orjson

from oarlock_workers.engine import ledger, protocol
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import metrics, peers
from oarlock_workers.router.admission import Admission
from oarlock_workers.router.calls import Call
from oarlock_workers.router.events import ABORTED, DATA, Events, engine_failed, refusal_from
from oarlock_workers.router.fleet import Engine
from oarlock_workers.router.routing import Route
from oarlock_workers.router.upstream import Broken, Reply

log = logging.getLogger(__name__)

_ELAPSED = protocol.ELAPSED_HEADER.lower().encode()


@dataclass(frozen=True, slots=True)
class _Transfer:
    parameters: dict[str, Any]
    send_by: float
    expires_at: float


class Attempt:
    """Leaving the context releases the engines, and aborts their work if the answer isn't complete."""

    def __init__(self, call: Call, route: Route, admission: Admission) -> None:
        self.engine = cast(Engine, route.decode)
        self.transferred = False
        self.answer_tokens = 0
        """Set for an answer that ran to its end at the engine's own pace, which routing learns from."""
        self.events: Events | None = None
        """The rest of the answer, if it is a stream."""
        self._call, self._route, self._admission = call, route, admission
        self._reply: Reply | None = None

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, *_: object) -> None:
        if self._reply:
            self._reply.__exit__()
        self._admission.finish(self._route, self.answer_tokens)

    async def begin(self) -> bytes:
        """The whole of a plain answer, or the first events of a stream."""
        call, transfer = self._call, None
        if self._route.prefill:
            transfer = await self._prefill(cast(Engine, self._route.prefill))
            self.transferred = transfer is not None and transfer.send_by > time.monotonic()
            self._admission.balancer.prefilled(self._route, time.monotonic(), transferred=self.transferred)
            self._admission.reconsider()
        metrics.PREFILLS.labels("prefill" if self.transferred else "decode").inc()
        if not (transfer and self.transferred):
            return await self.send(call.encoded)
        fresh = {protocol.FRESH_FOR_HEADER: str(transfer.send_by - time.monotonic())}
        first = await self.send(call.for_decode(transfer.parameters), fresh)
        if self.events and time.monotonic() > transfer.expires_at:
            raise Refusal(503, "stale_transfer", "the first token came after the KV lease had ended")
        return first

    async def send(self, body: bytes, headers: dict[str, str] | None = None) -> bytes:
        headers = (headers or {}) | self._headers(computes=not self.transferred)
        reply = self._reply = await self.engine.post(self._call.path, body, headers)
        if reply.status != 200:
            raise refusal_from(reply.status, await reply.read())
        if not reply.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            if ABORTED in (whole := await reply.read()) or not whole:
                raise engine_failed()
            return whole
        self.events = Events(reply)
        while DATA not in (first := await self.events.next()):  # Comments only keep a connection alive.
            pass
        self._admission.balancer.first_token(self._route, time.monotonic())
        self._admission.reconsider()
        return first

    async def detokenize(self, token_ids: list[int]) -> str:
        body = orjson.dumps({"tokens": token_ids})
        return str(orjson.loads(await _ask(self.engine, protocol.DETOKENIZE_PATH, body, {}))["prompt"])

    def _headers(self, *, computes: bool) -> dict[str, str]:
        return self._call.headers | {ledger.NOTE_HEADER: peers.note(self._route.demand, computes=computes)}

    async def _prefill(self, prefill: Engine) -> _Transfer | None:
        """None if prefill fails for any reason: decode then does the work, or gives a bad request's true error."""
        call = self._call
        if call.adapter and call.adapter.digest not in self.engine.adapters:
            loads = (_ask(engine, protocol.LOAD_PATH, b"", call.headers) for engine in (self.engine, prefill))
            outcome, _ = await asyncio.gather(*loads, return_exceptions=True)
            if isinstance(outcome, BaseException):
                raise outcome
        sent_at = time.monotonic()
        try:
            with await prefill.post(call.path, call.for_prefill(), self._headers(computes=True)) as reply:
                data, status, headers = await reply.read(), reply.status, reply.headers
            if 400 <= status < 500 and status != 401:
                return None
            parameters = orjson.loads(data)["kv_transfer_params"]
            # Counted from the sending, so that time for which the reply lay unread counts against the lease.
            began, lease = sent_at + float(headers[_ELAPSED]), prefill.state.kv_lease_seconds
        except (Broken, ValueError, KeyError):
            log.warning("prefill on %s failed", prefill.address)
            metrics.FAILED_ATTEMPTS.labels("prefill").inc()
            prefill.failed_at = time.monotonic()
            return None
        return _Transfer(parameters, began + lease / 2, began + lease) if parameters else None


async def _ask(engine: Engine, path: str, body: bytes, headers: dict[str, str]) -> bytes:
    with await engine.post(path, body, headers) as reply:
        data = await reply.read()
        if reply.status != 200:
            raise refusal_from(reply.status, data)
        return data
