"""Tells an engine that is stuck from one that is busy.

vLLM's /health stays green while its core hangs, as in a collective whose peer is gone. Its counters show whether it
takes steps, but they also stand still when it has nothing to do. So when they stand still after a request was sent, the
engine gets a one-token probe; it is stuck only if the probe goes unanswered and the counters stay where they are.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import orjson

from oarlock_workers.engine import protocol
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import Refusal

# The last one moves during a long prefill, which yields no token.
_SIGNS_OF_WORK = re.compile(rb"\nvllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage_perc)\b[^\n]*")
_SCRAPE_SECONDS = 10


class Progress:
    def __init__(
        self, vllm: Vllm, model: str, stuck_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.metrics = b""
        """vLLM's latest /metrics."""
        self._vllm, self._model, self._stuck_seconds, self._clock = vllm, model, stuck_seconds, clock
        self._signs: list[bytes] = []
        self._quiet_since: float | None = None  # None once the engine is known to have no work left
        self._probe: asyncio.Task[None] | None = None
        self._probed_at = 0.0

    @property
    def stuck(self) -> bool:
        if self._probe is None or self._probe.done() or self._quiet_since is None:
            return False
        return self._clock() - max(self._quiet_since, self._probed_at) >= self._stuck_seconds * 3 / 4

    def expect_work(self) -> None:
        if self._quiet_since is None:
            self._quiet_since = self._clock()

    async def look(self, *, busy: bool) -> None:
        """`busy` says whether any request is in flight."""
        with suppress(Refusal, aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_SCRAPE_SECONDS), await self._vllm.send("GET", "/metrics") as reply:
                self.metrics = await reply.read()
        signs = _SIGNS_OF_WORK.findall(self.metrics)
        probing = self._probe is not None and not self._probe.done()
        if signs != self._signs:
            self._signs, self._quiet_since = signs, self._clock() if busy or probing else None
        elif busy:
            self.expect_work()
        if (
            not probing
            and self._quiet_since is not None
            and self._clock() - self._quiet_since >= self._stuck_seconds / 4
        ):
            self._probe, self._probed_at = asyncio.create_task(self._ask()), self._clock()

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    async def _ask(self) -> None:
        """Any answer will do, even a broken connection: that engine is dead or restarting, not stuck."""
        probes = ((protocol.COMPLETIONS, {"prompt": "a", "max_tokens": 1}), (protocol.EMBEDDINGS, {"input": "a"}))
        with suppress(Refusal, aiohttp.ClientError):
            for path, body in probes:
                async with await self._vllm.send("POST", path, orjson.dumps({"model": self._model, **body})) as reply:
                    await reply.read()
                if reply.status == 200:
                    break
        self._quiet_since = None
