import json

import pytest

from oarlock.kube.client import ApiError
from tests.controllers.jobs import GPU, let_terminating_pods_go
from tests.controllers.serving import COMMIT, KIND, MODEL, NAME, Serving, container, exited, label, name_of
from tests.support.waiting import eventually

CHILDREN = ("Deployment", "Service", "Secret", "NetworkPolicy", "PodDisruptionBudget", "ControllerRevision")
CATALOG = {"baseModel": "example/tiny", "maxRank": 16, "storage": {"uri": "s3://bucket/a", "secretRef": {"name": "s3"}}}


def pool(size=1, **more):
    return {"replicas": {"min": size}} | more


def test_the_shortest_manifest_serves_in_a_restricted_namespace_and_owns_all_that_it_makes(operator, namespace):
    enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace.patch("Namespace", namespace.namespace, {"metadata": {"labels": enforce}})
    namespace.add_node("a")
    serving = Serving(namespace, model={"uri": "hf://example/tiny"})

    (pin,) = serving.bound(1, "app.kubernetes.io/component=pin")
    assert GPU not in json.dumps(container(pin, "download"))
    namespace.set_pod_status(name_of(pin), containerStatuses=[exited("download", 1, "Error: it is gated\n")])
    assert serving.wait_for("Ready", "False", "ContainerFailed").endswith("it is gated")
    assert serving.pods() == []
    namespace.set_pod_status(name_of(pin), phase="Succeeded", containerStatuses=[exited("download", 0, COMMIT)])

    (engine,) = serving.run_to_completion()
    serving.wait_for("Ready", "True", "Serving")
    assert {"name": "OARLOCK_MODEL_URI", "value": MODEL} in container(engine, "download")["env"]
    assert container(engine, "vllm")["resources"]["limits"] == {GPU: "1"}
    assert {"--served-model-name=example/tiny", "--host=127.0.0.1"} <= set(container(engine, "vllm")["args"])
    assert serving.status["url"] == f"http://{NAME}.{namespace.namespace}.svc/v1"
    assert "Serving" in {event["reason"] for event in namespace.events(NAME)}

    key = namespace.get("Secret", serving.status["apiKeySecret"])["data"]["api-key"]
    serving.change(args=["--seed=1"])
    (engine,) = serving.run_to_completion()
    assert {"name": "OARLOCK_MODEL_URI", "value": MODEL} in container(engine, "download")["env"]
    assert namespace.get("Secret", serving.status["apiKeySecret"])["data"]["api-key"] == key
    eventually(lambda: len(namespace.list("ControllerRevision")) == 1)

    uid = namespace.get(KIND, NAME)["metadata"]["uid"]
    for kind in CHILDREN:
        assert {each["metadata"]["ownerReferences"][0]["uid"] for each in namespace.list(kind)} == {uid}, kind
    assert engine["metadata"]["ownerReferences"][0]["uid"] == uid


def test_mistakes_are_refused_at_apply_with_the_field(operator, namespace):
    for spec, complaint in [
        ({"model": {"uri": "example/tiny"}}, "spec.model.uri.*must be hf://"),
        ({"model": {"uri": "pvc://claim/../x"}}, "spec.model.uri.*'..'"),
        ({"model": {"uri": MODEL, "cache": {}}}, "spec.model.cache.*either"),
        ({"model": {"uri": MODEL, "cache": {"hostPath": "/a/../b"}}}, "spec.model.cache.hostPath"),
        ({"args": ["--max-model-len 4096"]}, r"spec.args\[0\].*two items"),
        ({"decode": {"args": ["--port=1"]}}, r"spec.decode.args\[0\].*Oarlock sets"),
        ({"decode": {"nodesPerReplica": 0}}, "spec.decode.nodesPerReplica"),
        ({"decode": {"template": {"spec": {"containers": [{"name": "engine"}]}}}}, "spec.decode.template.*vllm"),
        ({"rollout": {"maxSurge": 0, "maxUnavailable": "0%"}}, "spec.rollout.maxUnavailable.*both"),
        ({"rollout": {"maxSurge": "many"}}, "spec.rollout.maxSurge"),
        ({"prefil": {}}, "spec.prefil"),
    ]:
        with pytest.raises(ApiError, match=complaint):
            Serving(namespace, **spec)


