"""What the router and the sidecar rely on in an engine. Both the stand-in and real vLLM pass every clause."""

import json
import re
import uuid
from dataclasses import dataclass

import httpx

from oarlock_workers.engine.load import EngineLoad
from tests.support.waiting import eventually


@dataclass
class Pair:
    prefill: httpx.Client
    decode: httpx.Client
    model: str
    adapter_path: str  # a valid adapter, as decode sees it

    def chat(self, **fields):
        messages = [{"role": "user", "content": "Name three rivers, and say where each of them flows."}]
        return {"model": self.model, "messages": messages, "max_tokens": 3, "temperature": 0} | fields

    def running(self):
        return float(re.search(r"^vllm:num_requests_running\S* (\S+)", self.decode.get("/metrics").text, re.M)[1])


def a_stream_is_compact_events_that_name_the_model_and_end_in_done(pair):
    reply = pair.decode.post("/v1/chat/completions", json=pair.chat(stream=True))
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = reply.content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(event.startswith(b"data: {") and f'"model":"{pair.model}"'.encode() in event for event in events)
    assert b'"finish_reason":"length"' in events[-1]


def a_plain_answer_names_the_model_compactly(pair):
    reply = pair.decode.post("/v1/completions", json={"model": pair.model, "prompt": "Hi", "max_tokens": 1})
    assert f'"model":"{pair.model}"' in reply.text


def errors_come_as_a_status_with_a_message_also_for_streams(pair):
    for fields, status in (({"model": "f" * 64}, 404), ({"max_tokens": 10**6}, 400)):
        reply = pair.decode.post("/v1/chat/completions", json=pair.chat(stream=True, **fields))
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
        assert reply.json()["error"]["message"]


def decode_with_prefills_parameters_gives_the_text_of_decode_alone(pair):
    first = pair.chat(max_tokens=1, stream=False, kv_transfer_params={"do_remote_decode": True})
    parameters = pair.prefill.post("/v1/chat/completions", json=first).json()["kv_transfer_params"]
    assert parameters["do_remote_prefill"]
    split, alone = (
        pair.decode.post("/v1/chat/completions", json=pair.chat(cache_salt=uuid.uuid4().hex, **fields)).json()
        for fields in ({"kv_transfer_params": parameters}, {})
    )
    assert split["choices"][0]["message"]["content"] == alone["choices"][0]["message"]["content"]
    assert split.get("kv_transfer_params") is None


def adapters_load_once_by_path_and_unload_by_name(pair):
    name = uuid.uuid4().hex * 2

    def load(path):
        return pair.decode.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path})

    assert load("/no/such/folder").status_code == 404
    assert load(pair.adapter_path).status_code == 200
    again = load(pair.adapter_path)
    assert again.status_code == 400
    assert "has already been loaded" in again.text
    assert pair.decode.post("/v1/chat/completions", json=pair.chat(model=name, max_tokens=1)).json()["model"] == name
    unloads = [pair.decode.post("/v1/unload_lora_adapter", json={"lora_name": name}).status_code for _ in range(2)]
    assert unloads == [200, 404]
    assert pair.decode.post("/v1/chat/completions", json=pair.chat(model=name)).status_code == 404


def closing_the_connection_aborts_the_request(pair):
    body = pair.chat(stream=True, max_tokens=1900, ignore_eos=True)
    with pair.decode.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines = reply.iter_lines()
        assert json.loads(next(lines).removeprefix("data: "))["choices"]
        eventually(lambda: pair.running() == 1, "the request runs")
    eventually(lambda: pair.running() == 0, "the request is aborted", timeout=30)


def events_of(reply):
    return [json.loads(line[6:]) for line in reply.text.split("\n\n") if line.startswith("data: {")]


def ids_in(events):
    return [each for event in events for choice in event["choices"] for each in choice.get("token_ids") or ()]


def text_in(events):
    choices = [choice for event in events for choice in event["choices"]]
    return "".join(choice["delta"].get("content") or "" if "delta" in choice else choice["text"] for choice in choices)


def a_chat_and_a_completion_go_on_from_token_ids(pair):
    fields = {"stream": True, "return_token_ids": True}
    reply = pair.decode.post("/v1/chat/completions", json=pair.chat(max_tokens=4, **fields))
    assert re.search(r'"finish_reason":null,.*"token_ids":\[\d', reply.text)
    whole = events_of(reply)
    start = whole[0]["prompt_token_ids"] + ids_in(whole)[:2]
    chat = pair.chat(max_tokens=2, kv_transfer_params={"prompt_token_ids": start}, **fields)
    rest = events_of(pair.decode.post("/v1/chat/completions", json=chat))
    assert (rest[0]["prompt_token_ids"], ids_in(rest)) == (start, ids_in(whole)[2:])
    completion = {"model": pair.model, "prompt": start, "max_tokens": 2, "temperature": 0} | fields
    rest = events_of(pair.decode.post("/v1/completions", json=completion))
    assert (rest[0]["choices"][0]["prompt_token_ids"], ids_in(rest)) == (start, ids_in(whole)[2:])


def text_is_held_back_by_one_character_less_than_the_longest_stop_string(pair):
    body = pair.chat(stream=True, return_token_ids=True, max_tokens=6, stop=["@@", "@@@@"])
    *events, _ = events_of(pair.decode.post("/v1/chat/completions", json=body))
    text = pair.decode.post("/detokenize", json={"tokens": ids_in(events)}).json()["prompt"]
    assert text_in(events) == re.sub(" ?\ufffd$", "", text)[:-3] != ""


def the_metrics_tell_the_size_of_the_kv_cache_and_the_adapter_slots(pair):
    pair.decode.post("/v1/chat/completions", json=pair.chat(max_tokens=1))
    metrics = pair.decode.get("/metrics")
    load = EngineLoad.of(metrics.content)
    assert load.kv_tokens > 100
    assert load.adapter_slots >= 1
    assert re.search(r'^vllm:num_requests_waiting_by_reason{.*reason="capacity"', metrics.text, re.M)


CLAUSES = (
    a_chat_and_a_completion_go_on_from_token_ids,
    text_is_held_back_by_one_character_less_than_the_longest_stop_string,
    the_metrics_tell_the_size_of_the_kv_cache_and_the_adapter_slots,
    a_stream_is_compact_events_that_name_the_model_and_end_in_done,
    a_plain_answer_names_the_model_compactly,
    errors_come_as_a_status_with_a_message_also_for_streams,
    decode_with_prefills_parameters_gives_the_text_of_decode_alone,
    adapters_load_once_by_path_and_unload_by_name,
    closing_the_connection_aborts_the_request,
)
