"""Adapters on the demo's real vLLM, published as a user would: from outside the cluster, with only a kubeconfig."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from oarlock.adapters import connect
from oarlock.cli.adapters import adapters
from oarlock.demo.first_act import ADAPTER, CATALOG, JOB, MODEL
from oarlock.localcluster.network import CONTROL_ADDRESS
from tests.adapters.folders import adapter_for
from tests.support.operator import as_service_account
from tests.support.s3 import serve_s3
from tests.support.waiting import eventually

# Longer than a block of the prefix cache, which would show if one revision's blocks were used for another.
PROMPT = "The oar dips into the water and the boat moves on. " * 14


@pytest.fixture(scope="module")
def catalog(demo):
    with connect(CATALOG, namespace=demo.kube.namespace, kubeconfig=demo.kube.kubeconfig) as catalog:
        yield catalog


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex[:8]}"


def run(kube, *arguments, kubeconfig=None):
    cluster = [f"--kubeconfig={kubeconfig or kube.kubeconfig}", "-n", kube.namespace, "-o", "json"]
    return CliRunner().invoke(adapters, [*map(str, arguments), *cluster], catch_exceptions=False)


def oarlock(kube, *arguments, **options):
    result = run(kube, *arguments, **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def ask(demo, model):
    reply = demo.http.post("/completions", json={"model": model, "prompt": PROMPT, "max_tokens": 4, "temperature": 0})
    assert reply.status_code == 200, reply.text
    return reply.headers["X-Oarlock-Revision"], reply.json()["choices"][0]["text"]


@contextmanager
def traffic(demo, model):
    """Yields the answers as they come. A failed request fails the test."""
    answers, stop = [], []

    def client():
        while not stop:
            answers.append(ask(demo, model))

    def wait_for(revision):
        eventually(
            lambda: running.result() if running.done() else answers[-1:] and answers[-1][0] == revision, timeout=180
        )

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        try:
            yield answers, wait_for
        finally:
            stop.append(True)
        running.result()


def test_a_prompt_gets_each_revisions_own_answer_through_a_switch_and_a_rollback(demo, catalog, name, tmp_path):
    before = demo.kube.get("AdapterCatalog", CATALOG)["metadata"]["resourceVersion"]
    first, second = (adapter_for(catalog.info(), tmp_path / str(seed), seed) for seed in (1, 2))
    a = oarlock(demo.kube, "publish", name, first)["current"]
    with traffic(demo, name) as (answers, wait_for):
        wait_for(a)
        b = oarlock(demo.kube, "publish", name, second)["current"]
        wait_for(b)
        assert oarlock(demo.kube, "rollback", name)["current"] == a
        wait_for(a)
    texts = dict(answers)
    assert set(answers) == set(texts.items())
    assert texts[a] != texts[b]
    fresh = {"model": f"{name}@{b[:12]}", "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "cache_salt": name}
    assert demo.http.post("/completions", json=fresh).json()["choices"][0]["text"] == texts[b]
    assert demo.kube.get("AdapterCatalog", CATALOG)["metadata"]["resourceVersion"] == before


def test_a_corrupt_revision_fails_with_the_cause_and_the_old_one_keeps_serving(demo, catalog, name, tmp_path):
    good = catalog.publish(name, adapter_for(catalog.info(), tmp_path / "good", 1)).revision
    bad = catalog.publish(name, adapter_for(catalog.info(), tmp_path / "bad", uuid.uuid4().int), share=0).revision
    for file in catalog.location.walk(f"revisions/{bad[:3]}/{bad}"):
        catalog.location.write(file.key, catalog.location.read(file.key)[:-1] + b"!")
    with traffic(demo, name) as (answers, wait_for):
        wait_for(good)
        catalog.promote(name)
        failure = eventually(lambda: catalog.current(name).state.failure, timeout=180)
    assert (failure.revision, catalog.resolve(name)) == (bad, good)
    assert "doesn't match its digest" in failure.cause
    assert {revision for revision, _ in answers} == {good}


def test_the_history_has_the_training_jobs_lineage(demo):
    entries = oarlock(demo.kube, "history", ADAPTER)["items"]
    lineage = next(entry["lineage"] for entry in entries if entry["action"] == "publish")
    assert (lineage["job"], lineage["step"] > 0, lineage["loss"] > 0) == (JOB, True, True)


def test_a_user_needs_the_right_to_run_commands_in_the_namespaces_pods(demo, catalog, name, tmp_path):
    kube, kubeconfig = demo.kube, tmp_path / "kubeconfig"
    rules = [
        {"apiGroups": ["oarlock.dev"], "resources": ["adaptercatalogs"], "verbs": ["get", "list"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "create", "delete"]},
    ]
    metadata = {"name": name}
    kube.create({"kind": "ServiceAccount", "metadata": metadata})
    kube.create({"kind": "Role", "metadata": metadata, "rules": rules})
    binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": [{"kind": "ServiceAccount", "name": name}]}
    kube.create({"kind": "RoleBinding", "metadata": metadata} | binding)
    kubeconfig.write_text(json.dumps(as_service_account(kube, name)))
    eventually(lambda: "pods/exec" in run(kube, "list", kubeconfig=kubeconfig).stderr)

    kube.patch(
        "Role", name, {"rules": [*rules, {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["get", "create"]}]}
    )
    eventually(lambda: ADAPTER in run(kube, "list", kubeconfig=kubeconfig).stdout)
    assert "forbidden" in run(kube.within("default"), "list", kubeconfig=kubeconfig).stderr


def test_a_catalog_in_s3_publishes_what_it_declares_and_outlives_its_resource(cluster, namespace, catalog, tmp_path):
    cluster.add_model("example/billing", adapter_for(catalog.info(), tmp_path / "declared", 1))
    spec = {"baseModel": MODEL, "storage": {"uri": "s3://bucket/adapters", "secretRef": {"name": "s3"}}}
    spec["adapters"] = [{"name": "billing", "source": "hf://example/billing", "pinned": True}]

    def create(name):
        namespace.create({"kind": "AdapterCatalog", "metadata": {"name": name}, "spec": spec})
        namespace.wait_for("AdapterCatalog", name, "Published", timeout=240)
        return namespace.get("AdapterCatalog", name)["status"]["adapters"][0]["revision"]

    with serve_s3(cluster.inside, CONTROL_ADDRESS) as s3:
        namespace.create({"kind": "Secret", "metadata": {"name": "s3"}, "stringData": s3.env})
        declared = create("first")
        trained = oarlock(namespace, "publish", "billing", adapter_for(catalog.info(), tmp_path / "trained", 2))[
            "current"
        ]
        namespace.delete("AdapterCatalog", "first")
        eventually(lambda: not namespace.list("Pod"), "the catalog's pods are gone")
        assert create("second") == declared
        with connect(namespace=namespace.namespace, kubeconfig=namespace.kubeconfig) as found:
            assert [entry.revision for entry in found.history("billing")] == [trained, declared]
            assert found.pins() == ("billing",)
            found.download(declared, tmp_path / "loaded")
