"""A real router, real sidecars and a real catalog on loopback, in front of stand-in engines."""

import asyncio
import copy
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from prometheus_client import REGISTRY

from oarlock_workers.adapters import Catalog, CatalogInfo
from oarlock_workers.engine import shelf
from oarlock_workers.engine.protocol import CHAT, EngineIdentity
from oarlock_workers.engine.sidecar import Sidecar
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import KeyRing, listening
from oarlock_workers.router import names
from oarlock_workers.router.fleet import Fleet
from oarlock_workers.router.server import Router
from oarlock_workers.router.settings import Settings
from oarlock_workers.router.transcript import text_of
from oarlock_workers.storage import Location
from tests.adapters.catalogs import Spied
from tests.adapters.folders import BASE, MODULES, peft_folder
from tests.engine.language import words
from tests.engine.stand_in import MODEL, StandIn

KEY = "a-key"
PROMPT = "a secret question"


async def until(check, timeout=60):
    deadline = time.monotonic() + timeout
    while not (await result if asyncio.iscoroutine(result := check()) else result):
        assert time.monotonic() < deadline, f"not within {timeout} s"
        await asyncio.sleep(0.01)


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"oarlock_router_{name}", labels) or 0


def expected(weights=b"", prompt=PROMPT, count=4):
    return "".join(words(prompt, weights, count))


@dataclass
class Pod:
    vllm: StandIn
    sidecar: Sidecar
    address: str
    folder: Path
    stack: AsyncExitStack


@dataclass
class Reply:
    status: int
    headers: dict
    documents: list
    done: bool

    @classmethod
    async def of(cls, response, start=b""):
        data = start + await response.content.read()
        if response.content_type != "text/event-stream":
            return cls(response.status, response.headers, [json.loads(data)], True)
        events = [event.removeprefix(b"data: ") for event in data.split(b"\n\n")[:-1]]
        documents = [json.loads(event) for event in events if event != b"[DONE]"]
        return cls(response.status, response.headers, documents, events[-1] == b"[DONE]")

    @property
    def text(self):
        choices = [choice for document in self.documents for choice in document.get("choices", ())]
        return "".join(each["message"]["content"] if "message" in each else text_of(each) for each in choices)

    @property
    def error(self):
        return self.documents[-1].get("error")


class Rig:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.fabric, self.listed = {}, set()
        for secret, value in (("keys", KEY), ("tokens", "a-token")):
            (folder / secret).mkdir()
            (folder / secret / "first").write_text(value + "\n")
        self.storage = Spied(str(folder / "catalog"))
        self.catalog = Catalog(Location(str(folder / "catalog")))
        self.catalog.initialize(CatalogInfo(base_model=BASE, modules=MODULES))

    def publish(self, name, seed):
        """Returns the digest, and the weights that decide the stand-in's text."""
        folder = peft_folder(self.folder / "peft" / str(seed), seed)
        return self.catalog.publish(name, folder).revision, (folder / "adapter_model.safetensors").read_bytes()

    async def engine(self, pool="decode", limits=None, tokens="tokens", stand_in=None, stuck_seconds=600, **identity):
        """`stand_in` holds the stand-in's arguments, such as its timing."""
        stack = await self._stack.enter_async_context(AsyncExitStack())
        stand_in = await StandIn(self.fabric, **stand_in or {}).start()
        stack.push_async_callback(stand_in.kill)
        vllm = Vllm(f"http://127.0.0.1:{stand_in.port}")
        stack.push_async_callback(vllm.close)
        folder = self.folder / f"adapters-{stand_in.port}"
        sidecar = Sidecar(
            EngineIdentity(**{"pool": pool, "model": MODEL, "revision": "r1", "catalog": "here"} | identity),
            vllm,
            shelf.Shelf(Catalog(self.storage), vllm, folder, limits or shelf.Limits()),
            KeyRing(self.folder / tokens),
            stuck_seconds,
        )
        address = f"127.0.0.1:{await stack.enter_async_context(listening(sidecar.app(), '127.0.0.1', 0, 0.01))}"
        stack.callback(asyncio.create_task(sidecar.watch_engine()).cancel)
        self.listed.add(address)
        return Pod(stand_in, sidecar, address, folder, stack)

    async def start(self, engines=None, limits=None, silence_seconds=60, balancer=None, **settings):
        """Starts the router, and waits until it has `engines` engines; by default, all."""
        self.fleet = Fleet(self._discover, KeyRing(self.folder / "tokens"), silence_seconds, balancer)
        resolver = names.Names(Catalog(self.storage), limits or names.Limits(fresh_seconds=0, patience_seconds=60))
        self.router = Router(
            Settings(MODEL, "here", **{"retry_seconds": 0.01} | settings),
            KeyRing(self.folder / "keys"),
            self.fleet,
            resolver,
        )
        self.stop = asyncio.Event()
        ports = asyncio.get_running_loop().create_future()

        async def serve():
            async with self.router.serving("127.0.0.1", 0, 0) as both:
                ports.set_result(both)
                await self.stop.wait()

        serving = asyncio.create_task(serve())
        self._stack.push_async_callback(lambda: serving)
        self._stack.callback(self.stop.set)
        self.url, self.admin_url = (f"http://127.0.0.1:{port}" for port in await ports)
        session = aiohttp.ClientSession(
            self.url, headers={"Authorization": f"Bearer {KEY}"}, connector=aiohttp.TCPConnector(limit=0)
        )
        self.http = await self._stack.enter_async_context(session)
        await until(lambda: len(self.fleet.ready) == (len(self.listed) if engines is None else engines))

    async def another_router(self, **arguments):
        """In front of the same engines."""
        other = copy.copy(self)
        await other.start(**arguments)
        return other

    def send(self, path=CHAT, headers=None, prompt=PROMPT, **fields):
        text = {"messages": [{"role": "user", "content": prompt}]} if path == CHAT else {"prompt": prompt}
        return self.http.post(path, json={"model": MODEL, "max_tokens": 4} | text | fields, headers=headers)

    async def ask(self, *arguments, **fields):
        async with self.send(*arguments, **fields) as response:
            return await Reply.of(response)

    async def _discover(self):
        if self.listed is None:
            raise OSError("DNS is down")
        return set(self.listed)


@asynccontextmanager
async def rig_in(folder):
    async with AsyncExitStack() as stack:
        yield Rig(folder, stack)
