"""What the router and the sidecar rely on in an engine. Both the stand-in and real vLLM pass every clause."""

import json
import re
import uuid
from dataclasses import dataclass

import httpx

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


CLAUSES = (
    a_stream_is_compact_events_that_name_the_model_and_end_in_done,
    a_plain_answer_names_the_model_compactly,
    errors_come_as_a_status_with_a_message_also_for_streams,
    decode_with_prefills_parameters_gives_the_text_of_decode_alone,
    adapters_load_once_by_path_and_unload_by_name,
    closing_the_connection_aborts_the_request,
)