def test_templates_and_arguments_pass_through_and_win(operator, namespace):
    namespace.add_node("a", labels={"gpu": "big"})
    vllm = {
        "name": "vllm",
        "image": "own:1",
        "resources": {"limits": {GPU: 4}},
        "env": [{"name": "HOME", "value": "/h"}],
    }
    template = {"metadata": {"labels": {"team": "x"}}, "spec": {"nodeSelector": {"gpu": "big"}, "containers": [vllm]}}
    model = {"uri": "s3://models/tiny", "secretRef": {"name": "s3"}, "cache": {"hostPath": "/mnt/nvme"}}
    prefill, decode = {"args": ["-tp", "2"]}, {"template": template}
    serving = Serving(
        namespace, model=model, args=["--allowed_media_domains", "a.example"], prefill=prefill, decode=decode
    )
    decode, prefill = serving.bound(2)
    ours = container(decode, "vllm")
    assert (ours["image"], decode["metadata"]["labels"]["team"]) == ("own:1", "x")
    assert [each["value"] for each in ours["env"] if each["name"] == "HOME"] == ["/h"]
    assert "--tensor-parallel-size=4" in ours["args"]
    assert [each for each in ours["args"] if "media" in each] == ["--allowed_media_domains"]
    assert container(prefill, "vllm")["resources"]["limits"] == {GPU: "2"}
    assert ("kv_producer" in str(container(prefill, "vllm")["args"]), "kv_consumer" in str(ours["args"])) == (
        True,
        True,
    )
    assert "envFrom" in container(decode, "download")
    assert "envFrom" not in ours
    folders = [each["hostPath"]["path"] for each in decode["spec"]["volumes"] if "hostPath" in each]
    assert folders == [f"/mnt/nvme/{namespace.namespace}"]


def test_the_first_prefill_and_decode_are_admitted_together_or_not_at_all(operator, namespace):
    namespace.add_node("a", gpus=1)
    serving = Serving(namespace, prefill={}, decode=pool(2))
    eventually(lambda: namespace.condition(KIND, NAME, "Progressing").get("status") == "False")
    assert [("nodeName" in pod["spec"], label(pod, "pool")) for pod in serving.pods()] == [
        (False, "decode"),
        (False, "prefill"),
    ]
    namespace.add_node("b", gpus=2)
    assert len(serving.run_to_completion()) == 3


def test_a_missing_or_unfit_catalog_is_named_and_takes_no_gpu(operator, namespace):
    namespace.add_node("a")
    serving = Serving(namespace, model={"uri": f"hf://other/tiny-fp8@{COMMIT}"}, adapterCatalog="support")
    serving.wait_for("Ready", "False", "CatalogNotFound")
    namespace.create({"kind": "AdapterCatalog", "metadata": {"name": "support"}, "spec": CATALOG})
    assert "variantOf" in serving.wait_for("Ready", "False", "CatalogMismatch")
    serving.change(model={"variantOf": "example/tiny"})
    serving.wait_for("Ready", "False", "CatalogNotReady")
    assert serving.pods() == []
    (check,) = serving.bound(1, "oarlock.dev/adaptercatalog")
    namespace.set_pod_status(name_of(check), phase="Succeeded", containerStatuses=[exited("catalog", 0, "fine")])
    (engine,) = serving.run_to_completion()
    assert {"--enable-lora", "--max-lora-rank=16"} <= set(container(engine, "vllm")["args"])

    namespace.delete("AdapterCatalog", "support")
    serving.wait_for("Progressing", "False", "CatalogNotFound")
    assert namespace.condition(KIND, NAME, "Ready")["status"] == "True"
    assert [name_of(pod) for pod in serving.pods()] == [name_of(engine)]


def test_causes_reach_the_conditions_and_a_lost_engine_is_replaced(operator, namespace):
    namespace.add_node("a")
    serving = Serving(namespace)
    (engine,) = serving.bound(1)
    for reason, message, shown in [
        ("ImagePullBackOff", 'Back-off pulling image "nope"', "ImageUnavailable"),
        ("CreateContainerConfigError", 'secret "token" not found', "CreateContainerConfigError"),
    ]:
        waiting = exited("vllm", 0, "", state={"waiting": {"reason": reason, "message": message}})
        namespace.set_pod_status(name_of(engine), containerStatuses=[waiting])
        assert message in serving.wait_for("Ready", "False", shown)
    crash = exited("vllm", 1, "loading\nValueError: no room for the KV cache\n")
    restarting = crash | {"state": {"running": {}}, "lastState": crash["state"], "restartCount": 1}
    namespace.set_pod_status(name_of(engine), phase="Running", containerStatuses=[restarting])
    assert serving.wait_for("Progressing", "False", "ContainerFailed").endswith(
        ": ValueError: no room for the KV cache"
    )

    namespace.set_pod_status(name_of(engine), phase="Failed", reason="Evicted", message="low on disk")
    (successor,) = eventually(lambda: [pod for pod in serving.pods() if name_of(pod) != name_of(engine)])
    assert [name_of(pod) for pod in serving.run_to_completion()] == [name_of(successor)]
    assert any("low on disk" in event["message"] for event in namespace.events(NAME))


def test_another_owners_service_is_not_taken_over(operator, namespace):
    namespace.create({"kind": "Service", "metadata": {"name": NAME}, "spec": {"ports": [{"port": 1}]}})
    serving = Serving(namespace)
    assert f"Service {NAME} exists" in serving.wait_for("Ready", "False", "NameTaken")
    assert (serving.pods(), namespace.get("Service", NAME)["spec"]["ports"][0]["port"]) == ([], 1)


