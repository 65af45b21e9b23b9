"""Time to first token on a Mooncake trace, against stand-in engines with the timings of a profile.

The engines' clock runs `speed` times faster than the wall's, and they send tokens in chunks, so that a small machine
can play a fleet. Times are reported on the engines' clock, on which a router's own delay counts `speed` times.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import orjson
import psutil

from e2e.bench.router_rig import headers, ours, peer, quantile
from oarlock.simulator.serving.timing import BUILT_IN
from oarlock_workers.engine.protocol import COMPLETIONS
from oarlock_workers.router.upstream import Broken, Upstream
from tests.engine.stand_in import MODEL

CHUNK_TOKENS = 16
_BLOCK_BYTES = 512 * 4


def _cache_aware(imbalance, threshold=0.3):
    flags = ["--balance-abs-threshold", imbalance, "--balance-rel-threshold", 1.1, "--cache-threshold", threshold]
    return ["--policy", "cache_aware", *flags]


PEER_POLICIES = {
    "cache_aware": ["--policy", "cache_aware"],
    "cache_aware/4": _cache_aware(4),
    "cache_aware/16": _cache_aware(16),
    "cache_aware/32": _cache_aware(32),
    "cache_aware/16/0.1": _cache_aware(16, 0.1),
    "cache_aware/16/0.01": _cache_aware(16, 0.01),
} | {name: ["--policy", name] for name in ("sticky_least_loaded", "consistent_hash", "power_of_two", "round_robin")}
BEST_POLICIES = ["cache_aware", "cache_aware/16", "cache_aware/4", "sticky_least_loaded"]


@dataclass
class Request:
    at: float
    body: bytes
    conversation: int
    tokens: int
    first: float | None = None
    end: float | None = None
    tokens_in_time: int = 0


def read_slice(options):
    with options.trace.open(encoding="utf-8-sig") as file:
        rows = [json.loads(line) for line in file if line.strip()][options.skip :][: options.requests]
    if len(rows) < 2 or rows[-1]["timestamp"] == rows[0]["timestamp"]:
        raise SystemExit(f"{options.trace} has too few requests after the first {options.skip}")
    return rows


def requests_of(rows, options, adapters):
    """Arrivals are squeezed until, with no cache hit, the prompts and tokens would fill `load` of the engines' time."""
    timing, start = BUILT_IN[options.profile], rows[0]["timestamp"]
    work = sum(
        timing.prefill_seconds(row["input_length"])
        + row["output_length"] * (timing.step_seconds(1, row["input_length"]) - timing.per_step)
        for row in rows
    )
    squeeze = work / (options.engines * options.load) / (rows[-1]["timestamp"] - start)
    for row in rows:
        conversation = row["hash_ids"][:2][-1]  # Most share their first block.
        popularity = [1 / rank for rank in range(1, adapters + 1)]
        model = f"a{random.Random(conversation).choices(range(adapters), popularity)[0]}" if adapters else MODEL
        blocks = (f"{random.Random(block).getrandbits(60):015x} " * (_BLOCK_BYTES // 16) for block in row["hash_ids"])
        tokens = max(row["output_length"], 1)
        body = {"model": model, "prompt": "".join(blocks)[: 4 * row["input_length"]], "max_tokens": tokens}
        yield Request((row["timestamp"] - start) * squeeze, orjson.dumps(body | {"stream": True}), conversation, tokens)


async def replay(requests, addresses, speed):
    upstreams, start = [Upstream(address) for address in addresses], time.monotonic()

    def now():
        return (time.monotonic() - start) * speed

    async def ask(request, upstream):
        session = {"X-Session-ID": str(request.conversation)}  # for the peer's sticky policies
        try:
            with await upstream.request("POST", COMPLETIONS, headers() | session, request.body) as reply:
                chunks, last = 0, b""
                while reply.status == 200 and (data := await reply.some()):
                    request.first = request.first or now()
                    chunks, last = chunks + data.count(b"data: {"), last[-32:] + data
                    if now() <= requests[-1].at:
                        request.tokens_in_time = min(1 + (chunks - 1) * CHUNK_TOKENS, request.tokens)
                request.end = now() if last.endswith(b"[DONE]\n\n") else None
        except Broken:
            pass

    async with asyncio.TaskGroup() as tasks:
        for index, request in enumerate(requests):
            await asyncio.sleep((request.at - now()) / speed)
            tasks.create_task(ask(request, upstreams[index % len(upstreams)]))
    for upstream in upstreams:
        upstream.close()


async def run(contender, rows, options, adapters):
    """`contender` is a number of Oarlock's routers, or the name of one of the peer's policies."""
    requests = list(requests_of(rows, options, adapters))
    setting = {"profile": options.profile, "speed": options.speed, "chunk_tokens": CHUNK_TOKENS, "adapters": adapters}
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = await stack.enter_async_context(ours("stand_ins", folder, count=options.engines, **setting))
        if isinstance(contender, int):
            arguments = {"engines": fleet.told["sidecars"], "catalog": "here" if adapters else None}
            routers = [await stack.enter_async_context(ours("router", folder, **arguments)) for _ in range(contender)]
        else:
            routers = [await stack.enter_async_context(peer(folder, fleet.told["engines"], PEER_POLICIES[contender]))]
        psutil.cpu_percent()
        await replay(requests, [router.address for router in routers], options.speed)
        busy = psutil.cpu_percent() / 100
    answered = [request for request in requests if request.end]
    waits = [request.first - request.at if request.end else float("inf") for request in requests]
    figures = {f"ttft_p{percent}_s": quantile(waits, percent / 100) for percent in (50, 90, 99)} | {
        "mean_latency_s": statistics.fmean(request.end - request.at for request in answered),
        "tokens_per_s": sum(request.tokens_in_time for request in requests) / requests[-1].at,
        "cached_share": fleet.told["cached_share"],
        "failed": len(requests) - len(answered),
        "host_cpu_share": busy,
        "late_p99_s": fleet.told["late_p99_s"],
    }
    return {name: round(value, 3) for name, value in figures.items()}


async def compare(options, adapters):
    rows, results = read_slice(options), {}
    print(f"\n{len(rows)} requests, {options.engines} x {options.profile}, load {options.load}, {adapters} adapters")
    ours_by_name = {"oarlock": 1, "oarlock, two routers": 2}
    for name, contender in (ours_by_name | {policy: policy for policy in options.policies}).items():
        results[name] = figures = await run(contender, rows, options, adapters)
        if len(results) == 1:
            print(" " * 22 + "".join(f"{figure:>16}" for figure in figures))
        print(f"{name:<22}" + "".join(f"{value:>16}" for value in figures.values()), flush=True)
    if not options.policies:
        return {"runs": results}
    best = min(options.policies, key=lambda policy: results[policy]["ttft_p90_s"])
    ratios = {
        prefix + figure: round(ratio, 2)
        for prefix, name in zip(("", "two_routers_"), ours_by_name, strict=True)
        for figure, ratio in (
            ("ttft_p90_speedup", results[best]["ttft_p90_s"] / results[name]["ttft_p90_s"]),
            ("throughput_ratio", results[name]["tokens_per_s"] / results[best]["tokens_per_s"]),
        )
    }
    return ratios | {"best_peer_policy": best, "runs": results}
