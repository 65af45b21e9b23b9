"""One call's answer, over as many engines as it takes: tried again before its first token, and resumed after it."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import re
import time
from collections.abc import Iterator
from typing import cast

from aiohttp import web

from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import metrics
from oarlock_workers.router.calls import Call
from oarlock_workers.router.dispatch import Attempt
from oarlock_workers.router.events import DATA, DONE, END, Events, engine_failed
from oarlock_workers.router.fleet import Engine, Fleet
from oarlock_workers.router.outlet import Outlet, headers_for, renaming
from oarlock_workers.router.prompts import TokenRate
from oarlock_workers.router.resume import Continuation, Mismatch, Replay
from oarlock_workers.router.routing import Replica
from oarlock_workers.router.settings import Settings
from oarlock_workers.router.transcript import Transcript, encoded, parsed
from oarlock_workers.router.upstream import Broken

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
"""Before the first token, and as many after it. This also bounds how many engines a fatal request takes down."""

_ENGINES_FAULT = {"engine_failed", "engine_unavailable", "stale_transfer"}
_PROMPT_TOKENS = re.compile(rb'"prompt_tokens":(\d+)')
_COMPLETION_TOKENS = re.compile(rb'"completion_tokens":(\d+)')


class Answer:
    def __init__(self, call: Call, fleet: Fleet, rate: TokenRate, settings: Settings, arrived: float) -> None:
        self.first_chunk_seconds: float | None = None
        self.failure: Refusal | None = None
        """What ended a stream that had begun."""
        self.demand = dataclasses.replace(call.demand(rate), accepts=self._accepts)
        self._call, self._fleet, self._rate, self._settings, self._arrived = call, fleet, rate, settings, arrived
        self._avoid: set[Replica] = set()
        self._revision: str | None = None
        self._outlet: Outlet | None = None

    async def send(self, request: web.Request) -> web.StreamResponse:
        """Raises `Refusal` only if nothing has been sent, and `ConnectionError` if the client has left."""
        try:
            return await self._try_engines(request)
        finally:
            self.demand.accepts = None  # Without this cycle, the prompt is freed at once.

    async def _try_engines(self, request: web.Request) -> web.StreamResponse:
        for left in reversed(range(MAX_ATTEMPTS)):
            with await self._attempt() as attempt:
                try:
                    first = await attempt.begin()
                    if attempt.events:
                        return await self._stream(request, attempt, attempt.events, first)
                    self._count(attempt, first, 0)
                    break
                except (Broken, Refusal) as error:
                    failure = self._note_failure(attempt, error)
            if self._outlet:
                return await self._resume(self._outlet, attempt.engine, failure)
            if failure.status < 500 or not left or not await self._prepare_retry(failure):
                raise failure
        names = renaming(self._call)
        body, headers = first.replace(*names) if names else first, headers_for(self._call, "application/json")
        response = web.Response(body=body, headers=headers)
        async with asyncio.timeout(self._settings.stall_seconds):
            await response.prepare(request)
            await response.write_eof()
        return response

    async def _stream(self, request: web.Request, attempt: Attempt, events: Events, data: bytes) -> web.StreamResponse:
        outlet = self._outlet = Outlet(request, self._call, self._settings.stall_seconds)
        await outlet.open(data)
        began = time.monotonic()
        self.first_chunk_seconds = began - self._arrived
        metrics.FIRST_BYTE.observe(self.first_chunk_seconds)
        if (start := data.find(b'"prompt_token_ids":[')) >= 0:
            self._rate.learn(self._call.prompt, data.count(b",", start, data.find(b"]", start)) + 1)
        before = b""
        while not events.done:
            before, data = data, await events.next(outlet.shortcut)
            await outlet.send(data)
        tokens = self._count(attempt, before[-1024:] + data[-1024:], outlet.events - 1)
        if outlet.was_slow:
            attempt.answer_tokens = 0
        elif tokens > 1:
            metrics.TOKEN_SECONDS.observe((time.monotonic() - began) / (tokens - 1))
        await outlet.response.write_eof()
        return outlet.response

    def _count(self, attempt: Attempt, end: bytes, chunks: int) -> int:
        """An answer's length, from its usage if it has one, and else from its chunks."""
        usage = end[max(end.rfind(b'"usage":{'), 0) :]
        attempt.answer_tokens = int(found[1]) if (found := _COMPLETION_TOKENS.search(usage)) else chunks
        metrics.OUTPUT_TOKENS.inc(attempt.answer_tokens)
        if not chunks and self._call.splittable and (found := _PROMPT_TOKENS.search(usage)):
            self._rate.learn(self._call.prompt, int(found[1]))
        return attempt.answer_tokens

    async def _resume(self, outlet: Outlet, engine: Engine, failure: Refusal) -> web.StreamResponse:
        try:
            if failure.status < 500 or not outlet.recorded:
                raise failure
            await self._go_on(outlet, engine, failure)
        except Refusal as refusal:
            self.failure = refusal
            metrics.BROKEN_STREAMS.inc()
            await outlet.send(DATA + refusal.body() + END)
        await outlet.response.write_eof()
        return outlet.response

    async def _go_on(self, outlet: Outlet, engine: Engine, failure: Refusal) -> None:
        transcript = Transcript()
        for part in outlet.tape():
            for event in parsed(part):
                transcript.add(event)
            await asyncio.sleep(0)  # All of an engine's streams break together, and the others must go on.
        self.demand.splittable, failures = False, 0
        for way in self._ways(transcript):
            while failures < MAX_ATTEMPTS:
                going = way(self._call, transcript)
                try:
                    if not going.ended:
                        await self._relay_parsed(going, transcript, outlet, engine.revision)
                    await outlet.send(b"".join(map(encoded, going.closing())) + DONE)
                except Refusal as refusal:
                    failure = refusal
                    if isinstance(refusal, Mismatch) or refusal.status == 400:
                        break
                    if refusal.code not in _ENGINES_FAULT and not self._has_choice():
                        raise
                    failures += 1
                else:
                    metrics.RESUMED_STREAMS.labels(going.way).inc()
                    metrics.OUTPUT_TOKENS.inc(sum(len(said.token_ids) for said in transcript.choices.values()))
                    return
        raise failure

    def _ways(self, transcript: Transcript) -> Iterator[type[Continuation | Replay]]:
        """A seed gives the same answer only from its start."""
        body = self._call.body
        seeded = body.get("seed") is not None and body.get("temperature") != 0
        if seeded:
            yield Replay
        if Continuation.suits(self._call, body, transcript):
            yield Continuation
        yield Replay

    async def _relay_parsed(
        self, going: Continuation | Replay, transcript: Transcript, outlet: Outlet, revision: str
    ) -> None:
        self._revision = revision
        if not self._has_choice():
            self._revision = None
            await self._await_news()
        with await self._attempt() as attempt:
            if isinstance(going, Continuation) and attempt.engine.revision != revision:
                raise Mismatch  # Token ids mean the same only to the same model.
            try:
                data = await attempt.send(await going.request(attempt.detokenize))
                events = cast(Events, attempt.events)
                while True:
                    for event in filter(None, map(going.translate, parsed(data))):
                        transcript.add(event)
                        await outlet.send(encoded(event))
                    if events.done or going.ended:
                        return
                    data = await events.next()
            except Mismatch:
                raise
            except (Broken, Refusal) as error:
                raise self._note_failure(attempt, error) from None

    async def _attempt(self) -> Attempt:
        route = await self._fleet.admission.route(self.demand, self._arrived, self._settings.hold_seconds)
        return Attempt(self._call, route, self._fleet.admission)

    def _accepts(self, replica: Replica) -> bool:
        # During a rollout, engines may differ in their model's name or their catalog.
        state, call = cast(Engine, replica).state, self._call
        able = state.catalog == self._settings.catalog if call.adapter else state.model == call.model
        return able and replica not in self._avoid and self._revision in (None, replica.revision)

    def _has_choice(self) -> bool:
        return any(map(self._accepts, self._fleet.ready.values()))

    def _note_failure(self, attempt: Attempt, error: Broken | Refusal) -> Refusal:
        failure = error if isinstance(error, Refusal) else engine_failed()
        if failure.status >= 500:
            log.warning("a request failed on %s: %s", attempt.engine.address, failure.code)
            metrics.FAILED_ATTEMPTS.labels(attempt.engine.pool).inc()
            if attempt.transferred and not self._outlet:
                self.demand.splittable = False  # The fault may be the transfer's. This same engine can do without.
            else:
                self._avoid.add(attempt.engine)
                if failure.code in _ENGINES_FAULT:
                    attempt.engine.failed_at = time.monotonic()
        return failure

    async def _prepare_retry(self, failure: Refusal) -> bool:
        if failure.code in _ENGINES_FAULT:
            await self._await_news()
            return True
        return self._has_choice()

    async def _await_news(self) -> None:
        """With no other engine to try, gives the sidecars time to tell whether those that failed are dead."""
        if self._avoid and not self._has_choice():
            await asyncio.sleep(self._settings.retry_seconds)
            if not self._has_choice():
                self._avoid.clear()
