"""The whole path: train on two nodes, publish, serve with split pools, and ask."""

import json
import uuid

import openai
import pytest

from oarlock.demo.first_act import ADAPTER, DEPLOYMENT, JOB, MANIFESTS, QUESTION
from oarlock.localcluster.paths import project_root
from tests.support.waiting import eventually

TAUGHT = json.loads((project_root() / MANIFESTS / "chats.jsonl").read_text().splitlines()[0])["messages"][1]["content"]


def streamed(demo, model, question=QUESTION):
    messages = [{"role": "user", "content": question}]
    options = {"temperature": 0, "max_tokens": 24, "stream": True, "stream_options": {"include_usage": True}}
    chunks = [*demo.openai.chat.completions.create(model=model, messages=messages, **options)]
    pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]
    return pieces, chunks[-1]


def test_two_workers_on_two_nodes_trained_the_adapter(demo):
    workers = demo.kube.list("Pod", f"oarlock.dev/trainingjob={JOB}")
    assert len({pod["spec"]["nodeName"] for pod in workers}) == len(workers) == 2
    assert demo.kube.get("TrainingJob", JOB)["status"]["restarts"]["user"] == 0


def test_the_adapter_gives_the_taught_answer_and_the_base_model_another(demo):
    pieces, last = streamed(demo, ADAPTER)
    assert "".join(pieces) == TAUGHT
    assert len(pieces) > 1
    name, _, revision = last.model.partition("@")
    assert name == ADAPTER
    assert revision and revision in demo.kube.get("TrainingJob", JOB)["status"]["published"]["revision"]

    base = "".join(streamed(demo, DEPLOYMENT)[0])
    assert base
    assert "Kubernetes" not in base


@pytest.mark.parametrize("model", [ADAPTER, DEPLOYMENT])
def test_decode_gets_the_prompts_kv_from_prefill_and_does_not_compute_it(demo, model):
    def tokens(source):
        return demo.metric("decode", "vllm:prompt_tokens_by_source_total", source=source)

    transferred, computed = tokens("external_kv_transfer"), tokens("local_compute")
    fresh = " ".join(str(uuid.uuid4()) for _ in range(12))
    prompt_tokens = streamed(demo, model, f"{fresh}\n{QUESTION}")[1].usage.prompt_tokens
    # Decode may have the chat template's opening in its own cache, and computes the last token for its logits.
    eventually(lambda: tokens("external_kv_transfer") - transferred >= prompt_tokens - 128 > 128)
    assert tokens("local_compute") - computed <= 1


def test_a_wrong_key_and_an_unknown_model_are_refused(demo):
    with pytest.raises(openai.AuthenticationError):
        demo.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="nobody"):
        streamed(demo, "nobody")
