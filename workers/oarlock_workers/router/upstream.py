"""HTTP/1.1 to one engine, on llhttp.

aiohttp's client wakes a task for each chunk, which costs more than the rest of relaying it. Here a reader can leave a
shortcut that takes ordinary chunks straight from the socket's callback, and is woken only for the others.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import cast

import httptools

_CONNECT_SECONDS = 5
_UNREAD_BYTES = 1 << 16
_IDLE_SECONDS = 60
_MOST_IDLE = 256

Shortcut = Callable[[bytes], bool]
"""Returns whether it has dealt with the bytes."""


class Broken(Exception):
    """The engine can't be reached, or its reply ended early."""


class Reply(asyncio.Protocol):
    """A connection, and the reply that is arriving on it. Leaving it early closes it, which aborts the request."""

    _transport: asyncio.Transport

    def __init__(self, upstream: Upstream) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.idle_since = 0.0
        self._upstream = upstream
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread = 0
        self._complete = self._reusable = self._paused = False
        self._shortcut: Shortcut | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Reply:
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.clear()
        if self._parser and self._complete and self._reusable and len(self._upstream.idle) < _MOST_IDLE:
            self._read_on()
            self.idle_since, self._upstream.idle[self] = time.monotonic(), None
        else:
            self.abort()

    async def ask(self, head: bytes, body: bytes) -> None:
        self.status, self.headers, self._complete = 0, {}, False
        self._transport.writelines((head, body))
        while not self.status:
            await self._more()

    async def some(self, shortcut: Shortcut | None = None) -> bytes:
        """The next bytes of the body that `shortcut` didn't take. Empty at its end."""
        while not self._parts and not self._complete:
            self._shortcut = shortcut
            await self._more()
        data = b"".join(self._parts)
        self._parts.clear()
        self._read_on()
        return data

    async def read(self) -> bytes:
        parts = []
        while part := await self.some():
            parts.append(part)
        return b"".join(parts)

    @property
    def closing(self) -> bool:
        return self._transport.is_closing()

    def abort(self) -> None:
        self._transport.abort()

    async def _more(self) -> None:
        if self._parser is None:
            raise Broken
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = self._shortcut = None

    def _wake(self) -> None:
        self._shortcut = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _read_on(self) -> None:
        self._unread = 0
        if self._paused and not self.closing:
            self._paused = False
            self._transport.resume_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._upstream.connections.add(self)

    def connection_lost(self, _: Exception | None) -> None:
        self._parser = None
        self._upstream.connections.discard(self)
        self._upstream.idle.pop(self, None)
        self._wake()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)  # type: ignore[union-attr]
        except httptools.HttpParserError:
            self.abort()
            return
        if self._shortcut and not self._complete:
            parts = self._parts
            if not parts or self._shortcut(b"".join(parts)):
                parts.clear()
                return
        self._unread += len(data)
        if self._unread > _UNREAD_BYTES and self._waiter is None and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status, self._reusable = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = True


class Upstream:
    def __init__(self, address: str) -> None:
        self.connections: set[Reply] = set()
        self.idle: dict[Reply, None] = {}
        self._address = address
        self._closed = False

    async def request(self, method: str, path: str, headers: Mapping[str, str], body: bytes = b"") -> Reply:
        """Returns once the reply's headers have come. Nothing that a client wrote may be in `path` or `headers`."""
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{method} {path} HTTP/1.1\r\nHost: {self._address}\r\n{fields}Content-Length: {len(body)}\r\n\r\n"
        reply = self._reused() or await self._connect()
        try:
            await reply.ask(head.encode(), body)
        except BaseException:
            reply.abort()
            raise
        return reply

    def close(self) -> None:
        self._closed = True
        for reply in [*self.connections]:
            reply.abort()

    def _reused(self) -> Reply | None:
        while self.idle:
            reply, _ = self.idle.popitem()
            if not reply.closing and time.monotonic() - reply.idle_since < _IDLE_SECONDS:
                return reply
            reply.abort()
        return None

    async def _connect(self) -> Reply:
        host, _, port = self._address.rpartition(":")
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                loop = asyncio.get_running_loop()
                _, reply = await loop.create_connection(lambda: Reply(self), host.strip("[]"), int(port))
        except OSError:
            raise Broken from None
        if self._closed or reply.closing:
            reply.abort()
            raise Broken
        return reply
