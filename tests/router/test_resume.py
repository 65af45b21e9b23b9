import asyncio
import random

import pytest

from oarlock_workers.engine.protocol import CHAT, COMPLETIONS
from oarlock_workers.router.answers import MAX_ATTEMPTS
from tests.engine.language import words
from tests.router.received import received
from tests.router.rig import PROMPT, Reply, expected, metric, until

TOKENS = 14
TEXTS = words(PROMPT, count=TOKENS)
USAGE = {"stream_options": {"include_usage": True}}
TOOL = {"tools": [{"type": "function"}], "tool_choice": {"type": "function", "function": {"name": "look_up"}}}


def fail_once(pods, fault, token, joined=1):
    """The first engine to get a request fails it before `token`. The next sends `joined` tokens in a chunk."""
    for pod in pods:
        pod.vllm.requests = FirstFails(pod, pods, fault, token, joined)


class FirstFails(list):
    def __init__(self, *setting):
        self.setting = setting

    def append(self, request):
        pod, pods, fault, token, joined = self.setting
        first = not any(each.vllm.requests for each in pods)
        setattr(pod.vllm, fault, token if first else None)
        pod.vllm.chunk_tokens = 1 if first else joined
        super().append(request)


@pytest.fixture
async def pods(rig):
    pods = [await rig.engine(), await rig.engine()]
    await rig.start()
    return pods


def test_the_answer_has_a_character_that_spans_two_tokens():
    assert " €" in TEXTS[2:-2]


CONTINUED = {
    "plain": {},
    "usage": USAGE,
    "a stop string that never comes": {"stop": ["nowhere to be found"]} | USAGE,
    "a stop string over three tokens": {"stop": ["zz", "".join(TEXTS)[25:34]]} | USAGE,
    "a repetition penalty": {"repetition_penalty": 1.2, "response_format": None, "presence_penalty": 0},
}
REPLAYED = {
    "a presence penalty": {"presence_penalty": 1} | USAGE,
    "structured output": {"response_format": {"type": "json_object"}},
    "two choices": {"n": 2, "temperature": 1, "seed": 7} | USAGE,
    "a seed": {"temperature": 1, "seed": 7},
    "a tool call": TOOL,
    "a field of a later vLLM": {"future": 1},
}
EITHER = {"log probabilities": {"logprobs": 1} | USAGE, "token ids": {"return_token_ids": True}}


@pytest.mark.parametrize("case", CONTINUED | REPLAYED | EITHER)
async def test_wherever_a_stream_breaks_the_client_gets_the_undisturbed_answer(rig, pods, case):
    fields = (CONTINUED | REPLAYED | EITHER)[case] | {"stream": True, "max_tokens": TOKENS}
    before = {way: metric("resumed_streams_total", way=way) for way in ("continued", "replayed")}
    for path in (CHAT, COMPLETIONS):
        fail_once(pods, "break_at", None)
        undisturbed = received(await rig.ask(path, **fields))
        for token in range(1, TOKENS):
            fail_once(pods, "break_at", token)
            assert received(await rig.ask(path, **fields)) == undisturbed, (path, token)
    ways = {way for way, count in before.items() if metric("resumed_streams_total", way=way) > count}
    assert ways == ({"continued"} if case in CONTINUED else {"replayed"} if case in REPLAYED else set(before))


@pytest.mark.parametrize("fields", [TOOL, {"presence_penalty": 1, "logprobs": 1, "return_token_ids": True}])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_replay_may_join_tokens_into_other_chunks(rig, pods, path, fields):
    fields = fields | {"stream": True, "max_tokens": TOKENS}
    undisturbed = received(await rig.ask(path, **fields))
    for token in range(1, TOKENS):
        fail_once(pods, "break_at", token, joined=5)
        assert received(reply := await rig.ask(path, **fields)) == undisturbed, token
        assert str(reply.documents).count("'id'") - len(reply.documents) == ("tools" in fields and path == CHAT)


@pytest.mark.parametrize("fault", ["error_at", "abort_at"])
async def test_an_engine_that_gives_up_with_a_last_event_is_replaced_too(rig, pods, fault):
    fail_once(pods, fault, 2)
    reply = await rig.ask(stream=True)
    assert (reply.text, reply.done, reply.error) == (expected(), True, None)


async def test_a_sampled_answer_goes_on_from_the_tokens_that_were_sent(rig, pods):
    fail_once(pods, "break_at", 6)
    reply = await rig.ask(COMPLETIONS, stream=True, temperature=1, max_tokens=10, min_tokens=8, **USAGE)
    (again,) = [request for pod in pods for request in pod.vllm.requests if isinstance(request["prompt"], list)]
    sent = len(again["prompt"]) - reply.documents[-1]["usage"]["prompt_tokens"]
    assert sent in (5, 6)  # five, if the sixth was half a character
    assert (again["max_tokens"], again["min_tokens"], reply.done) == (10 - sent, 8 - sent, True)
    assert reply.documents[-1]["usage"]["completion_tokens"] == 10


async def test_reasoning_is_replayed_so_that_it_stays_out_of_the_content(rig, pods):
    for pod in pods:
        pod.vllm.reasoning_tokens = 5
    undisturbed = received(await rig.ask(stream=True, max_tokens=TOKENS))
    for token in (3, 9):
        fail_once(pods, "break_at", token)
        assert received(await rig.ask(stream=True, max_tokens=TOKENS)) == undisturbed


