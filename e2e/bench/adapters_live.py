"""A short Zipf run through the real router, sidecars and catalog, with stand-in engines. It checks the simulation."""

import asyncio
import logging
import tempfile
import time
from pathlib import Path

import uvloop

from e2e.bench.adapters_zipf import ENGINES, POLICIES, Scenario, figures_of
from oarlock.simulator.serving.timing import LLAMA_8B_H200
from oarlock_workers.engine.shelf import Limits as ShelfLimits
from oarlock_workers.router.names import Limits
from oarlock_workers.router.routing import Balancer
from tests.adapters.folders import peft_folder
from tests.router.rig import Reply, rig_in

SPEED = 2
"""Engines and arrivals both run this much faster than real time."""


def play(scenario: Scenario, policy: str) -> dict[str, float]:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as scratch:
        return uvloop.run(_play(scenario, policy, Path(scratch)))


async def _play(scenario: Scenario, policy: str, folder: Path) -> dict[str, float]:
    arrivals = [*scenario.arrivals()]
    async with rig_in(folder) as rig:
        names = enumerate(dict.fromkeys(name for _, name, *_ in arrivals))
        sources = ((name, peft_folder(folder / "peft" / name, seed)) for seed, name in names)
        assert all(entry.sequence for _, entry in rig.catalog.publish_many(sources))
        stand_in = {"timing": LLAMA_8B_H200, "speed": SPEED, "chunk_tokens": 256, "adapter_slots": scenario.slots}
        # The stand-in spends the whole time of a load in the call that vLLM would make short.
        limits = ShelfLimits(adapters=scenario.room, concurrent_registrations=ShelfLimits.concurrent_fetches)
        pods = [await rig.engine(limits=limits, stand_in=stand_in) for _ in range(ENGINES)]
        for pod in pods:
            pod.vllm.load_seconds = scenario.load_seconds
        await rig.start(limits=Limits(), balancer=Balancer(POLICIES[policy]()))

        async def ask(name: str, prompt_tokens: int, answer_tokens: int) -> float:
            sent, prompt = time.monotonic(), f"{time.monotonic()}".ljust(4 * prompt_tokens)
            async with rig.send(model=name, prompt=prompt, max_tokens=answer_tokens, stream=True) as response:
                first = await response.content.readany()
                wait = time.monotonic() - sent
                assert (await Reply.of(response, first)).error is None
            return wait * SPEED

        def loads() -> int:
            return sum(len(pod.vllm.loads) for pod in pods)

        started, half, asking = time.monotonic(), len(arrivals) // 2, []
        for number, (at, *request) in enumerate(arrivals):
            await asyncio.sleep(started + at / SPEED - time.monotonic())
            if number == half:
                before = loads()
            asking.append(asyncio.create_task(ask(*request)))
        waits = await asyncio.gather(*asking)
        return figures_of(loads() - before, waits[half:])
