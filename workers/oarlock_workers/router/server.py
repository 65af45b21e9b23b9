"""The router's two HTTP servers: the API, and metrics on a port that the Service doesn't expose."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest

from oarlock_workers.engine import protocol
from oarlock_workers.engine.web import InFlight, KeyRing, Refusal, listening, openai_errors
from oarlock_workers.router import calls, metrics
from oarlock_workers.router.admission import Overloaded, Shares
from oarlock_workers.router.answers import Answer
from oarlock_workers.router.fleet import Engine, Fleet
from oarlock_workers.router.names import Adapter, Names, Served, unknown_model
from oarlock_workers.router.prompts import TokenRate
from oarlock_workers.router.settings import Settings

_CLIENT_LEFT = 499
_BYTES_TO_KEEP_A_PART = 512


class Router:
    def __init__(self, settings: Settings, keys: KeyRing, fleet: Fleet, names: Names | None) -> None:
        self._settings, self._keys, self._fleet, self._names = settings, keys, fleet, names
        self._rate = TokenRate()
        self._in_flight = InFlight()
        self._places = Shares("requests", settings.max_requests)
        self._memory = Shares("memory for bodies", settings.max_held_bytes)
        self._draining = False
        self._started = int(time.time())

    @asynccontextmanager
    async def serving(self, host: str | None, api_port: int, metrics_port: int) -> AsyncIterator[tuple[int, int]]:
        api = web.Application(middlewares=[openai_errors], client_max_size=protocol.MAX_BODY_BYTES)
        api.add_routes(
            [
                *(web.post(path, self._infer) for path in protocol.INFERENCE_PATHS),
                web.get("/v1/models", self._list_models),
                web.get("/v1/models/{model:.+}", self._get_model),
                web.get("/health", self._can_answer),
            ]
        )
        api.on_response_prepare.append(self._close_if_draining)
        admin = web.Application()
        admin.add_routes(
            [web.get("/metrics", self._metrics), web.get("/readyz", self._ready), web.get("/healthz", self._alive)]
        )
        async with (
            listening(api, host, api_port) as api_port,
            listening(admin, host, metrics_port) as metrics_port,
            asyncio.TaskGroup() as tasks,
        ):
            following = [tasks.create_task(self._fleet.run())]
            if self._names:
                following.append(tasks.create_task(self._names.run(self._adapter_hosts)))
            try:
                yield api_port, metrics_port
            finally:
                for task in following:
                    task.cancel()  # Streams that outlasted the drain end with an error event.

    async def drain(self, seconds: float, linger_seconds: float) -> None:
        """Requests go on arriving for `linger_seconds`, until every node has taken the pod out of the Service."""
        self._draining = True
        await asyncio.sleep(linger_seconds)
        await self._in_flight.until_idle(seconds)

    async def _close_if_draining(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._draining:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        arrived, status = time.monotonic(), _CLIENT_LEFT
        try:
            key = self._keys.identify(request)
            with ExitStack() as held:
                held.enter_context(self._in_flight.one())
                body = calls.parse(await self._read(request, key, held))
                response = await self._answer(request, body, key, arrived)
                status = response.status
                metrics.DURATION.observe(time.monotonic() - arrived)
                return response
        except (Refusal, web.HTTPException) as refusal:
            status = refusal.status
            raise
        except (ConnectionError, TimeoutError):
            if request.transport:
                request.transport.abort()
            return web.Response(status=_CLIENT_LEFT)
        finally:
            metrics.REQUESTS.labels(request.path, status).inc()

    async def _answer(
        self, request: web.Request, body: dict[str, Any], key: bytes, arrived: float
    ) -> web.StreamResponse:
        model, call, response = body.get("model"), None, None

        async def attempt(target: Adapter | str) -> Served:
            nonlocal call, response
            if call and isinstance(target, Adapter):
                call = call.with_adapter(target)
                answer = Answer(call, self._fleet, self._rate, self._settings, arrived)
            else:
                call = calls.Call.of(request.path, body, target, key, self._settings.share_prefix_cache)
                body.clear()  # A long stream shouldn't keep its prompt twice.
                answer = Answer(call, self._fleet, self._rate, self._settings, arrived)
                metrics.OFFERED.observe(answer.demand.prompt_tokens)
            response = await answer.send(request)
            return Served(answer.first_chunk_seconds, answer.failure)

        if base := self._base_model(model):
            await attempt(base)
        else:
            await self._adapters(str(model)).serve(str(model), key, attempt)
        assert response is not None
        return response

    async def _read(self, request: web.Request, key: bytes, held: ExitStack) -> bytes:
        """A body counts against its key as it arrives, unpacked, whatever its headers say."""
        parts, size = [], 0
        try:
            held.enter_context(self._places.taken(key, 1))
            async with asyncio.timeout(self._settings.stall_seconds):
                while part := await request.content.readany():
                    if (size := size + len(part)) > protocol.MAX_BODY_BYTES:
                        raise web.HTTPRequestEntityTooLarge(protocol.MAX_BODY_BYTES, size)
                    parts.append(part)
                    held.enter_context(self._memory.taken(key, len(part) + _BYTES_TO_KEEP_A_PART))
        except TimeoutError:
            raise Refusal(408, "body_too_slow", f"the body took over {self._settings.stall_seconds:g} s") from None
        except Overloaded:
            metrics.OFFERED.observe((request.content_length or size) / self._rate.of_text)
            raise
        return b"".join(parts)

    def _base_models(self) -> set[str]:
        """A model's old name answers for as long as engines of the old revision are up."""
        return {self._settings.model, *(engine.state.model for engine in self._fleet.ready.values())}

    def _base_model(self, model: str | None) -> str | None:
        if model is None or model == self._settings.model:
            return self._settings.model
        return model if model in self._base_models() else None

    def _adapters(self, model: str) -> Names:
        if self._names is None:
            raise unknown_model(model)
        return self._names

    def _adapter_hosts(self) -> list[Engine]:
        return [engine for engine in self._fleet.ready.values() if engine.state.catalog == self._settings.catalog]

    async def _list_models(self, request: web.Request) -> web.Response:
        self._keys.identify(request)
        bases = sorted(self._base_models())
        adapters = [name for name in await self._names.some() if name not in bases] if self._names else []
        cards = [*(self._card(name, None) for name in bases), *(self._card(a, self._settings.model) for a in adapters)]
        return web.json_response({"object": "list", "data": cards})

    async def _get_model(self, request: web.Request) -> web.Response:
        key, model = self._keys.identify(request), request.match_info["model"]
        if self._base_model(model):
            return web.json_response(self._card(model, None))
        adapter = await self._adapters(model).resolve(model, key)
        return web.json_response(self._card(model, self._settings.model) | {"revision": adapter.digest})

    def _card(self, name: str, parent: str | None) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "oarlock", "parent": parent}

    def _ready_engines(self, pool: str) -> int:
        return sum(engine.pool == pool for engine in self._fleet.ready.values())

    async def _can_answer(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._fleet.ready else 503)

    async def _ready(self, _: web.Request) -> web.Response:
        """Also without engines: a client is better served by an error that says so than by a refused connection."""
        return web.Response(status=200 if self._fleet.surveyed.is_set() and not self._draining else 503)

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        metrics.IN_FLIGHT.set(self._in_flight.count)
        metrics.QUEUED.set(self._fleet.admission.balancer.waiting)
        for pool in ("prefill", "decode"):
            metrics.ENGINES.labels(pool).set(self._ready_engines(pool))
        return web.Response(body=generate_latest(), content_type="text/plain")
