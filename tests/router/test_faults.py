import asyncio

import pytest

from oarlock_workers.router.answers import MAX_ATTEMPTS
from tests.router.rig import Reply, expected, until


async def paused_stream(rig, pod):
    pod.vllm.pause_at = 2
    response = await rig.send(stream=True)
    start = b"".join([await response.content.readuntil(b"\n\n") for _ in ("role", "first", "second")])
    return asyncio.create_task(Reply.of(response, start))


def assert_cut_with_an_error(reply, code="engine_failed"):
    assert (reply.text, reply.done, reply.error["code"]) == (expected(count=2), False, code)


@pytest.mark.parametrize("fault", ["500", "dead", "aborts", "pod gone"])
async def test_a_failure_before_the_first_token_is_tried_elsewhere(rig, stream, fault):
    bad, _ = await rig.engine(), await rig.engine()
    await rig.start()
    match fault:
        case "500":
            bad.vllm.fail_with = 500
        case "aborts":
            bad.vllm.abort_at = 0
        case "dead":
            await bad.vllm.kill()
        case "pod gone":
            await bad.stack.aclose()
    assert [(await rig.ask(stream=stream)).text for _ in range(4)] == [expected()] * 4


async def test_a_request_that_fails_everywhere_stops_after_a_few_engines(rig):
    pods = [await rig.engine() for _ in range(MAX_ATTEMPTS + 2)]
    await rig.start()
    for status, attempts in ((500, MAX_ATTEMPTS), (400, 1)):
        for pod in pods:
            pod.vllm.fail_with, pod.vllm.requests = status, []
        reply = await rig.ask()
        assert (reply.status, reply.error["message"]) == (status, "it broke")
        assert sum(len(pod.vllm.requests) for pod in pods) == attempts


async def test_a_stream_whose_only_engine_dies_for_good_gets_an_error_event(rig):
    pod = await rig.engine()
    await rig.start(hold_seconds=0)
    reading = await paused_stream(rig, pod)
    await pod.stack.aclose()
    reply = await reading
    assert (reply.text, reply.done, reply.error["type"]) == (expected(count=2), False, "server_error")


async def test_a_stream_that_vllm_aborts_is_resumed_and_does_not_look_finished(rig):
    pod = await rig.engine()
    pod.vllm.abort_at = 2
    await rig.start()
    reply = await rig.ask(stream=True)
    assert (reply.text, reply.done) == (expected(), True)
    assert "abort" not in str(reply.documents)


async def test_an_engine_that_falls_silent_leaves_the_table_and_its_streams_end(rig, monkeypatch):
    pod = await rig.engine()
    await rig.start(silence_seconds=2.5, hold_seconds=0)
    reading = await paused_stream(rig, pod)
    rig.listed.clear()
    monkeypatch.setattr("oarlock_workers.engine.protocol.HEARTBEAT_SECONDS", 600)
    assert_cut_with_an_error(await reading, "no_engine")
    assert rig.fleet.ready == {}


async def test_a_draining_engine_gets_nothing_new_and_finishes_its_stream(rig):
    leaving = await rig.engine()
    await rig.start()
    reading = await paused_stream(rig, leaving)
    await rig.engine()
    await until(lambda: len(rig.fleet.ready) == 2)
    hook = asyncio.ensure_future(rig.http.get(f"http://{leaving.address}/drained"))
    drain = asyncio.create_task(leaving.sidecar.drain(600, 0))
    assert [(await rig.ask()).text for _ in range(4)] == [expected()] * 4
    assert (len(leaving.vllm.requests), drain.done(), hook.done()) == (1, False, False)
    leaving.vllm.resume.set()
    reply = await reading
    assert (reply.text, reply.done) == (expected(), True)
    await drain
    assert (await hook).status == 200


async def test_a_draining_router_finishes_its_streams_and_sends_clients_away(rig):
    pod = await rig.engine()
    await rig.start()
    reading = await paused_stream(rig, pod)
    drain = asyncio.create_task(rig.router.drain(600, 0))
    late = await rig.ask(max_tokens=2)
    assert (late.text, late.headers["Connection"]) == (expected(count=2), "close")
    assert (await rig.http.get(f"{rig.admin_url}/readyz")).status == 503
    assert not drain.done()
    pod.vllm.resume.set()
    assert (await reading).text == expected()
    await drain


async def test_a_stream_that_outlasts_the_routers_drain_gets_an_error_event(rig):
    pod = await rig.engine()
    await rig.start()
    reading = await paused_stream(rig, pod)
    rig.stop.set()
    assert_cut_with_an_error(await reading, "router_stopping")


async def test_a_request_waits_a_while_for_an_engine(rig):
    await rig.start(hold_seconds=120)
    asking = asyncio.create_task(rig.ask())
    assert (await rig.http.get("/health")).status == 503
    await rig.engine()
    assert (await asking).text == expected()
    assert (await rig.http.get("/health")).status == 200


async def test_with_no_engine_the_client_is_told_so(rig):
    await rig.start(hold_seconds=0)
    reply = await rig.ask(stream=True)
    assert (reply.status, reply.error["code"]) == (503, "no_engine")


async def test_engines_go_on_serving_while_dns_is_down(rig, caplog):
    await rig.engine()
    await rig.start()
    rig.listed = None
    await until(lambda: "DNS is down" in caplog.text)
    assert (await rig.ask()).text == expected()


async def test_a_pod_that_is_gone_leaves_the_table_though_dns_still_lists_it(rig):
    pod = await rig.engine()
    await rig.start()
    await pod.stack.aclose()
    await until(lambda: not rig.fleet.ready)


async def test_another_deployments_engine_at_a_stale_address_gets_no_requests(rig):
    (rig.folder / "theirs").mkdir()
    (rig.folder / "theirs" / "token").write_text("their-token")
    stranger, ours = await rig.engine(tokens="theirs"), await rig.engine()
    await rig.start(engines=1)
    await rig.fleet.surveyed.wait()
    await asyncio.gather(*(rig.ask() for _ in range(4)))
    assert (len(stranger.vllm.requests), len(ours.vllm.requests)) == (0, 4)
