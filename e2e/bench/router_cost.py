"""What a router itself costs: CPU for each chunk, time for each request, and memory for each open stream."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import orjson

from e2e.bench.router_rig import headers, ours, peer, quantile
from oarlock_workers.engine.protocol import CHAT
from oarlock_workers.router.upstream import Upstream
from tests.engine.stand_in import MODEL
from tests.router.rig import KEY, until

OURS, THEIRS, SIDECAR = "oarlock", "vllm-router", "oarlock's sidecar"
_ENGINES = 8
_RELAYED_STREAMS = 400
_CHUNKS_PER_SECOND = 10_000
_ROUNDS = 3
_HELD_CHUNKS = 120


def body(prompt_bytes, index, **fields):
    messages = [{"role": "user", "content": f"{index:08} ".ljust(prompt_bytes, "x")}]
    return orjson.dumps({"model": MODEL, "messages": messages, "stream": True} | fields)


@asynccontextmanager
async def contenders(writes_per_second, chunks_per_write, once_open):
    """The peer runs round robin, its cheapest policy."""
    pace = {"writes_per_second": writes_per_second, "chunks_per_write": chunks_per_write, "once_open": once_open}
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for secret in ("keys", "tokens"):
            (folder / secret).mkdir()
            (folder / secret / "key").write_text(KEY)
        engines = (await stack.enter_async_context(ours("emitter", folder, count=_ENGINES, **pace))).told["engines"]
        starts = {
            OURS: ours("router", folder, engines=engines, catalog=None),
            THEIRS: peer(folder, engines, ["--policy", "round_robin"]),
            SIDECAR: ours("sidecar", folder, engine=engines[0]),
        }
        yield engines[0], {name: await stack.enter_async_context(start) for name, start in starts.items()}


@asynccontextmanager
async def streaming(address, count, prompt_bytes):
    """Yields the number of chunks that each stream has had."""
    upstream, chunks, readers = Upstream(address), [0] * count, []

    async def read(index, reply):
        def take(data):
            chunks[index] += data.count(b"\n\n")
            return True

        while data := await reply.some(take):
            take(data)

    async def open_some(indexes):
        for index in indexes:
            reply = await upstream.request("POST", CHAT, headers(), body(prompt_bytes, index))
            assert reply.status == 200, await reply.read()
            readers.append(asyncio.create_task(read(index, reply)))

    await asyncio.gather(*(open_some(range(first, count, 32)) for first in range(32)))
    try:
        yield chunks
        assert not any(reader.done() for reader in readers), "a stream ended"
    finally:
        for reader in readers:
            reader.cancel()
        upstream.close()


async def chunk_rates(servers, seconds):
    """The contenders take turns, so that a change in the machine's speed meets all of them."""
    relayed, spent = dict.fromkeys(servers, 0), dict.fromkeys(servers, 0)
    for _ in range(_ROUNDS):
        for name, server in servers.items():
            async with streaming(server.address, _RELAYED_STREAMS, 100) as chunks:
                await until(lambda: min(chunks) > 1)
                before, cpu = sum(chunks), server.cpu_seconds()
                await asyncio.sleep(seconds / _ROUNDS)
                relayed[name] += sum(chunks) - before
                spent[name] += server.cpu_seconds() - cpu
    return {name: round(relayed[name] / spent[name]) for name in servers}


async def added_latency(engine, servers, prompt_bytes, trials):
    """To the first chunk, one request at a time, over the same quantile of asking the engine directly."""
    upstreams = {None: Upstream(engine)} | {name: Upstream(server.address) for name, server in servers.items()}
    times = {name: [] for name in upstreams}
    for trial in range(trials):
        data = body(prompt_bytes, trial, max_tokens=1)
        for name, upstream in upstreams.items():
            start = time.perf_counter()
            with await upstream.request("POST", CHAT, headers(), data) as reply:
                assert (await reply.some()).startswith(b"data: {")
                times[name].append(1000 * (time.perf_counter() - start))
                await reply.read()
    for upstream in upstreams.values():
        upstream.close()
    shares = {"p50": 0.5, "p99": 0.99}
    return {
        name: {at: round(quantile(times[name], q) - quantile(times[None], q), 2) for at, q in shares.items()}
        for name in servers
    }


async def peak_megabytes(server, streams):
    async with streaming(server.address, streams, 4096) as chunks:
        start = max(chunks)
        await until(lambda: min(chunks) >= start + _HELD_CHUNKS, timeout=120)
    status = Path(f"/proc/{server.process.pid}/status").read_text()  # noqa: ASYNC240
    return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)


async def measure(options):
    async with contenders(_CHUNKS_PER_SECOND, 1, _RELAYED_STREAMS) as (engine, servers):
        sizes = {"small": 100, "100kb": 100_000}
        added = {name: await added_latency(engine, servers, size, options.trials) for name, size in sizes.items()}
        rates = await chunk_rates(servers, options.seconds)
    async with contenders(5000, 30, options.streams) as (_, servers):
        memory = {OURS: await peak_megabytes(servers[OURS], options.streams)}
    titles = ("chunks/CPU-s", "small p50 ms", "small p99 ms", "100 KB p50 ms", "100 KB p99 ms", "streams' MB")
    print("\n" + " " * 22 + "".join(f"{title:>16}" for title in titles))
    for name in rates:
        row = (rates[name], *added["small"][name].values(), *added["100kb"][name].values(), memory.get(name, "-"))
        print(f"{name:<22}" + "".join(f"{value:>16}" for value in row), flush=True)
    return {
        "chunks_per_core_ratio": round(rates[OURS] / rates[THEIRS], 2),
        "chunks_per_core": rates,
        "added_latency_ms": added,
        "open_streams": options.streams,
        "open_streams_mb": memory[OURS],
    }
