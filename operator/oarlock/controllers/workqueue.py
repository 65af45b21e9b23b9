"""Runs work for keys: never twice at once for one key, once for any number of wake-ups, with backoff on failure."""

import asyncio
import random
from collections.abc import Awaitable, Callable

_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 30.0


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._running: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}
        self.accepts: Callable[[str], bool] = lambda _: True

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: str, after: float = 0) -> None:
        """Of several delayed wake-ups only the earliest is kept: the work asks again for what it still needs."""
        if after > 0:
            self._add_later(key, after)
        elif key not in self._wanted and self.accepts(key):
            self._wanted.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    async def run(self, work: Callable[[str], Awaitable[None]], workers: int) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(self._serve(work))

    async def _serve(self, work: Callable[[str], Awaitable[None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._running.add(key)
            try:
                await work(key)
                self._failures.pop(key, None)
            except Exception:
                failures = self._failures[key] = min(self._failures.get(key, 0) + 1, 20)
                delay = min(_FIRST_BACKOFF_SECONDS * 2**failures, _MAX_BACKOFF_SECONDS)
                self._add_later(key, delay * random.uniform(0.5, 1))
            self._running.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            # Work that never waits would otherwise hold up the watches and the lease.
            await asyncio.sleep(0)

    def _add_later(self, key: str, delay: float) -> None:
        loop = asyncio.get_running_loop()
        if timer := self._timers.get(key):
            if timer.when() <= loop.time() + delay:
                return
            timer.cancel()
        # uvloop turns a delay under a millisecond into a handle that has no time.
        self._timers[key] = loop.call_later(max(delay, 0.002), self._fire, key)

    def _fire(self, key: str) -> None:
        del self._timers[key]
        if not self.accepts(key):
            self._failures.pop(key, None)
        self.add(key)
