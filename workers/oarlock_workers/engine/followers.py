"""The sidecars of a replica's other nodes.

vLLM's worker on each node reads an adapter from the same path on its own disk, so the leader has every follower fetch
it first. A follower that is told to stop also keeps its worker alive until the leader has drained.
"""

from __future__ import annotations

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from oarlock_workers.adapters import AdapterError, Catalog
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import KeyRing, Refusal, openai_errors
from oarlock_workers.storage import StorageError

_COPY_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=10)


class SpreadVllm(Vllm):
    """The leader's vLLM, in a replica of several nodes."""

    def __init__(self, url: str, followers: list[str], tokens: KeyRing) -> None:
        super().__init__(url)
        self._followers, self._tokens = followers, tokens
        self._peers = aiohttp.ClientSession(timeout=_COPY_TIMEOUT)

    async def close(self) -> None:
        await self._peers.close()
        await super().close()

    async def load(self, name: str, folder: Path) -> None:
        await asyncio.gather(*(self._tell(follower, "PUT", name) for follower in self._followers))
        await super().load(name, folder)

    async def unload(self, name: str) -> None:
        await super().unload(name)
        await asyncio.gather(*(self._tell(follower, "DELETE", name) for follower in self._followers))

    async def _tell(self, follower: str, method: str, digest: str) -> None:
        url, headers = (
            f"http://{follower}/oarlock/copies/{digest}",
            {"Authorization": f"Bearer {self._tokens.any_key()}"},
        )
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._peers.request(method, url, headers=headers) as reply:
                if reply.status == 200:
                    return
        raise Refusal(503, "engine_unavailable", "a node of the engine can't fetch or drop the adapter")


class Follower:
    def __init__(self, leader: str, catalog: Catalog | None, folder: Path, tokens: KeyRing) -> None:
        self._leader, self._catalog, self._folder, self._tokens = leader, catalog, folder, tokens
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=5))

    def app(self) -> web.Application:
        app = web.Application(middlewares=[openai_errors])
        copy = "/oarlock/copies/{digest:[0-9a-f]{64}}"
        app.add_routes(
            [
                web.put(copy, self._fetch),
                web.delete(copy, self._drop),
                web.get("/health", self._as_the_leader_says),
                web.get("/drained", self._as_the_leader_says),
            ]
        )
        return app

    async def drain(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ask_leader("/drained"), seconds)

    async def close(self) -> None:
        await self._session.close()

    async def _as_the_leader_says(self, request: web.Request) -> web.Response:
        return web.Response(status=await self._ask_leader(request.path))

    async def _ask_leader(self, path: str) -> int:
        try:
            async with self._session.get(f"http://{self._leader}{path}") as reply:
                return reply.status
        except aiohttp.ClientError:
            return 200 if path == "/drained" else 503

    async def _fetch(self, request: web.Request) -> web.Response:
        self._tokens.identify(request)
        digest = request.match_info["digest"]
        if self._catalog is None:
            raise Refusal(404, "model_not_found", "the engine has no catalog")
        if not (self._folder / digest).is_dir():
            try:
                await asyncio.to_thread(self._catalog.download, digest, self._folder / digest)
            except (AdapterError, StorageError, OSError) as error:
                raise Refusal(503, "catalog_unavailable", str(error)) from None
        return web.Response()

    async def _drop(self, request: web.Request) -> web.Response:
        self._tokens.identify(request)
        folder = self._folder / request.match_info["digest"]
        if folder.is_dir():
            doomed = folder.rename(folder.with_name(f".dropped-{folder.name}"))
            await asyncio.to_thread(shutil.rmtree, doomed, ignore_errors=True)
        return web.Response()
