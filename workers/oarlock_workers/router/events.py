"""An engine's reply, cut at the ends of its events and checked for failure.

Searching the bytes for a JSON field is safe: inside generated text, its quotes would be escaped.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress

import orjson

from oarlock_workers.engine.web import Refusal
from oarlock_workers.router.upstream import Broken, Reply, Shortcut

END = b"\n\n"
DATA = b"data: "
DONE = b"data: [DONE]\n\n"
ABORTED = b'"finish_reason":"abort"'
"""What a stopping vLLM puts on an answer that it cuts short."""

_ERROR = b'data: {"error"'


def engine_failed() -> Refusal:
    return Refusal(502, "engine_failed", "the engine failed before the answer was complete")


class Events:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._rest = b""
        self._failure: Refusal | None = None
        self.done = False

    async def next(self, shortcut: Shortcut | None = None) -> bytes:
        """Whole events, up to `DONE`. A failure is raised once the events before it have been returned."""
        if self._failure:
            raise self._failure
        parts = [self._rest]
        while True:
            data = await self._reply.some(None if parts[-1] else shortcut)
            if not data:
                raise Broken
            straddles = data[:1] == parts[-1][-1:] == b"\n"
            parts.append(data)
            if straddles or END in data:
                break
        data = b"".join(parts)
        end = data.rfind(END) + len(END)
        events, self._rest = data[:end], data[end:]
        if _ERROR in events or ABORTED in events:
            return await self._up_to_failure(events)
        if events.endswith(DONE):
            self.done = True
            # The body's end keeps the connection. It is read first, as a client may leave the moment it has `DONE`.
            with suppress(Broken, TimeoutError):
                async with asyncio.timeout(1):
                    await self._reply.read()
        return events

    async def _up_to_failure(self, events: bytes) -> bytes:
        good = []
        for event in events.split(END)[:-1]:
            if event.startswith(_ERROR) or ABORTED in event:
                self._failure = engine_failed() if ABORTED in event else refusal_from(None, event.removeprefix(DATA))
                break
            good.append(event + END)
        self.done = good[-1:] == [DONE]
        return b"".join(good) or await self.next()


def refusal_from(status: int | None, body: bytes) -> Refusal:
    """An engine's error in OpenAI's shape. Inside a stream, the status is only in the body."""
    try:
        error = orjson.loads(body)["error"]
        code, message, param = error.get("code"), str(error["message"]), error.get("param")
    except (ValueError, KeyError, TypeError, AttributeError):
        code, message, param = None, f"the engine answered with status {status}", None
    status = status or (code if isinstance(code, int) and code >= 400 else 500)
    if status == 401:  # The router's token was refused, not the client's key.
        return engine_failed()
    default = "invalid_request" if status < 500 else "engine_failed"
    return Refusal(status, code if isinstance(code, str) else default, message, param)