async def test_a_prompt_with_an_image_is_never_reduced_to_its_token_ids(rig, pods):
    prompt = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    fail_once(pods, "break_at", 2)
    assert (await rig.ask(prompt=prompt, stream=True)).text == expected(prompt=prompt)
    assert not any("kv_transfer_params" in request for pod in pods for request in pod.vllm.requests)


async def test_an_engine_that_ignores_a_chats_token_ids_repeats_nothing(rig, pods):
    for pod in pods:
        pod.vllm.takes_chat_ids = False
    fail_once(pods, "break_at", 2)
    assert (await rig.ask(stream=True)).text == expected()


@pytest.mark.parametrize("fields", [TOOL, {"frequency_penalty": 1}, {"n": 2}])
async def test_a_sampled_answer_that_can_be_neither_continued_nor_repeated_ends_in_an_error(rig, pods, fields):
    fail_once(pods, "break_at", 12)
    reply = await rig.ask(stream=True, temperature=1, max_tokens=20, **fields)
    assert (reply.done, reply.error["code"]) == (False, "engine_failed")
    assert len(reply.documents) == 13 * fields.get("n", 1) + 1


async def test_a_stream_survives_several_engines_but_not_without_end(rig, pods):
    for pod in pods:
        pod.vllm.break_at = 5
    assert (await rig.ask(stream=True, max_tokens=TOKENS, stop="never")).text == "".join(TEXTS)
    for pod in pods:
        pod.vllm.requests.clear()
    reply = await rig.ask(stream=True, max_tokens=1000)
    assert (reply.done, reply.error["code"]) == (False, "engine_failed")
    assert expected(count=1000).startswith(reply.text)
    assert sum(len(pod.vllm.requests) for pod in pods) == 1 + MAX_ATTEMPTS


async def test_a_stream_that_lacks_only_its_usage_is_completed_without_an_engine(rig, pods):
    for pod in pods:
        emit = pod.vllm._emit
        pod.vllm._emit = lambda stream, events, emit=emit: (
            asyncio.sleep(0) if b"DONE" in events else emit(stream, events)
        )
    reply = await rig.ask(stream=True, **USAGE)
    assert (reply.text, reply.done, reply.documents[-1]["usage"]["completion_tokens"]) == (expected(), True, 4)
    assert sum(len(pod.vllm.requests) for pod in pods) == 1


async def paused(rig, pod, token, **fields):
    pod.vllm.pause_at = token
    response = await rig.send(stream=True, **fields)
    start = b"".join([await response.content.readuntil(b"\n\n") for _ in range(token + 1)])
    return asyncio.create_task(Reply.of(response, start))


async def test_a_long_stream_waits_for_a_new_engine_and_keeps_its_adapters_revision(rig):
    first = await rig.engine()
    digest, weights = rig.publish("billing", 1)
    await rig.start()
    reading = await paused(rig, first, 400, model="billing", max_tokens=500)
    rig.publish("billing", 2)
    await first.stack.aclose()
    await until(lambda: not rig.fleet.ready)
    await rig.engine()
    reply = await reading
    assert (reply.text, reply.done) == (expected(weights, count=500), True)
    assert {document["model"] for document in reply.documents} == {f"billing@{digest[:12]}"}


async def test_token_ids_never_go_to_another_revision(rig):
    old = await rig.engine()
    await rig.start()
    reading = await paused(rig, old, 2)
    new = await rig.engine(revision="r2")
    await until(lambda: len(rig.fleet.ready) == 2)
    await old.stack.aclose()
    assert (await reading).text == expected()
    assert ["kv_transfer_params" in request for request in new.vllm.requests] == [False]


async def test_a_client_that_leaves_a_resumed_stream_aborts_it(rig, pods):
    fail_once(pods, "break_at", 2)
    for pod in pods:
        pod.vllm.pause_at = 5
    asking = asyncio.create_task(rig.ask(stream=True, max_tokens=20))
    await until(lambda: any(pod.vllm.paused for pod in pods))
    asking.cancel()
    await until(lambda: not any(pod.vllm.running for pod in pods))
    await until(lambda: not any(engine.load for engine in rig.fleet.ready.values()))


async def test_under_load_no_answer_fails_or_is_wrong_through_kills_and_a_scale_down(rig):
    pods = [await rig.engine(pool) for pool in ("prefill", "decode", "decode", "decode")]
    await rig.start()
    dice = random.Random(5)
    asked = [(f"question {index} " * dice.choice([1, 600]), dice.random() < 0.7) for index in range(60)]
    for pod in pods[1:3]:
        pod.vllm.pause_at = 7
    asking = asyncio.gather(*(rig.ask(prompt=prompt, stream=stream, max_tokens=20) for prompt, stream in asked))
    await until(lambda: all(pod.vllm.paused > 3 for pod in pods[1:3]))
    draining = asyncio.create_task(pods[2].sidecar.drain(600, 0))
    await pods[1].vllm.kill()
    await pods[0].stack.aclose()
    pods[2].vllm.resume.set()
    await draining
    await pods[2].stack.aclose()
    assert [reply.text for reply in await asking] == [expected(prompt=prompt, count=20) for prompt, _ in asked]
