"""Loads adapters into engines ahead of their requests: new revisions where the old one is, pinned ones everywhere."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Set
from typing import Protocol

from oarlock_workers.engine.protocol import KEEP_SECONDS
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router.traffic import Traffic

LOAD_FAILED = "adapter_failed"
"""The code of an engine's refusal that is about the revision itself: it is corrupt, or vLLM can't use it."""
_CONCURRENT_REVISIONS = 8
_MAX_PAUSE_SECONDS = 8
_PIN_LOOK_SECONDS = 0.5


class Host(Protocol):
    adapters: Set[str]

    async def preload(self, digest: str, *, keep: bool) -> None:
        """Raises `Refusal`."""


class Stocking:
    def __init__(self, hosts: Callable[[], Iterable[Host]]) -> None:
        self._hosts = hosts
        self._turns = asyncio.Semaphore(_CONCURRENT_REVISIONS)
        self._pinning: dict[Host, asyncio.Task[None]] = {}
        self._renew_at: dict[Host, dict[str, float]] = {}

    async def load_ahead(self, traffic: Traffic, digest: str) -> str | None:
        """Returns why the revision can't be loaded, if it can't. Any other obstacle is waited out."""
        pause = 0.25
        while traffic.is_loading(digest):
            async with self._turns:
                hosts = [host for host in self._hosts() if traffic.main in host.adapters]
                refusals = await asyncio.gather(*(_load(host, digest, keep=False) for host in hosts))
            failures = [each.message for each in refusals if each and each.code == LOAD_FAILED]
            if hosts and len(failures) == len(hosts):
                return failures[0]
            # One engine that is in trouble must not hold the revision back for good.
            if not any(refusals) or (pause >= _MAX_PAUSE_SECONDS and not all(refusals)):
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        return None

    async def keep_pinned(self, pinned: Callable[[], Awaitable[list[str]]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                digests, hosts = await pinned(), list(self._hosts())
                self._pinning = {host: task for host, task in self._pinning.items() if not task.done()}
                self._renew_at = {host: self._renew_at.get(host, {}) for host in hosts}
                for host, renew_at in self._renew_at.items():
                    for digest in renew_at.keys() - digests:
                        del renew_at[digest]
                    if digests and host not in self._pinning:
                        self._pinning[host] = tasks.create_task(_pin(host, digests, renew_at))
                await asyncio.sleep(_PIN_LOOK_SECONDS)


async def _pin(host: Host, digests: list[str], renew_at: dict[str, float]) -> None:
    """One at a time, so that requests' own cold loads find a free turn. A restarted engine is a new host."""
    for digest in digests:
        if time.monotonic() >= renew_at.get(digest, -math.inf):
            refusal = await _load(host, digest, keep=True)
            retry = refusal and refusal.code != LOAD_FAILED
            renew_at[digest] = time.monotonic() + (_MAX_PAUSE_SECONDS if retry else KEEP_SECONDS / 3)


async def _load(host: Host, digest: str, *, keep: bool) -> Refusal | None:
    try:
        await host.preload(digest, keep=keep)
    except Refusal as refusal:
        return refusal
    return None
