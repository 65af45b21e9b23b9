"""The servers of the router's benchmark, each a process. One prints its ports, and ends on a line of input."""

import asyncio
import itertools
import json
import statistics
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import orjson
import uvloop
from aiohttp import web

from oarlock.simulator.serving.timing import BUILT_IN
from oarlock_workers.adapters import Catalog
from oarlock_workers.engine import ledger, protocol
from oarlock_workers.engine.load import EngineLoad
from oarlock_workers.engine.sidecar import Sidecar
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import KeyRing, listening, prepare_process
from oarlock_workers.router.fleet import Fleet
from oarlock_workers.router.names import Limits, Names
from oarlock_workers.router.server import Router
from oarlock_workers.router.settings import Settings
from oarlock_workers.storage import Location
from tests.engine.language import Speaker
from tests.engine.shapes import Shapes
from tests.engine.stand_in import MODEL
from tests.router.rig import rig_in, until

IDENTITY = protocol.EngineIdentity(pool="decode", model=MODEL, revision="r1")


async def serve(**ports):
    print(json.dumps(ports), flush=True)
    await asyncio.to_thread(sys.stdin.readline)


async def router(folder, engines, catalog):
    async def discover():
        return set(engines)

    fleet = Fleet(discover, KeyRing(folder / "tokens"))
    names = Names(Catalog(Location(str(folder / "catalog"))), Limits()) if catalog else None
    server = Router(Settings(MODEL, catalog), KeyRing(folder / "keys"), fleet, names)
    async with server.serving("127.0.0.1", 0, 0) as (port, _):
        await until(lambda: len(fleet.ready) == len(engines))
        await serve(address=f"127.0.0.1:{port}")


async def sidecar(folder, engine):
    server = Sidecar(IDENTITY, vllm := Vllm(f"http://{engine}"), None, KeyRing(folder / "tokens"), 3600)
    async with listening(server.app(), "127.0.0.1", 0) as port:
        watching = asyncio.create_task(server.watch_engine())
        await until(lambda: server._healthy)
        await serve(address=f"127.0.0.1:{port}")
        watching.cancel()
    await vllm.close()


async def stand_ins(folder, count, profile, speed, chunk_tokens, adapters):
    """The peer can't load adapters, so every engine has them all under their names. Oarlock loads its own."""
    async with rig_in(folder) as rig:
        setting = {"timing": BUILT_IN[profile], "speed": speed, "chunk_tokens": chunk_tokens}
        pods = [await rig.engine(stand_in=setting) for _ in range(count)]
        for index in range(adapters):
            rig.publish(f"a{index}", index)
            for pod in pods:
                pod.vllm.adapters[f"a{index}"] = folder / "peft" / str(index) / "adapter_model.safetensors"
        await serve(sidecars=[pod.address for pod in pods], engines=[f"127.0.0.1:{pod.vllm.port}" for pod in pods])
        batchers, late = [pod.vllm.batcher for pod in pods], [each for pod in pods for each in pod.vllm.lateness]
        cached = sum(each.cached_tokens for each in batchers) / sum(each.prompt_tokens for each in batchers)
        print(json.dumps({"cached_share": cached, "late_p99_s": statistics.quantiles(late, n=100)[-1] * speed}))


class Emitter:
    """An engine and sidecar that cost almost nothing: it writes prepared chunks, each in a write of its own."""

    def __init__(self, writes_per_second, chunks_per_write, once_open):
        self._once_open = once_open
        self._rate, self._chunks = writes_per_second, chunks_per_write
        self._streams, self._prepared = {}, {}

    def app(self):
        app = web.Application(client_max_size=1 << 20)
        app.add_routes([web.get(protocol.STATE_PATH, self._state), web.get(ledger.PATH, ledger.Ledger().stream)])
        app.add_routes([web.post(protocol.CHAT, self._answer), web.get("/{_:health|metrics}", self._health)])
        return app

    async def emit(self):
        due = time.monotonic()
        while True:
            streams = [*self._streams.items()]
            if len(streams) < self._once_open:
                await asyncio.sleep(0.02)
                continue
            for start in range(0, len(streams), batch := max(self._rate // 1000, 1)):
                for transport, frame in streams[start : start + batch]:
                    if not transport.is_closing():
                        transport.write(frame)
                due = max(due + batch / self._rate, time.monotonic() - 0.005)
                await asyncio.sleep(due - time.monotonic())

    async def _health(self, _):
        return web.Response()

    async def _state(self, request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            load = EngineLoad(running=len(self._streams))
            state = protocol.EngineState(**IDENTITY.model_dump(), ready=True, adapters=(), load=load)
            await response.write(state.model_dump_json().encode() + b"\n")
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)

    async def _answer(self, request):
        body = orjson.loads(await request.read())
        kind = (len(body["messages"][0]["content"]) // 4, bool(body.get("return_token_ids")))
        opening, token = self._prepared.get(kind) or self._prepared.setdefault(kind, _prepare(body, kind[0]))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        if body.get("max_tokens") == 1:
            await response.write_eof(opening + token + b"data: [DONE]\n\n")
            return response
        await response.write(opening)
        self._streams[transport := request.transport] = (b"%x\r\n%b\r\n" % (len(token), token)) * self._chunks
        try:
            await asyncio.Future()
        finally:
            del self._streams[transport]


def _prepare(body, prompt_tokens):
    ids = b"".join(each.to_bytes(4, "little") for each in itertools.islice(itertools.count(10_000), prompt_tokens))
    shapes, speaker = Shapes(body, ids, 0), Speaker(ids, b"", {"max_tokens": 2})
    speaker.say(1)
    return shapes.opening(1), shapes.chunk(0, speaker, ids[:4], " word")


async def emitter(folder, count, **pace):
    source = Emitter(**pace)
    async with AsyncExitStack() as stack:
        ports = [await stack.enter_async_context(listening(source.app(), "127.0.0.1", 0)) for _ in range(count)]
        stack.callback(asyncio.create_task(source.emit()).cancel)
        await serve(engines=[f"127.0.0.1:{port}" for port in ports])


if __name__ == "__main__":
    prepare_process()
    role = {each.__name__: each for each in (router, sidecar, stand_ins, emitter)}[sys.argv[1]]
    uvloop.run(role(Path(sys.argv[2]), **json.loads(sys.argv[3])))
