import asyncio

import pytest

from oarlock_workers.engine.protocol import COMPLETIONS
from tests.router.rig import expected, metric, until


def transfers(pod):
    return [request for request in pod.vllm.requests if "kv_transfer_params" in request]


async def test_prefill_computes_one_token_and_decode_gets_the_original_with_its_parameters(rig, stream):
    prefill, decode = await rig.engine("prefill"), await rig.engine()
    await rig.start()
    fields = {"stream": stream, "max_completion_tokens": 6, "min_tokens": 3}
    assert (await rig.ask(**fields)).text == expected(count=6)
    (first,), (second,) = prefill.vllm.requests, transfers(decode)
    assert (first["max_tokens"], first["stream"], first["kv_transfer_params"]) == (1, False, {"do_remote_decode": True})
    assert "min_tokens" not in first
    assert "max_completion_tokens" not in first
    assert fields.items() <= second.items()
    assert rig.fabric == {}


async def test_many_concurrent_requests_each_get_their_own_answer(rig):
    pods = [await rig.engine(pool) for pool in ("prefill", "prefill", "decode", "decode")]
    weights = {"tiny": b""} | {f"a{seed}": rig.publish(f"a{seed}", seed)[1] for seed in range(3)}
    await rig.start()
    asked = [(model, f"question {index} " * 1000) for index in range(12) for model in weights]
    replies = await asyncio.gather(*(rig.ask(model=model, prompt=prompt, stream=True) for model, prompt in asked))
    assert [reply.text for reply in replies] == [expected(weights[model], prompt) for model, prompt in asked]
    assert all(len(transfers(pod)) > 0 for pod in pods)


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"n": "2"}, {"prompt": ["a", "b"]}, {"echo": True}, {"prompt_logprobs": 0}]
)
async def test_what_would_read_the_kv_twice_or_needs_the_prompts_logprobs_is_not_split(rig, fields):
    prefill, decode = await rig.engine("prefill"), await rig.engine()
    await rig.start()
    assert (await rig.ask(COMPLETIONS, **fields)).status == 200
    assert prefill.vllm.requests == transfers(decode) == []


async def test_pairs_never_cross_revisions(rig):
    old_prefill, old_decode = await rig.engine("prefill"), await rig.engine()
    new_decode = await rig.engine(revision="r2")
    await rig.start()
    await asyncio.gather(*(rig.ask() for _ in range(12)))
    assert new_decode.vllm.requests
    assert transfers(new_decode) == []
    assert len(old_prefill.vllm.requests) == len(transfers(old_decode)) > 0


@pytest.mark.parametrize("fault", ["dead", "failing"])
async def test_decode_serves_alone_when_prefill_is_gone(rig, stream, fault):
    prefill, _ = await rig.engine("prefill"), await rig.engine()
    await rig.start()
    prefill.vllm.fail_with = 500
    if fault == "dead":
        await prefill.vllm.kill()
    assert (await rig.ask(stream=stream)).text == expected()


async def test_prefill_serves_alone_when_decode_is_gone(rig, stream):
    _, decode = await rig.engine("prefill"), await rig.engine()
    await rig.start()
    await decode.stack.aclose()
    assert (await rig.ask(stream=stream)).text == expected()


async def test_a_prefill_that_dies_before_the_pull_is_made_up_for_by_the_same_decode(rig, stream):
    prefill, decode = await rig.engine("prefill"), await rig.engine()
    await rig.start()
    server, prefill.vllm._server = prefill.vllm._server, None  # it answers, but its memory can't be read
    assert (await rig.ask(stream=stream)).text == expected()
    assert ["kv_transfer_params" in request for request in decode.vllm.requests] == [True, False]
    prefill.vllm._server = server


async def test_parameters_are_never_sent_a_second_time(rig, stream):
    await rig.engine("prefill")
    decodes = [await rig.engine(), await rig.engine()]
    await rig.start()
    for pod in decodes:
        pod.vllm.pause_at = 0
    asking = asyncio.create_task(rig.ask(stream=stream))
    await until(lambda: any(pod.vllm.paused for pod in decodes))
    survivor, victim = sorted(decodes, key=lambda pod: pod.vllm.paused)
    survivor.vllm.resume.set()
    await victim.vllm.kill()
    assert (await asking).text == expected()
    assert transfers(survivor) == []


async def test_parameters_past_half_their_lease_are_not_sent(rig):
    prefill, decode = await rig.engine("prefill", kv_lease_seconds=0), await rig.engine()
    await rig.start()
    assert (await rig.ask()).text == expected()
    assert len(prefill.vllm.requests) == 1
    assert transfers(decode) == []


async def test_the_sidecar_drops_parameters_that_went_stale_while_it_held_them(rig):
    decode = await rig.engine()
    await rig.start()
    headers = {"Authorization": "Bearer a-token", "X-Oarlock-Fresh-For": "0"}
    async with rig.http.post(f"http://{decode.address}{COMPLETIONS}", json={}, headers=headers) as response:
        assert (await response.json())["error"]["code"] == "stale_transfer"
    assert decode.vllm.requests == []


async def test_a_stream_whose_first_token_comes_after_the_lease_is_thrown_away(rig, monkeypatch):
    await rig.engine("prefill", kv_lease_seconds=600)
    decode = await rig.engine()
    decode.vllm.pause_at = 0
    await rig.start()
    asking = asyncio.create_task(rig.ask(stream=True))
    await until(lambda: decode.vllm.paused)
    monkeypatch.setattr("oarlock_workers.router.dispatch.time", type("Later", (), {"monotonic": lambda: 1e12}))
    decode.vllm.resume.set()
    assert (await asking).text == expected()
    assert ["kv_transfer_params" in request for request in decode.vllm.requests] == [True, False]


async def test_decode_has_the_adapter_before_prefill_starts_the_lease(rig):
    prefill, decode = await rig.engine("prefill"), await rig.engine()
    prefill.vllm.pause_at = 0
    digest, weights = rig.publish("billing", 1)
    await rig.start()
    asking = asyncio.create_task(rig.ask(model="billing"))
    await until(lambda: prefill.vllm.paused)
    assert digest in decode.vllm.adapters
    rig.publish("billing", 2)  # the request stays on the revision that it began with
    prefill.vllm.resume.set()
    assert (await asking).text == expected(weights)


@pytest.mark.parametrize(("pool", "token"), [("prefill", 0), ("decode", 0), ("decode", 2)])
async def test_a_client_that_leaves_aborts_the_engines_work_in_each_phase(rig, stream, pool, token):
    pods = {each: await rig.engine(each) for each in ("prefill", "decode")}
    pods[pool].vllm.pause_at = token
    await rig.start()
    left = metric("requests_total", path="/v1/chat/completions", code="499")
    asking = asyncio.create_task(rig.ask(stream=stream))
    await until(lambda: pods[pool].vllm.paused)
    asking.cancel()
    await until(lambda: not pods[pool].vllm.running and not any(each.load for each in rig.fleet.ready.values()))
    assert metric("requests_total", path="/v1/chat/completions", code="499") == left + 1
    assert len(pods["decode"].vllm.requests) == (pool == "decode")
