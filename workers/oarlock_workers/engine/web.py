"""What the sidecar and the router share as HTTP servers: errors in OpenAI's shape, keys, and draining."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import resource
import signal
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_KEY_RELOAD_SECONDS = 1.0


class Refusal(Exception):
    """An error for the client. `message` never holds text from a prompt."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param

    def body(self) -> bytes:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return orjson.dumps({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})

    def response(self) -> web.Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {}
        return web.Response(status=self.status, body=self.body(), content_type="application/json", headers=headers)


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return refusal.response()
    except web.HTTPRequestEntityTooLarge:
        return Refusal(413, "body_too_large", f"the body is over {request.client_max_size >> 20} MiB").response()
    except web.RequestPayloadError:
        return Refusal(400, "invalid_body", "the body can't be read as its headers describe it").response()
    except web.HTTPClientError as error:
        return Refusal(error.status, "unknown_url", f"{request.method} {request.path[:100]} is not served").response()


class KeyRing:
    """The values of a mounted Secret, read again as it changes. A Secret with no value lets nobody in."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._keys: dict[bytes, str] = {}
        self._read_at = -_KEY_RELOAD_SECONDS

    def any_key(self) -> str:
        return next(iter(self._current().values()), "")

    def identify(self, request: web.Request) -> bytes:
        """A digest of the request's key. Keys are compared by digest, so timing tells nothing about them."""
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        digest = _digest(key.strip())
        if scheme.lower() != "bearer" or digest not in self._current():
            raise Refusal(401, "invalid_api_key", "send a valid API key as 'Authorization: Bearer KEY'")
        return digest

    def _current(self) -> dict[bytes, str]:
        if time.monotonic() - self._read_at >= _KEY_RELOAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                files = [path for path in self._folder.iterdir() if not path.name.startswith("..") and path.is_file()]
                keys = [path.read_text("utf-8-sig", errors="replace").strip() for path in sorted(files)]
                self._keys = {_digest(key): key for key in keys if key}
            except OSError as error:  # The kubelet swaps the files as we read them.
                log.warning("keeping the keys as they were: %s", error)
        return self._keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


class InFlight:
    def __init__(self) -> None:
        self.count = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._busy_before = self._busy_since = 0.0

    @property
    def busy_seconds(self) -> float:
        """With at least one request in flight."""
        return self._busy_before + (time.monotonic() - self._busy_since if self.count else 0)

    @contextmanager
    def one(self) -> Iterator[None]:
        if not self.count:
            self._busy_since = time.monotonic()
        self.count += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.count -= 1
            if not self.count:
                self._busy_before += time.monotonic() - self._busy_since
                self._idle.set()

    async def until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._idle.wait()


@asynccontextmanager
async def listening(app: web.Application, host: str | None, port: int, grace_seconds: float = 1) -> AsyncIterator[int]:
    """Serves `app`, and yields the port. A handler is cancelled when its client leaves."""
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=grace_seconds)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def termination() -> asyncio.Event:
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


def prepare_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("oarlock_workers").setLevel(logging.INFO)  # Libraries would log signed download addresses.
    # Each request takes two sockets, and container runtimes start with a soft limit of 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
