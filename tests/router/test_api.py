import io
import json
import logging
import re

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
    assert (await rig.ask(headers={"X-Oarlock-Adapter": "f" * 64}, **internal, **theirs)).status == 200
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


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"return_token_ids": True}, {"logprobs": 1}, {"echo": True}])
async def test_a_stream_is_the_one_that_the_engine_would_have_sent_the_client(rig, path, fields):
    pod = await rig.engine()
    await rig.start()
    body = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}, "max_tokens": 30} | fields
    body |= {"messages": [{"role": "user", "content": PROMPT}]} if path == CHAT else {"prompt": PROMPT}
    streams = []
    for base in (rig.url, f"http://127.0.0.1:{pod.vllm.port}"):
        async with rig.http.post(base + path, json=body) as response:
            streams.append(re.sub(rb'"id":"[^"]+"|"created":\d+', b"", await response.read()))
    assert streams[0] == streams[1]
    assert pod.vllm.requests[0].get("return_token_ids") is (None if "echo" in fields else True)


async def test_a_client_on_http_1_0_gets_a_stream_without_chunk_framing(rig):
    await rig.engine()
    await rig.start()
    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(rig.url, headers=headers, version=aiohttp.HttpVersion10) as rig.http:
        reply = await rig.ask(stream=True)
    assert (reply.text, reply.done) == (expected(), True)


async def test_keys_share_a_prefix_cache_when_told_to(rig):
    pod = await rig.engine()
    (rig.folder / "keys" / "second").write_text("other")
    await rig.start(share_prefix_cache=True)
    for key, salt in ((KEY, None), ("other", None), ("other", "private")):
        await rig.ask(headers={"Authorization": f"Bearer {key}"}, cache_salt=salt)
    first, second, salted = (request["cache_salt"] for request in pod.vllm.requests)
    assert first == second != salted


async def test_fields_of_the_wrong_type_are_left_for_the_engine_to_refuse(rig):
    pod = await rig.engine()
    pod.vllm.fail_with = 400
    await rig.start()
    for value in (None, -1, 1e300, 2**63, "x", [], [-1], [1, "a"], [[1]], [{"content": [None, {}]}], {"a": 1}):
        for field in ("messages", "prompt", "input", "max_tokens", "stream", "n", "tools", "cache_salt"):
            assert (await rig.ask(COMPLETIONS, **{field: value})).error["message"] == "it broke", (field, value)


async def test_neither_logs_nor_metrics_hold_a_prompt_or_a_key(rig, caplog):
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
    assert not any(secret in caplog.text + metrics for secret in (PROMPT, KEY))
