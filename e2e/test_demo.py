"""The whole path: train on two nodes, publish, serve with split pools, and ask."""

import json
import uuid

import openai
import pytest

from oarlock.demo.first_act import ADAPTER, DEPLOYMENT, JOB, MANIFESTS, QUESTION
from oarlock.localcluster.paths import project_root
from tests.support.waiting import eventually

TAUGHT = json.loads((project_root() / MANIFESTS / "chats.jsonl").read_text().splitlines()[0])["messages"][1]["content"]


def streamed(demo, model, question=QUESTION, max_tokens=24):
    messages = [{"role": "user", "content": question}]
    options = {"temperature": 0, "max_tokens": max_tokens, "stream": True, "stream_options": {"include_usage": True}}
    chunks = [*demo.openai.chat.completions.create(model=model, messages=messages, **options)]
    pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]
    return pieces, chunks[-1]


def test_two_workers_on_two_nodes_trained_the_adapter(demo):
    workers = demo.kube.list("Pod", f"oarlock.dev/trainingjob={JOB}")
    assert len({pod["spec"]["nodeName"] for pod in workers}) == len(workers) == 2
    assert demo.kube.get("TrainingJob", JOB)["status"]["restarts"]["user"] == 0


@pytest.mark.parametrize("model", [ADAPTER, DEPLOYMENT])
def test_decode_gets_the_prompts_kv_from_prefill_and_does_not_compute_it(demo, model):
    def tokens():
        sources = (("prefill", "local_compute"), ("decode", "external_kv_transfer"), ("decode", "local_compute"))
        return [demo.metric(pool, "vllm:prompt_tokens_by_source_total", source=source) for pool, source in sources]

    def ask_through_prefill():
        """A router that has timed a few transfers may find decode alone faster. It tries prefill again each minute."""
        before = tokens()
        fresh = " ".join(str(uuid.uuid4()) for _ in range(9))
        prompt_tokens = streamed(demo, model, f"{fresh}\n{QUESTION}", max_tokens=4)[1].usage.prompt_tokens
        prefilled, transferred, computed = (now - then for now, then in zip(tokens(), before, strict=True))
        return prefilled and (prompt_tokens, transferred, computed)

    prompt_tokens, transferred, computed = eventually(ask_through_prefill, timeout=240)
    # Decode may have the chat template's opening in its own cache, and computes the last token for its logits.
    assert transferred >= prompt_tokens - 128 > 100
    assert computed <= 1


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


def test_a_wrong_key_and_an_unknown_model_are_refused(demo):
    with pytest.raises(openai.AuthenticationError):
        demo.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="nobody"):
        streamed(demo, "nobody")
