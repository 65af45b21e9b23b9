"""The engines that a router knows.

DNS only says where to look: the headless Service lists a pod as soon as it has an address, long before its engine is
up. What counts is each engine's own stream of its state. So an engine enters and leaves the table the moment that it
can or can't serve, whatever the operator, the API server and DNS caches are doing.
"""

from __future__ import annotations

import asyncio
import logging
import math
import socket
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from oarlock_workers.engine import ledger, protocol
from oarlock_workers.engine.protocol import EngineState
from oarlock_workers.engine.web import KeyRing
from oarlock_workers.router.admission import Admission
from oarlock_workers.router.events import engine_failed, refusal_from
from oarlock_workers.router.peers import Peers
from oarlock_workers.router.routing import Balancer, Replica
from oarlock_workers.router.upstream import Broken, Reply, Upstream

log = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[set[str]]]

_DISCOVER_SECONDS = 1.0
_RECONNECT_SECONDS = 0.25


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


class Link:
    """Connections to one sidecar, kept together so that all its requests can be ended when it falls silent."""

    def __init__(self, address: str, tokens: KeyRing, router: str) -> None:
        self.upstream = Upstream(address)
        self._tokens, self._router = tokens, router

    async def request(self, method: str, path: str, headers: Mapping[str, str], body: bytes = b"") -> Reply:
        ours = {"Authorization": f"Bearer {self._tokens.any_key()}", ledger.ROUTER_HEADER: self._router}
        return await self.upstream.request(method, path, {**headers, **ours}, body)

    async def follow(self, path: str, on_line: Callable[[bytes], None], silence_seconds: float | None) -> None:
        async with asyncio.timeout(silence_seconds) as silence:
            with await self.request("GET", path, {}) as reply:
                rest = b""
                while reply.status == 200 and (data := await reply.some()):
                    if silence_seconds:
                        silence.reschedule(asyncio.get_running_loop().time() + silence_seconds)
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        on_line(line)

    async def retire(self) -> None:
        """An engine that has left may have written answers that slow clients are still reading."""
        try:
            while len(self.upstream.connections) > len(self.upstream.idle):  # noqa: ASYNC110
                await asyncio.sleep(_RECONNECT_SECONDS)
        finally:
            self.upstream.close()


class Engine(Replica):
    """From when an engine is ready until it is not. One that comes back has lost its caches, and is another."""

    def __init__(self, address: str, link: Link, state: EngineState) -> None:
        super().__init__(address, state.pool, state.revision)
        self.address, self._link = address, link
        self._reported: set[str] = set()  # adapters
        self.update(state)

    @property
    def load(self) -> int:
        """Requests in flight, from all routers."""
        return self.requests

    def update(self, state: EngineState) -> None:
        self._reported -= state.dropped_adapters
        self._reported |= state.adapters
        self.state, self.adapters, load = state, self._reported, state.load
        self.kv_tokens, self.adapter_slots = load.kv_tokens or math.inf, load.adapter_slots or math.inf
        self.report(load.running, load.waiting, load.kv_usage)

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        """Use the reply in a `with`. Raises `Broken`."""
        return await self._link.request("POST", path, headers, body)

    async def preload(self, digest: str, *, keep: bool) -> None:
        headers = {protocol.ADAPTER_HEADER: digest} | ({protocol.KEEP_HEADER: "1"} if keep else {})
        try:
            with await self.post(protocol.LOAD_PATH, b"", headers) as reply:
                status, data = reply.status, await reply.read()
        except Broken:
            raise engine_failed() from None
        if status != 200:
            raise refusal_from(status, data)
        self.adapters = {*self.adapters, digest}

    async def follow_peers(self, on_change: Callable[[], None]) -> None:
        peers = Peers(self)

        def on_line(line: bytes) -> None:
            peers.apply(line)
            on_change()

        while True:
            with suppress(Broken, ValueError):
                await self._link.follow(ledger.PATH, on_line, None)
            peers.forget()
            await asyncio.sleep(_DISCOVER_SECONDS)


class Fleet:
    def __init__(
        self, discover: Discover, tokens: KeyRing, silence_seconds: float = 15, balancer: Balancer | None = None
    ) -> None:
        self.ready: dict[str, Engine] = {}
        self.admission = Admission(balancer or Balancer())
        self.surveyed = asyncio.Event()
        """Set once every engine that was listed at the start has been tried."""
        self._discover, self._tokens, self._silence_seconds = discover, tokens, silence_seconds
        self._router = uuid.uuid4().hex
        self._listed: set[str] = set()
        self._followed: set[str] = set()
        self._untried: set[str] = set()
        self._following_peers: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Cancelling this ends every request that is still in flight."""
        try:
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
        finally:
            self.admission.close()

    async def _follow(self, address: str, tasks: asyncio.TaskGroup) -> None:
        while address in self._listed:
            link = Link(address, self._tokens, self._router)

            def on_line(line: bytes, link: Link = link) -> None:
                self._on_report(address, link, EngineState.model_validate_json(line), tasks)

            silent = True
            try:
                with suppress(Broken, ValueError):  # Or another pod has the address by now.
                    await link.follow(protocol.STATE_PATH, on_line, self._silence_seconds)
                silent = False
            except TimeoutError:
                continue
            finally:
                self._tried(address)
                self._drop(address, "fell silent" if silent else "is gone")
                if silent:
                    link.upstream.close()
            tasks.create_task(link.retire())
            await asyncio.sleep(_RECONNECT_SECONDS)
        self._followed.remove(address)

    def _on_report(self, address: str, link: Link, state: EngineState, tasks: asyncio.TaskGroup) -> None:
        if not state.ready:
            self._drop(address, "takes no more requests")
        elif engine := self.ready.get(address):
            engine.update(state)
        else:
            log.info("engine %s is ready: %s of revision %s", address, state.pool, state.revision)
            engine = self.ready[address] = Engine(address, link, state)
            self.admission.balancer.add(engine)
            self._following_peers[address] = tasks.create_task(engine.follow_peers(self.admission.reconsider))
        self.admission.reconsider()
        self._tried(address)

    def _drop(self, address: str, why: str) -> None:
        if engine := self.ready.pop(address, None):
            log.info("engine %s %s", address, why)
            self.admission.balancer.remove(engine)
            self._following_peers.pop(address).cancel()
            self.admission.reconsider()

    def _tried(self, address: str) -> None:
        self._untried.discard(address)
        if not self._untried:
            self.surveyed.set()
