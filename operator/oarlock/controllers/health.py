"""The operator's /metrics, /healthz and /readyz."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from oarlock.controllers.settings import Settings
from oarlock.kube.cache import Cache

# A stalled watch has been reopened twice by then, so a restart is what is left to try.
_STALE_AFTER_WATCHES = 4


@contextlib.asynccontextmanager
async def serve_health(settings: Settings, caches: Sequence[Cache[Any]]) -> AsyncIterator[None]:
    def answer(problem: str, kinds: list[str]) -> web.Response:
        return web.Response(status=503, text=f"{problem}: {', '.join(kinds)}\n") if kinds else web.Response(text="ok\n")

    async def live(_: web.Request) -> web.Response:
        long_ago = time.monotonic() - _STALE_AFTER_WATCHES * settings.watch_seconds
        return answer("stale", [cache.kind.plural for cache in caches if cache.heard_at < long_ago])

    async def ready(_: web.Request) -> web.Response:
        return answer("not yet listed", [cache.kind.plural for cache in caches if not cache.synced.is_set()])

    app = web.Application()
    app.add_routes([web.get("/healthz", live), web.get("/readyz", ready), web.get("/metrics", make_aiohttp_handler())])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.listen_address, settings.metrics_port).start()
        yield
    finally:
        await runner.cleanup()
