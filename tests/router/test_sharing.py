"""Several routers in front of the same engines, and what a router learns from an engine's reports."""

import asyncio

from oarlock.simulator.serving.timing import LLAMA_8B_H200
from oarlock_workers.router.prompts import Prompt
from tests.router.rig import until

STORY = "Once upon a time. " * 20_000


async def test_a_router_counts_the_others_requests_until_they_end(rig):
    pods = [await rig.engine(), await rig.engine()]
    await rig.start()
    for pod in pods:
        pod.vllm.pause_at = 1
    first = asyncio.create_task(rig.ask(stream=True))
    await until(lambda: any(pod.vllm.paused for pod in pods))
    other = await rig.another_router()
    await until(lambda: sum(engine.load for engine in other.fleet.ready.values()) == 1)
    second = asyncio.create_task(other.ask(stream=True))
    await until(lambda: all(pod.vllm.paused for pod in pods))
    engines = [*rig.fleet.ready.values(), *other.fleet.ready.values()]
    await until(lambda: [engine.load for engine in engines] == [1] * 4)
    for pod in pods:
        pod.vllm.resume.set()
    await asyncio.gather(first, second)
    await until(lambda: [engine.load for engine in engines] == [0] * 4)


async def test_a_router_that_has_just_started_knows_where_a_conversation_is_cached(rig):
    pods = [await rig.engine(stand_in={"timing": LLAMA_8B_H200, "speed": 100}) for _ in range(3)]
    await rig.start()
    for prompt in ("a", "b", STORY):
        await rig.ask(prompt=prompt)
    other = await rig.another_router()
    await until(lambda: any(engine.prefixes._blocks for engine in other.fleet.ready.values()))
    await other.ask(prompt=STORY + "And then?")
    assert sorted(pod.vllm.batcher.cached_tokens > 80_000 for pod in pods) == [False, False, True]
    await until(lambda: all(engine.kv_tokens == LLAMA_8B_H200.kv_tokens for engine in other.fleet.ready.values()))


async def test_only_routers_may_follow_the_ledger(rig):
    pod = await rig.engine()
    await rig.start()
    async with rig.http.get(f"http://{pod.address}/oarlock/ledger") as response:
        assert response.status == 401


def test_a_longer_conversation_has_the_prefix_of_its_start_within_one_cache_only():
    start = [{"role": "user", "content": STORY}]
    first = Prompt.of({"messages": start}, "key").prefix
    assert Prompt.of({"messages": [*start, *start]}, "key").prefix[: len(first)] == first
    assert not set(Prompt.of({"messages": start}, "another key").prefix) & set(first)


def test_an_image_counts_as_a_few_tokens_whatever_its_encoding_takes():
    image = {"type": "image_url", "image_url": {"url": "data:," + "A" * 10**6}}
    assert Prompt.of({"messages": [{"role": "user", "content": [image]}]}, "").size < 10_000
