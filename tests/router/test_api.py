import asyncio
import io
import json
import logging

import aiohttp
import openai
import pytest

from oarlock_workers.engine.protocol import CHAT, COMPLETIONS, MAX_BODY_BYTES
from oarlock_workers.router.calls import MAX_NESTING
from tests.engine.stand_in import MODEL
from tests.router.rig import KEY, PROMPT, Reply, expected, until


async def test_the_openai_client_works_on_every_path(rig):
    await rig.engine()
    rig.publish("billing", 1)
    await rig.start()
    messages = [{"role": "user", "content": PROMPT}]
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key=KEY, http_client=http_client) as client:
        chat = await client.chat.completions.create(model=MODEL, messages=messages)
        assert chat.choices[0].message.content == expected()
        chunks = await client.completions.create(model=MODEL, prompt=PROMPT, stream=True)
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == expected()
        assert (await client.embeddings.create(model=MODEL, input="four")).data[0].embedding == [4, 1]
        assert [model.id async for model in client.models.list()] == [MODEL, "billing"]
        assert (await client.models.retrieve("billing")).revision == rig.catalog.resolve("billing")
        with pytest.raises(openai.NotFoundError, match="'nope' does not exist"):
            await client.chat.completions.create(model="nope", messages=messages)
        with pytest.raises(openai.BadRequestError, match="max_tokens is too large"):
            await client.chat.completions.create(model=MODEL, messages=messages, max_tokens=10**6, stream=True)


@pytest.mark.parametrize("piece_bytes", [1, 7])
async def test_events_arrive_whole_however_the_network_cuts_them(rig, piece_bytes):
    engine = await rig.engine()
    engine.vllm.piece_bytes = piece_bytes
    digest, weights = rig.publish("billing", 1)
    await rig.start()
    reply = await rig.ask(model="billing", stream=True)
    assert (reply.text, reply.done) == (expected(weights), True)
    assert {document["model"] for document in reply.documents} == {f"billing@{digest[:12]}"}


async def test_no_request_gets_in_without_a_valid_key(rig):
    engine = await rig.engine()
    (rig.folder / "keys" / "blank").write_text("\n")
    await rig.start()
    for value in ("", "Bearer", "Bearer ", "Bearer wrong", f"Basic {KEY}", "Bearer a-token"):
        reply = await rig.ask(headers={"Authorization": value})
        assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
        async with rig.http.get("/v1/models", headers={"Authorization": value}) as response:
            assert response.status == 401
    assert engine.vllm.requests == []


async def test_keys_rotate_without_a_restart_and_share_no_prefix_cache(rig):
    engine = await rig.engine()
    await rig.start()
    await rig.ask(cache_salt="mine")
    (rig.folder / "keys" / "second").write_bytes(b"\xef\xbb\xbfnew-key\r\n")
    (rig.folder / "keys" / "first").unlink()

    async def accepted():
        return (await rig.ask(headers={"Authorization": "Bearer new-key"}, cache_salt="mine")).status == 200

    await until(accepted)
    assert (await rig.ask()).status == 401
    assert len({request["cache_salt"] for request in engine.vllm.requests}) == 2


async def test_only_listed_paths_are_served_by_the_router_and_the_sidecar(rig):
    engine = await rig.engine()
    await rig.start()
    for base, key in ((rig.url, KEY), (f"http://{engine.address}", "a-token")):
        async with aiohttp.ClientSession(base, headers={"Authorization": f"Bearer {key}"}) as http:
            for path in ("/v1/load_lora_adapter", "/invocations", "/v1/completions/../load_lora_adapter"):
                async with http.post(path, json={}) as response:
                    assert (response.status, (await response.json())["error"]["code"]) == (404, "unknown_url")
    async with rig.http.post(f"http://{engine.address}{CHAT}", json={"model": MODEL}) as response:
        assert response.status == 401  # an API key is not the routers' token
    assert engine.vllm.loads == engine.vllm.requests == []


async def test_internal_fields_never_reach_an_engine_and_all_others_do(rig):
    engine = await rig.engine()
    await rig.start()
    internal = {"kv_transfer_params": {"remote_host": "x"}, "vllm_xargs": {"a": 1}, "priority": -9, "request_id": "x"}
    theirs = {"tools": [{"type": "function"}], "logprobs": True, "seed": 2**63 - 1, "top_p": 0.1, "future": [None]}
    assert (await rig.ask(headers={"X-Oarlock-Adapter": "f" * 64}, **internal, **theirs)).text == expected()
    (received,) = engine.vllm.requests
    assert not internal.keys() & received.keys()
    assert theirs.items() <= received.items()


def nested(levels):
    return b'{"prompt":"x","a":' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


async def test_bad_bodies_are_refused_with_the_cause(rig):
    engine = await rig.engine()
    await rig.start()
    for body, status, cause in [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"model": ["a"]}', 400, "model must be a string"),
        (nested(MAX_NESTING + 1), 400, f"deeper than {MAX_NESTING}"),
        (nested(100_000), 400, "depth"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "over 32 MiB"),
    ]:
        async with rig.http.post(COMPLETIONS, data=io.BytesIO(body)) as response:
            assert (response.status, cause in (await Reply.of(response)).error["message"]) == (status, True), cause
    assert engine.vllm.requests == []


async def test_bodies_up_to_the_limits_are_served(rig):
    await rig.engine("prefill")
    await rig.engine()
    await rig.start()
    largest = json.dumps({"prompt": "x", "pad": "y" * (MAX_BODY_BYTES - 30)}).encode()
    for body in (nested(MAX_NESTING), b'\xef\xbb\xbf{\r\n"prompt": "x"\r\n}\r\n', largest):
        async with rig.http.post(COMPLETIONS, data=io.BytesIO(body)) as response:
            assert (await Reply.of(response)).text == expected(prompt="x")


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"max_held_bytes": 10}])
async def test_past_its_limits_the_router_says_429_and_then_recovers(rig, limit):
    engine = await rig.engine()
    engine.vllm.pause_at = 0
    await rig.start(**limit)
    first = asyncio.create_task(rig.ask())
    await until(lambda: engine.vllm.paused)
    refused = await rig.ask()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    engine.vllm.resume.set()
    assert (await first).status == (await rig.ask()).status == 200


async def test_neither_logs_nor_metrics_hold_a_prompt_a_key_or_an_adapters_name(rig, caplog):
    caplog.set_level(logging.DEBUG)
    engines = [await rig.engine("prefill"), await rig.engine()]
    rig.publish("billing", 1)
    await rig.start()
    await rig.ask(model="billing", stream=True)
    for engine in engines:
        engine.vllm.fail_with = 500
    assert (await rig.ask()).status == 500
    async with rig.http.get(f"{rig.admin_url}/metrics") as response:
        metrics = await response.text()
    assert 'oarlock_router_ready_engines{pool="prefill"} 1' in metrics
    assert "failed" in caplog.text
    assert not any(secret in caplog.text + metrics for secret in (PROMPT, KEY, "billing"))
