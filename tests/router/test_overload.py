import asyncio
import gzip
import json

import pytest

from oarlock_workers.engine.protocol import CHAT, COMPLETIONS, MAX_BODY_BYTES
from oarlock_workers.router.routing import Balancer, choose
from tests.router.rig import KEY, Reply, expected, metric, until

OTHER = {"Authorization": "Bearer other"}


def one_at_a_time(replicas, demand, now, plan):
    route = choose(replicas, demand, now, plan)
    if route:
        route.wait = 600 * route.decode.requests
    return route


@pytest.fixture
async def pod(rig):
    (rig.folder / "keys" / "second").write_text("other")
    pod = await rig.engine()
    pod.vllm.pause_at = 0
    return pod


async def waiting(rig, count, **fields):
    tasks = []
    for _ in range(count):
        before = metric("offered_prompt_tokens_count")
        tasks.append(asyncio.create_task(rig.ask(**fields)))
        await until(lambda before=before: metric("offered_prompt_tokens_count") > before)
    return tasks


async def test_a_key_that_floods_the_queue_gets_the_429s_and_another_key_is_served_early(rig, pod):
    await rig.start(balancer=Balancer(one_at_a_time))
    rig.fleet.admission.max_waiting = 5
    refused = metric("refused_total")
    flood = await waiting(rig, 8, prompt="flood")
    (quiet,) = await waiting(rig, 1, prompt="quiet", headers=OTHER)
    await until(lambda: sum(task.done() for task in flood) == 3)
    async with rig.http.get(f"{rig.admin_url}/metrics") as response:
        assert "oarlock_router_requests_queued 5.0" in await response.text()
    pod.vllm.resume.set()
    replies = await asyncio.gather(*flood, quiet)
    assert [reply.status for reply in replies] == [200] * 5 + [429] * 3 + [200]
    assert (int(replies[5].headers["Retry-After"]) >= 1, replies[5].error["type"]) == (True, "rate_limit_error")
    assert [request["messages"][0]["content"] for request in pod.vllm.requests].index("quiet") == 1
    assert metric("refused_total") == refused + 3


async def test_a_request_that_finds_no_room_in_time_gets_429(rig, pod):
    await rig.start(balancer=Balancer(one_at_a_time))
    rig.fleet.admission.max_wait_seconds = 0.05
    first, second = await waiting(rig, 2)
    assert (await second).error["code"] == "overloaded"
    pod.vllm.resume.set()
    assert (await first).status == (await rig.ask()).status == 200


async def test_a_client_that_leaves_the_queue_never_reaches_an_engine(rig, pod):
    await rig.start(balancer=Balancer(one_at_a_time))
    first, second = await waiting(rig, 2)
    second.cancel()
    await until(lambda: not rig.fleet.admission.balancer.waiting)
    pod.vllm.resume.set()
    await first
    assert (await rig.ask()).status == 200
    assert len(pod.vllm.requests) == 2


async def test_requests_held_for_a_first_engine_are_bounded_and_counted_as_offered_load(rig):
    await rig.start()
    rig.fleet.admission.max_waiting, rig.fleet.admission.max_wait_seconds = 2, 30
    tokens = metric("offered_prompt_tokens_sum")
    tasks = await waiting(rig, 3, path=COMPLETIONS, prompt=list(range(1, 501)))
    assert (await tasks[2]).status == 429
    assert metric("offered_prompt_tokens_sum") == tokens + 1500
    await rig.engine()
    assert [(await task).status for task in tasks[:2]] == [200, 200]


@pytest.mark.parametrize("limit", [{"max_requests": 4}, {"max_held_bytes": 4000}])
async def test_one_key_can_hold_only_half_of_the_router(rig, pod, limit):
    await rig.start(**limit)
    held = await waiting(rig, 2, prompt="x" * 1000)
    refused = await rig.ask()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    held += await waiting(rig, 1, headers=OTHER)
    pod.vllm.resume.set()
    assert [(await task).status for task in held] + [(await rig.ask()).status] == [200] * 4


async def test_a_packed_body_counts_at_its_unpacked_size(rig, pod):
    await rig.start()
    body = gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1)
    async with rig.http.post(CHAT, data=body, headers={"Content-Encoding": "gzip"}) as response:
        assert response.status == 413


async def raw_request(rig, body, length=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.url.rpartition(":")[2])
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
    writer.write(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return reader, writer


async def test_a_body_that_never_ends_is_given_up(rig):
    await rig.start(stall_seconds=0.05)
    reader, writer = await raw_request(rig, "{", length=100)
    assert b" 408 " in await reader.readline()
    writer.close()


LONG = 1200


async def bulky_engine(rig):
    """Its answer is 78 MB, far more than the sockets on the way can buffer."""
    pod = await rig.engine()
    emit = pod.vllm._emit
    pod.vllm._emit = lambda stream, events: emit(stream, events.replace(b"data: {", b"data: {" + b" " * 65_000))
    return pod


async def test_a_slow_client_holds_the_engine_back_and_then_gets_everything(rig):
    pod = await bulky_engine(rig)
    await rig.start()
    async with rig.send(COMPLETIONS, stream=True, max_tokens=LONG) as response:
        seen = []
        await until(lambda: seen.append(pod.vllm.generated) or seen[-20:] == seen[-1:] * 20)
        assert pod.vllm.generated < LONG
        assert (await Reply.of(response)).text == expected(count=LONG)


async def test_a_client_that_stops_reading_is_dropped_and_frees_the_engine(rig):
    pod = await bulky_engine(rig)
    await rig.start(stall_seconds=1)
    _, writer = await raw_request(rig, json.dumps({"prompt": "x", "stream": True, "max_tokens": LONG}))
    await until(lambda: pod.vllm.requests and not pod.vllm.running and not rig.fleet.ready[pod.address].load)
    assert pod.vllm.generated < LONG
    writer.close()
