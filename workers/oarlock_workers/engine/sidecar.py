"""The only way into an engine.

vLLM listens on loopback, because its own key leaves paths such as LoRA loading open. The sidecar lets through the
inference paths for routers that hold the deployment's token, loads the adapter that a request names, tells routers
its state as it changes, and keeps vLLM alive until the last request has ended. It relays bodies without parsing them.
"""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from oarlock_workers.adapters.records import DIGEST_PATTERN
from oarlock_workers.engine import ledger, protocol
from oarlock_workers.engine.load import EngineLoad
from oarlock_workers.engine.progress import Progress
from oarlock_workers.engine.protocol import EngineIdentity, EngineState
from oarlock_workers.engine.shelf import Shelf
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import InFlight, KeyRing, Refusal, openai_errors

log = logging.getLogger(__name__)

_STARTING_POLL_SECONDS = 0.25
_SIGNAL_SKEW_SECONDS = 10


class Sidecar:
    def __init__(
        self, identity: EngineIdentity, vllm: Vllm, shelf: Shelf | None, tokens: KeyRing, stuck_seconds: float = 120
    ) -> None:
        self._identity, self._vllm, self._shelf, self._tokens = identity, vllm, shelf, tokens
        self._progress = Progress(vllm, identity.model, stuck_seconds)
        self._connections: set[asyncio.Transport | None] = set()  # of the requests in flight
        self._ledger = ledger.Ledger()
        self._healthy = False
        self._in_flight = InFlight()
        self._changed = asyncio.Event()
        self._draining = asyncio.Event()
        self._drained = asyncio.Event()

    def app(self) -> web.Application:
        # The router adds a few fields to a body that was within the limit.
        app = web.Application(middlewares=[openai_errors], client_max_size=2 * protocol.MAX_BODY_BYTES)
        app.add_routes(
            [
                *(web.post(path, self._infer) for path in protocol.INFERENCE_PATHS),
                web.post(protocol.DETOKENIZE_PATH, self._infer),
                web.get(ledger.PATH, self._stream_ledger),
                web.post(protocol.LOAD_PATH, self._load),
                web.get(protocol.STATE_PATH, self._stream_state),
                web.get("/health", self._health),
                web.get("/drained", self._wait_until_drained),
                web.get("/metrics", self._metrics),
            ]
        )
        return app

    async def watch_engine(self) -> None:
        with closing(self._progress):
            while True:
                await self._check_engine()
                await asyncio.sleep(protocol.HEARTBEAT_SECONDS if self._healthy else _STARTING_POLL_SECONDS)

    async def _check_engine(self) -> None:
        """While /health fails, the kubelet's liveness probe counts down to a restart of vLLM."""
        answers = await self._vllm.is_healthy()
        if answers or self._in_flight.count:
            await self._progress.look(busy=self._in_flight.count > 0)
        stuck = self._progress.stuck
        if (healthy := answers and not stuck) != self._healthy:
            log.info("vLLM is %s", "healthy" if healthy else "stuck" if stuck else "not answering")
            self._healthy = healthy
            self._ledger.forget_past()
            if self._shelf:
                self._shelf.engine_restarted()
            self._announce()
        if stuck:
            for connection in filter(None, [*self._connections]):
                connection.abort()  # Routers take these requests elsewhere.

    @contextmanager
    def _serving(self, request: web.Request) -> Iterator[None]:
        self._progress.expect_work()
        self._connections.add(connection := request.transport)
        try:
            yield
        finally:
            self._connections.discard(connection)

    async def drain(self, seconds: float, linger_seconds: float) -> None:
        """`linger_seconds` leaves decode engines the time to pull what a prefill engine computed last."""
        self._draining.set()
        self._announce()
        await self._in_flight.until_idle(seconds)
        if self._healthy:
            await asyncio.sleep(linger_seconds)
        self._drained.set()
        self._announce()

    @property
    def _ready(self) -> bool:
        return self._healthy and not self._draining.is_set()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _stream_state(self, request: web.Request) -> web.StreamResponse:
        self._tokens.identify(request)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        with suppress(ConnectionError):
            await response.prepare(request)
            held = frozenset[str]()
            while not self._drained.is_set():
                changed = self._changed
                told, held = held, self._shelf.registered if self._shelf and self._ready else frozenset()
                state = EngineState(
                    **self._identity.model_dump(),
                    ready=self._ready,
                    load=EngineLoad.of(self._progress.metrics),
                    adapters=held - told,
                    dropped_adapters=told - held,
                )
                await response.write(state.model_dump_json().encode() + b"\n")
                with suppress(TimeoutError):
                    async with asyncio.timeout(protocol.HEARTBEAT_SECONDS):
                        await changed.wait()
        return response

    async def _stream_ledger(self, request: web.Request) -> web.StreamResponse:
        self._tokens.identify(request)
        return await self._ledger.stream(request)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._healthy else 503)

    async def _wait_until_drained(self, _: web.Request) -> web.Response:
        """vLLM's preStop hook. It only waits, so anyone may call it: what starts a drain is the sidecar's SIGTERM."""
        if self._healthy:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._draining.wait(), _SIGNAL_SKEW_SECONDS)
                await self._drained.wait()
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        async with await self._vllm.send("GET", "/metrics") as reply:
            theirs = await reply.read()
        ours = b"".join(line for line in generate_latest().splitlines(keepends=True) if b"oarlock_engine_" in line)
        ours += b"# TYPE oarlock_engine_busy_seconds_total counter\n"
        ours += b"oarlock_engine_busy_seconds_total %.6f\n" % self._in_flight.busy_seconds
        return web.Response(body=theirs + ours, content_type="text/plain")

    def _admit(self, request: web.Request) -> None:
        self._tokens.identify(request)
        if not self._ready:
            raise Refusal(503, "engine_unavailable", "the engine is starting or stopping")

    def _adapter_of(self, request: web.Request) -> tuple[Shelf, str]:
        digest = request.headers.get(protocol.ADAPTER_HEADER, "")
        if self._shelf is None or not re.fullmatch(DIGEST_PATTERN, digest):
            raise Refusal(404, "model_not_found", "the engine has no catalog, or the adapter is not named by digest")
        return self._shelf, digest

    async def _load(self, request: web.Request) -> web.Response:
        self._admit(request)
        shelf, digest = self._adapter_of(request)
        async with shelf.holding(digest, keep=protocol.KEEP_HEADER in request.headers):
            return web.Response()

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        started = time.monotonic()
        self._admit(request)
        with self._in_flight.one(), self._serving(request), self._ledger.entry(request):
            body = await request.read()
            if protocol.ADAPTER_HEADER not in request.headers:
                return await _relay(request, await self._send(request, body, started), started)
            shelf, digest = self._adapter_of(request)
            async with shelf.holding(digest):
                reply = await self._send(request, body, started)
                if reply.status != 404:
                    return await _relay(request, reply, started)
                reply.close()
                shelf.engine_restarted()  # vLLM came back between two health checks, and forgot its adapters.
                if protocol.FRESH_FOR_HEADER in request.headers:
                    raise _stale()  # In refusing, vLLM has told the prefill engine to free the blocks.
                async with shelf.holding(digest):
                    return await _relay(request, await self._send(request, body, started), started)

    async def _send(self, request: web.Request, body: bytes, started: float) -> aiohttp.ClientResponse:
        if time.monotonic() - started > float(request.headers.get(protocol.FRESH_FOR_HEADER, "inf")):
            raise _stale()
        return await self._vllm.send("POST", request.path, body)


def _stale() -> Refusal:
    return Refusal(503, "stale_transfer", "the prefill's KV may no longer be there")


async def _relay(request: web.Request, reply: aiohttp.ClientResponse, started: float) -> web.StreamResponse:
    async with reply:  # Leaving early closes the connection, on which vLLM aborts the request.
        headers = {
            "Content-Type": reply.headers.get("Content-Type", "application/json"),
            protocol.ELAPSED_HEADER: f"{time.monotonic() - started:.3f}",
        }
        response = web.StreamResponse(status=reply.status, headers=headers)
        try:
            await response.prepare(request)
            while chunk := await reply.content.readany():
                await response.write(chunk)
                ledger.first_token(request)
            await response.write_eof()
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.close()  # With no final chunk, the router can tell that the answer is not whole.
        return response
