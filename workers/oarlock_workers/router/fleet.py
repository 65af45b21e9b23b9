"""The engines that a router knows.

DNS only says where to look: the headless Service lists a pod as soon as it has an address, long before its engine is
up. What counts is each engine's own stream of its state. So an engine enters and leaves the table the moment that it
can or can't serve, whatever the operator, the API server and DNS caches are doing.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

import aiohttp
from aiohttp.http import HttpProcessingError

from oarlock_workers.engine import protocol
from oarlock_workers.engine.protocol import EngineState
from oarlock_workers.engine.web import KeyRing

log = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[set[str]]]

_DISCOVER_SECONDS = 1.0
_RECONNECT_SECONDS = 0.25
_CONNECT_SECONDS = 5
_choices = itertools.count(1)


def dns(host: str, port: int) -> Discover:
    async def discover() -> set[str]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                return set()
            raise
        return {f"[{ip}]:{port}" if family == socket.AF_INET6 else f"{ip}:{port}" for family, *_, (ip, *_) in found}

    return discover


class Engine:
    """One sidecar, with connections of its own, so that all its requests can be ended when it falls silent."""

    state: EngineState

    def __init__(self, address: str, tokens: KeyRing) -> None:
        self.address = address
        self.last_chosen = 0
        self._tokens = tokens
        self._ours: Counter[str | None] = Counter()  # this router's requests, by adapter
        self._own_load = self._others_load = 0
        self._lately_used: set[str] = set()
        self._replies: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._session = aiohttp.ClientSession(
            f"http://{address}",
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @property
    def pool(self) -> str:
        return self.state.pool

    @property
    def revision(self) -> str:
        return self.state.revision

    @property
    def load(self) -> int:
        return self._own_load + self._others_load

    def holds(self, adapter: str) -> bool:
        """Or is about to: requests for an adapter that is still loading should wait there, not load it elsewhere."""
        return adapter in self.state.adapters or adapter in self._ours or adapter in self._lately_used

    def report(self, state: EngineState) -> None:
        self.state = state
        self._others_load = max(0, state.requests - self._own_load)
        self._lately_used.clear()

    @contextmanager
    def reserved(self, adapter: str | None) -> Iterator[None]:
        self.last_chosen = next(_choices)
        self._own_load += 1
        self._ours[adapter] += 1
        try:
            yield
        finally:
            self._own_load -= 1
            self._ours[adapter] -= 1
            if not self._ours[adapter]:
                del self._ours[adapter]
            if adapter:
                self._lately_used.add(adapter)

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the engine is gone")
        reply = await self._session.post(
            path, data=body, headers={**headers, **self._authorization()}, allow_redirects=False
        )
        self._replies.add(reply)
        return reply

    async def follow(self, silence_seconds: float, on_report: Callable[[Engine], None]) -> None:
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=silence_seconds)
        async with self._session.get(protocol.STATE_PATH, headers=self._authorization(), timeout=timeout) as response:
            response.raise_for_status()
            async for line in response.content:
                self.report(EngineState.model_validate_json(line))
                on_report(self)

    async def until_unused(self) -> None:
        while self._own_load:  # noqa: ASYNC110
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def close(self) -> None:
        for reply in [*self._replies]:
            reply.close()  # Closing the session alone would leave its reader waiting.
        await self._session.close()

    def _authorization(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._tokens.any_key()}"}


class Fleet:
    def __init__(self, discover: Discover, tokens: KeyRing, silence_seconds: float = 15) -> None:
        self.ready: dict[str, Engine] = {}
        self.surveyed = asyncio.Event()
        """Set once every engine that was listed at the start has been tried."""
        self._discover, self._tokens, self._silence_seconds = discover, tokens, silence_seconds
        self._listed: set[str] = set()
        self._followed: set[str] = set()
        self._untried: set[str] = set()
        self._grew = asyncio.Event()

    async def until_it_grows(self) -> None:
        await self._grew.wait()

    async def run(self) -> None:
        """Cancelling this ends every request that is still in flight."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    self._listed = await self._discover()
                except OSError as error:
                    log.warning("keeping the known engines, as looking them up failed: %s", error)
                else:
                    for address in self._listed - self._followed:
                        self._followed.add(address)
                        self._untried.add(address)
                        tasks.create_task(self._follow(address, tasks))
                    self._tried("")
                await asyncio.sleep(_DISCOVER_SECONDS)

    async def _follow(self, address: str, tasks: asyncio.TaskGroup) -> None:
        while address in self._listed:
            engine = Engine(address, self._tokens)
            silent = True
            try:
                await engine.follow(self._silence_seconds, self._on_report)
                silent = False
            except TimeoutError:
                continue
            except (aiohttp.ClientError, HttpProcessingError, ValueError):  # Or another pod has the address by now.
                silent = False
            finally:
                self._tried(address)
                if self.ready.pop(address, None):
                    log.warning("engine %s %s", address, "fell silent" if silent else "is gone")
                if silent:
                    await engine.close()
            tasks.create_task(_retire(engine))
            await asyncio.sleep(_RECONNECT_SECONDS)
        self._followed.remove(address)

    def _on_report(self, engine: Engine) -> None:
        if engine.state.ready and engine.address not in self.ready:
            log.info("engine %s is ready: %s of revision %s", engine.address, engine.pool, engine.revision)
            self.ready[engine.address] = engine
            self._grew.set()
            self._grew = asyncio.Event()
        elif not engine.state.ready and engine.address in self.ready:
            del self.ready[engine.address]
            log.info("engine %s takes no more requests", engine.address)
        self._tried(engine.address)

    def _tried(self, address: str) -> None:
        self._untried.discard(address)
        if not self._untried:
            self.surveyed.set()


async def _retire(engine: Engine) -> None:
    """An engine that has left may have written answers that slow clients are still reading."""
    try:
        await engine.until_unused()
    finally:
        await engine.close()
