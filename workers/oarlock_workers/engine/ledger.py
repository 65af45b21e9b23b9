"""Lets each router see what the others have sent to this engine.

A router puts a note on each request, which is passed on unread: sizes and hashes, never text. Followers get a line of
JSON for each event: `[BEGUN, number, note]`, `[FIRST_TOKEN, number]`, `[ENDED, number]`. A new follower first gets
`[PAST, 0, note]` for recent requests, so a router that has just started knows what the prefix cache holds.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import orjson
from aiohttp import web

PATH = "/oarlock/ledger"
NOTE_HEADER = "X-Oarlock-Note"
ROUTER_HEADER = "X-Oarlock-Router"
"""A router isn't told of its own requests."""
PAST, BEGUN, FIRST_TOKEN, ENDED = range(4)

_PAST_BYTES = 256 << 10
_MOST_UNSENT = 1 << 14
_ON_FIRST_TOKEN = web.RequestKey[Callable[[], None] | None]("on_first_token")


def first_token(request: web.Request) -> None:
    """Only the first call for a request counts."""
    if tell := request.get(_ON_FIRST_TOKEN):
        request[_ON_FIRST_TOKEN] = None
        tell()


@dataclass(slots=True)
class _Entry:
    router: str
    note: str
    answering: bool = False


class Ledger:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._open: dict[int, _Entry] = {}
        self._past: deque[str] = deque()
        self._past_bytes = 0
        self._followers: dict[asyncio.Queue[bytes], str] = {}

    def forget_past(self) -> None:
        self._past.clear()
        self._past_bytes = 0

    @contextmanager
    def entry(self, request: web.Request) -> Iterator[None]:
        if (note := request.headers.get(NOTE_HEADER)) is None:
            yield
            return
        number = next(self._numbers)
        entry = self._open[number] = _Entry(request.headers.get(ROUTER_HEADER, ""), note)

        def answering() -> None:
            entry.answering = True
            self._tell(entry, FIRST_TOKEN, number)

        request[_ON_FIRST_TOKEN] = answering
        self._tell(entry, BEGUN, number, note)
        try:
            yield
        finally:
            del self._open[number]
            self._tell(entry, ENDED, number)
            self._past.append(note)
            self._past_bytes += len(note)
            while self._past_bytes > _PAST_BYTES:
                self._past_bytes -= len(self._past.popleft())

    async def stream(self, request: web.Request) -> web.StreamResponse:
        router, unsent = request.headers.get(ROUTER_HEADER, ""), asyncio.Queue[bytes](_MOST_UNSENT)
        lines = [_line(PAST, 0, note) for note in self._past]
        for number, entry in self._open.items():
            if entry.router != router:
                lines += [_line(BEGUN, number, entry.note), _line(FIRST_TOKEN, number) * entry.answering]
        self._followers[unsent] = router
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                while unsent in self._followers:
                    await response.write(b"".join(lines))
                    lines = [await unsent.get(), *(unsent.get_nowait() for _ in range(unsent.qsize()))]
        finally:
            self._followers.pop(unsent, None)
        return response

    def _tell(self, entry: _Entry, *event: int | str) -> None:
        for unsent, router in [*self._followers.items()]:
            if unsent.full():
                del self._followers[unsent]  # It starts afresh when it connects again.
            elif router != entry.router:
                unsent.put_nowait(_line(*event))


def _line(*event: int | str) -> bytes:
    return orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE)
