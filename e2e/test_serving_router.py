"""The router in front of real vLLM, on the demo's deployment. No engine is killed here."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from e2e.test_serving import vllm_of
from oarlock.demo.first_act import DEPLOYMENT
from oarlock_workers.engine.protocol import CHAT, COMPLETIONS, EngineIdentity
from oarlock_workers.engine.sidecar import Sidecar
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import KeyRing, listening
from tests.router.received import received
from tests.router.rig import metric, rig_in
from tests.support.waiting import eventually

GREEDY = {"model": DEPLOYMENT, "temperature": 0, "max_tokens": 8}
STREAMED = GREEDY | {"stream": True, "stream_options": {"include_usage": True}}
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]}


@pytest.fixture(scope="module")
def vllm(demo):
    with vllm_of(demo, "decode") as client:
        yield client


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True, "top_logprobs": 2, "max_tokens": 3},
        STRUCTURED,
        TOOLS | {"tool_choice": "none", "max_tokens": 3},
        TOOLS | {"tool_choice": "required"},
    ],
    ids=["logprobs", "structured output", "tools", "a tool call"],
)
def test_the_client_gets_what_vllm_itself_would_answer(demo, vllm, fields):
    def gist(reply):
        if reply.status_code != 200:
            return reply.status_code, reply.json()["error"]["message"]
        (choice,) = reply.json()["choices"]
        top = [each for token in (choice["logprobs"] or {}).get("content", ()) for each in token["top_logprobs"]]
        counts = [reply.json()["usage"][name] for name in ("prompt_tokens", "completion_tokens")]
        return choice["message"]["content"], choice["finish_reason"], [each["token"] for each in top], counts

    body = GREEDY | QUESTION | fields
    assert gist(demo.http.post("/chat/completions", json=body)) == gist(vllm.post(CHAT, json=body))


def test_a_stream_shows_no_token_ids_and_ends_with_its_usage(demo):
    text = demo.http.post("/chat/completions", json=STREAMED | QUESTION | {"max_tokens": 3}).text
    *_, usage, done, _ = text.split("\n\n")
    assert (json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"], done) == (3, "data: [DONE]")
    assert 'token_ids":[' not in text


def test_a_client_that_leaves_stops_the_engine(demo):
    def running():
        return demo.metric("decode", "vllm:num_requests_running")

    before = demo.metric("decode", "vllm:generation_tokens_total")
    body = STREAMED | QUESTION | {"max_tokens": 1900, "ignore_eos": True}
    with demo.http.stream("POST", "/chat/completions", json=body):
        eventually(running, "the request runs")
    eventually(lambda: not running(), "the request is aborted")
    assert demo.metric("decode", "vllm:generation_tokens_total") - before < 1900


class Cutter(Vllm):
    """The way to vLLM, on which the next stream breaks after `events` events."""

    events = None

    async def relay(self, request):
        async with await self.send(request.method, request.path, await request.read()) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            if self.events and reply.content_type == "text/event-stream":
                events, self.events = self.events, None
                for _ in range(events):
                    await response.write(await reply.content.readuntil(b"\n\n"))
                request.transport.close()
                return response
            async for data in reply.content.iter_any():
                await response.write(data)
            return response


COUNTING = {"prompt": "one, two, three, four,"}
RESUMED = [
    (CHAT, QUESTION | {"logprobs": True}, [3], "continued"),
    (COMPLETIONS, COUNTING | {"logprobs": 0, "stop": ["never"]}, [3], "continued"),
    (COMPLETIONS, COUNTING | {"stop": ["six, seven"]}, [4], "continued"),
    (COMPLETIONS, {"prompt": "\N{ROWBOAT}" * 12}, [3, 4], "continued"),
    (CHAT, QUESTION | STRUCTURED, [4], "replayed"),
]


async def test_a_stream_that_breaks_goes_on_to_the_undisturbed_answer(vllm, tmp_path):
    """A router and a sidecar in this process stand in front of the real engine, so that the break can be placed."""
    async with rig_in(tmp_path) as rig, AsyncExitStack() as stack:
        app, cutter = web.Application(), Cutter(str(vllm.base_url))
        stack.push_async_callback(cutter.close)
        app.router.add_route("*", "/{_:.*}", cutter.relay)
        engine = Vllm(f"http://127.0.0.1:{await stack.enter_async_context(listening(app, '127.0.0.1', 0))}")
        stack.push_async_callback(engine.close)
        identity = EngineIdentity(pool="decode", model=DEPLOYMENT, revision="r1")
        sidecar = Sidecar(identity, engine, None, KeyRing(tmp_path / "tokens"))
        rig.listed.add(f"127.0.0.1:{await stack.enter_async_context(listening(sidecar.app(), '127.0.0.1', 0))}")
        stack.callback(asyncio.create_task(sidecar.watch_engine()).cancel)
        await rig.start()
        for path, fields, breaks, way in RESUMED:
            undisturbed = received(await rig.ask(path, **STREAMED | fields))
            assert undisturbed[0, "text"]
            for cutter.events in breaks:
                before = metric("resumed_streams_total", way=way)
                assert received(await rig.ask(path, **STREAMED | fields)) == undisturbed, fields
                assert metric("resumed_streams_total", way=way) == before + 1, fields
