"""A way to the API server on which a test can make trouble."""

import asyncio
import contextlib
import json
import threading

import aiohttp
from aiohttp import web

_EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}}


class FaultyApi:
    """Set `fault`:

    - "throttled": every other request gets a 429.
    - "down": every request gets a 503, and watches break.
    - "stalled": watches stay open and say nothing. They stay so when the fault is lifted; new ones work.
    - "expired": watches end with a 410 in the place of their next event, which is lost.

    Leases are exempt: an operator that loses its lease simply exits.
    """

    def __init__(self, connection):
        self.fault = None
        self.refused = 0
        self.url = None
        self._connection = connection
        self._requests = 0

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        connector = aiohttp.TCPConnector(limit=0, ssl=self._connection.tls())
        async with aiohttp.ClientSession(connector=connector) as self._session:
            runner = web.ServerRunner(web.Server(self._relay, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = "http://{}:{}".format(*runner.addresses[0])
            started.set()
            await self._stop.wait()
            await runner.cleanup()

    async def _relay(self, request):
        self._requests += 1
        status = {"down": 503, "throttled": 429 * (self._requests % 2)}.get(self.fault)
        if status and "/leases" not in request.path:
            self.refused += 1
            body = {"kind": "Status", "code": status, "message": self.fault}
            return web.json_response(body, status=status, headers={"Retry-After": "0"})
        headers = {
            name: request.headers[name]
            for name in ("Authorization", "Content-Type", "Accept")
            if name in request.headers
        }
        url = self._connection.server + request.path_qs
        async with self._session.request(
            request.method, url, data=await request.read() or None, headers=headers
        ) as upstream:
            if request.query.get("watch") != "true":
                return web.Response(status=upstream.status, body=await upstream.read(), content_type="application/json")
            response = web.StreamResponse(status=upstream.status)
            await response.prepare(request)
            with contextlib.suppress(ConnectionError):
                await self._relay_watch(upstream, response)
            return response

    async def _relay_watch(self, upstream, response):
        while True:
            line = await upstream.content.readline()
            if self.fault == "stalled":
                await asyncio.Future()
            if self.fault == "expired":
                await response.write(json.dumps(_EXPIRED).encode() + b"\n")
            if not line or self.fault in ("down", "expired"):
                return
            await response.write(line)
