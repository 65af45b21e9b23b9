"""An engine's answer on its way to the client.

A stream is relayed as bytes, cut only at the ends of events. No token is parsed, and an error event can always follow
what was sent. Searching the bytes for a JSON field is safe: inside generated text, its quotes would be escaped.
"""

from __future__ import annotations

from dataclasses import dataclass

import aiohttp
import orjson
from aiohttp import web

from oarlock_workers.engine.web import Refusal
from oarlock_workers.router import metrics
from oarlock_workers.router.calls import Call

REVISION_HEADER = "X-Oarlock-Revision"

_EVENT_END = b"\n\n"
_DONE = b"data: [DONE]\n\n"
_ERROR_EVENT = b'data: {"error"'
_ABORTED = b'"finish_reason":"abort"'  # what a stopping vLLM puts on an answer that it cuts short


def engine_failed() -> Refusal:
    return Refusal(502, "engine_failed", "the engine failed before the answer was complete")


@dataclass(slots=True)
class Answer:
    """The whole of a plain answer, or a stream up to its first event. Until here, a request can be tried again."""

    reply: aiohttp.ClientResponse
    received: bytes
    streamed: bool

    @classmethod
    async def begin(cls, reply: aiohttp.ClientResponse) -> Answer:
        streamed = reply.status == 200 and reply.content_type == "text/event-stream"
        received = await _events(reply.content, b"") if streamed else await reply.read()
        if reply.status != 200:
            raise refusal_from(reply.status, received)
        if streamed and received.startswith(_ERROR_EVENT):
            raise refusal_from(None, received.partition(_EVENT_END)[0].removeprefix(b"data: "))
        if _ABORTED in received or not received:
            raise engine_failed()
        return cls(reply, received, streamed)

    async def send(self, request: web.Request, call: Call) -> web.StreamResponse:
        headers = {"Content-Type": self.reply.headers["Content-Type"]}
        old = new = b""
        if call.adapter:
            headers[REVISION_HEADER] = call.adapter.digest
            old, new = (b'"model":"%b"' % name.encode() for name in (call.model, call.adapter.reference))
        if not self.streamed:
            response = web.Response(body=self.received.replace(old, new) if old else self.received, headers=headers)
            await response.prepare(request)
            await response.write_eof()
            return response

        # The latter header keeps an nginx ingress from holding tokens back.
        stream = web.StreamResponse(headers=headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        await stream.prepare(request)
        content, received, self.received = self.reply.content, self.received, b""
        while received and _ABORTED not in received:
            end = received.rfind(_EVENT_END) + len(_EVENT_END)
            events = received[:end]
            await stream.write(events.replace(old, new) if old else events)  # waits while the client is slow
            if events.endswith(_DONE):
                if _ERROR_EVENT in events:
                    metrics.BROKEN_STREAMS.inc()
                await stream.write_eof()
                await _events(content, b"")  # Reading to the end keeps the connection for the next request.
                return stream
            received = await _events(content, received[end:])
        metrics.BROKEN_STREAMS.inc()
        await stream.write_eof(b"data: " + engine_failed().body() + _EVENT_END)
        return stream


async def _events(content: aiohttp.StreamReader, start: bytes) -> bytes:
    """At least one whole event, perhaps with the start of another. Empty if the stream ends or breaks first."""
    parts = [start] if start else []
    try:
        while chunk := await content.readany():
            straddles = bool(parts) and chunk[:1] == parts[-1][-1:] == b"\n"
            parts.append(chunk)
            if straddles or _EVENT_END in chunk:
                return b"".join(parts)
    except aiohttp.ClientError:
        pass
    return b""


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