def test_a_revision_that_fails_leaves_the_old_one_serving_and_mended(operator, namespace):
    namespace.add_node("a")
    serving = Serving(namespace, prefill={}, decode=pool(2))
    old = serving.run_to_completion()
    stable = f"oarlock.dev/revision={label(old[0], 'revision')}"
    serving.change(args=["--kv-cache-dtype=nonsense"])
    decode, prefill = serving.bound(2, "oarlock.dev/vllm," + stable.replace("=", "!="))
    serving.make_ready(decode)
    namespace.set_pod_status(name_of(prefill), containerStatuses=[exited("vllm", 2, "invalid choice")])
    serving.wait_for("Progressing", "False", "ContainerFailed")
    assert [name_of(pod) for pod in serving.pods(stable)] == [name_of(pod) for pod in old]
    assert namespace.condition(KIND, NAME, "Ready")["status"] == "True"

    namespace.delete("Pod", name_of(old[0]), grace=0)
    assert "nonsense" not in json.dumps(serving.bound(3, stable))
    serving.change(args=None)
    assert {name_of(pod) for pod in old[1:]} < {name_of(pod) for pod in serving.run_to_completion()}


def test_a_rollout_on_a_full_cluster_keeps_within_its_bounds(operator, namespace):
    namespace.add_node("a", gpus=4)
    serving = Serving(namespace, prefill={}, decode=pool(3))
    before = serving.run_to_completion()
    least = []

    def watch():
        least.append(sum(pod["status"]["phase"] == "Running" for pod in serving.pods("oarlock.dev/pool=decode")))

    serving.change(args=["--seed=1"])
    after = serving.run_to_completion(watch)
    assert (len(after), min(least)) == (4, 2)
    assert not {label(pod, "revision") for pod in after} & {label(pod, "revision") for pod in before}


def test_scaling_changes_no_revision_and_drains_with_the_whole_grace_period(operator, namespace):
    namespace.add_node("a")
    serving = Serving(namespace)
    (first,) = serving.run_to_completion()
    serving.change(decode=pool(3))
    _, slow, third = serving.bound(3)
    serving.make_ready(third)
    eventually(lambda: serving.status["decode"]["ready"] == 2)
    serving.change(decode=pool(2))
    assert [name_of(pod) for pod in serving.bound(2)] == [name_of(first), name_of(third)]
    assert namespace.get("Pod", name_of(slow))["metadata"]["deletionGracePeriodSeconds"] == 600


def test_a_drain_waits_for_the_only_engines_successor(operator, namespace):
    namespace.add_node("a")
    serving = Serving(namespace)
    (old,) = serving.run_to_completion()
    namespace.add_node("b")
    namespace.patch("Node", "a", {"spec": {"unschedulable": True}})
    (new,) = (pod for pod in serving.bound(2) if pod["spec"]["nodeName"] == "b")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(old)}}
    with pytest.raises(ApiError, match="disruption budget"):
        namespace.request("POST", namespace.path("Pod", name_of(old), "eviction"), json=eviction)
    serving.make_ready(new)
    assert [name_of(pod) for pod in serving.bound(1)] == [name_of(new)]


def test_an_engine_that_tolerates_a_cordon_is_not_moved_round_and_round(operator, namespace):
    namespace.add_node("a")
    serving = Serving(namespace, decode={"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}})
    (first,) = serving.run_to_completion()
    namespace.add_node("b")
    namespace.patch("Node", "a", {"spec": {"unschedulable": True}})
    serving.change(decode=pool(2))
    assert name_of(first) in map(name_of, serving.run_to_completion())


def test_a_replica_of_several_nodes_is_placed_and_restarted_as_one(operator, namespace):
    for node in "ab":
        namespace.add_node(node, gpus=4)
    serving = Serving(namespace, decode={"nodesPerReplica": 2, "args": ["--tensor-parallel-size=4", "-pp=2"]})
    leader, follower = serving.run_to_completion()
    assert {leader["spec"]["nodeName"], follower["spec"]["nodeName"]} == {"a", "b"}
    assert [name_of(pod) for pod in serving.pods("app.kubernetes.io/component=engine")] == [name_of(leader)]
    variables = {each["name"]: each.get("value") for each in container(follower, "vllm")["env"]}
    assert variables["OARLOCK_NODE_RANK"] == "1"
    assert variables["OARLOCK_NODES"].startswith(f"{leader['spec']['hostname']}.{leader['spec']['subdomain']}.")
    assert namespace.get("Service", leader["spec"]["subdomain"])

    namespace.set_pod_status(name_of(follower), containerStatuses=[exited("vllm", 1, "NCCL error")])
    assert serving.wait_for("Progressing", "False", "ReplicaFailed").endswith("NCCL error")
    let_terminating_pods_go(namespace)
    again = serving.run_to_completion()
    assert len({name_of(pod) for pod in (*again, leader, follower)}) == 4

    namespace.delete("Pod", name_of(again[1]), grace=0)
    eventually(lambda: name_of(again[0]) not in map(name_of, serving.pods()))
    assert len(serving.run_to_completion()) == 2
