"""The client's end of a stream. Events pass as bytes, and a packed copy is kept in case it has to be resumed."""

from __future__ import annotations

import asyncio
import re
import zlib
from collections.abc import Iterator
from typing import cast

from aiohttp import HttpVersion11, web

from oarlock_workers.router.calls import Call
from oarlock_workers.router.events import END

REVISION_HEADER = "X-Oarlock-Revision"
MAX_TAPE_BYTES = 8 << 20

_ORDINARY = b'"finish_reason":null'
_hide_token_ids = re.compile(rb'token_ids":\[[^\]]*+\]').sub
_PACK_BYTES = 16 << 10


def renaming(call: Call) -> tuple[bytes, bytes] | None:
    """Engines know an adapter by its digest; clients, by its name and revision."""
    if call.adapter is None:
        return None
    return b'"model":"%b"' % call.model.encode(), b'"model":"%b"' % call.adapter.reference.encode()


def headers_for(call: Call, content_type: str) -> dict[str, str]:
    return {"Content-Type": content_type} | ({REVISION_HEADER: call.adapter.digest} if call.adapter else {})


class Outlet:
    def __init__(self, request: web.Request, call: Call, stall_seconds: float) -> None:
        headers = headers_for(call, "text/event-stream; charset=utf-8")
        # The latter keeps an nginx ingress from holding tokens back.
        self.response = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self.events = 0
        self.was_slow = False
        self._request, self._stall_seconds = request, stall_seconds
        self._protocol, self._transport = request.protocol, cast(asyncio.Transport, request.transport)
        self._chunked = request.version >= HttpVersion11
        if not self._chunked:
            self.response.force_close()
        self._hides_token_ids, self._renaming = call.hides_token_ids, renaming(call)
        self._first = b""  # It has the prompt's ids, which are slow to pack.
        self._packed: list[bytes] = []
        self._packed_bytes = 0
        self._loose = bytearray()

    @property
    def recorded(self) -> bool:
        return self._packed_bytes <= MAX_TAPE_BYTES

    def tape(self) -> Iterator[bytes]:
        """All that was sent, as the engine wrote it."""
        yield self._first
        yield from map(zlib.decompress, self._packed)
        yield bytes(self._loose)

    async def open(self, events: bytes) -> None:
        self._first, self.events = events, events.count(END)
        await self.response.prepare(self._request)
        await self._send(events)

    async def send(self, events: bytes) -> None:
        """Waits while the client is slow, and drops one that has stopped reading."""
        self._record(events, events.count(END))
        await self._send(events)

    def shortcut(self, events: bytes) -> bool:
        """Sends whole events that are only tokens, if the client keeps up. This runs for every token."""
        count = events.count(END)
        if events.count(_ORDINARY) != count or events[-2:] != END or self._protocol.writing_paused:
            return False
        if self._transport.is_closing():
            return False
        self._record(events, count)
        self._write(events)
        return True

    async def _send(self, events: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError
        self._write(events)
        if self._protocol.writing_paused:
            self.was_slow = True
            try:
                async with asyncio.timeout(self._stall_seconds):
                    await self._request.writer.drain()
            except TimeoutError:
                self._transport.abort()
                raise ConnectionResetError from None

    def _write(self, events: bytes) -> None:
        if self._hides_token_ids:
            events = _hide_token_ids(b'token_ids":null', events)
        if self._renaming:
            events = events.replace(*self._renaming)
        self._transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)

    def _record(self, events: bytes, count: int) -> None:
        self.events += count
        self._loose += events
        if len(self._loose) > _PACK_BYTES:
            if self.recorded:
                self._packed.append(zlib.compress(self._loose, 1))
                self._packed_bytes += len(self._packed[-1])
            self._loose.clear()
