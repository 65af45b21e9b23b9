"""Gangs are bound whole, on what is really free, and say why when they can't be."""

from tests.controllers.jobs import (
    GPU,
    foreign_pod,
    job,
    leaving,
    let_terminating_pods_go,
    nodes_of,
    pods_of,
    settle,
    start,
    started,
    unschedulable,
    waits,
)
from tests.support.waiting import eventually

RACK = "example.test/rack"


def test_two_pods_with_room_for_one_are_never_bound_however_often_it_is_tried(namespace, operator):
    namespace.add_node("a", gpus=8)
    namespace.create(job("pair", 2, 8))
    message = waits(namespace, "pair", "NoSuitableNodes")
    assert "number 1 of 1" in message
    for attempt in range(3):
        namespace.patch("Node", "a", {"metadata": {"labels": {"attempt": str(attempt)}}})
        settle(namespace)
        assert nodes_of(namespace, "pair") == []
    eventually(lambda: unschedulable(namespace, "pair") == 2)

    namespace.add_node("b", gpus=8)
    assert sorted(started(namespace, "pair")) == ["a", "b"]
    assert unschedulable(namespace, "pair") == 0


def test_gpus_stay_taken_until_a_deleted_jobs_pods_are_gone(namespace, operator):
    namespace.add_node("a", gpus=8)
    start(namespace, job("old", 1, 8))
    namespace.delete("TrainingJob", "old")
    eventually(lambda: leaving(namespace, "old"))
    namespace.create(job("new", 1, 8))
    namespace.wait_for("TrainingJob", "new", "Scheduled", "False")
    assert nodes_of(namespace, "new") == []

    let_terminating_pods_go(namespace)
    assert started(namespace, "new") == ["a"]


def test_another_schedulers_pod_counts_until_it_finishes(namespace, operator):
    namespace.add_node("a", gpus=8)
    namespace.create(foreign_pod("other", "a", gpus=1))
    namespace.create(job("whole", 1, 8))
    waits(namespace, "whole", "NoRoom")

    namespace.set_pod_status("other", phase="Succeeded")
    assert started(namespace, "whole") == ["a"]


def test_a_node_whose_allocatable_drops_below_its_use_is_full(namespace, operator):
    namespace.add_node("a", gpus=8)
    start(namespace, job("running", 1, 8))
    namespace.patch("Node", "a", {"status": {"allocatable": {GPU: "6"}}}, "status")
    namespace.create(job("six", 1, 6))
    waits(namespace, "six", "NoRoom")
    assert nodes_of(namespace, "running") == ["a"]


def test_a_pod_is_judged_as_admitted(namespace, operator):
    namespace.add_node("small", allocatable={"cpu": "10"}, labels={"sandbox": "yes"})
    namespace.add_node("plain")
    namespace.create(
        {
            "kind": "RuntimeClass",
            "metadata": {"name": namespace.namespace},
            "handler": "runc",
            "overhead": {"podFixed": {"cpu": "8"}},
            "scheduling": {"nodeSelector": {"sandbox": "yes"}},
        }
    )
    defaults = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "4"}}]}
    namespace.create({"kind": "LimitRange", "metadata": {"name": "defaults"}, "spec": defaults})
    probe = foreign_pod("probe", None)
    eventually(lambda: "cpu" in namespace.create(probe, dryRun="All")["spec"]["containers"][0]["resources"]["requests"])
    namespace.create(job("sandboxed", pod={"runtimeClassName": namespace.namespace}))
    assert "cpu" in waits(namespace, "sandboxed", "NoSuitableNodes")

    namespace.add_node("large", allocatable={"cpu": "12"}, labels={"sandbox": "yes"})
    assert started(namespace, "sandboxed") == ["large"]


def test_a_gang_keeps_to_one_rack_and_the_first_gpu_model_that_has_room(namespace, operator):
    layout = {"a1": ("a", "H100"), "b1": ("b", "H100"), "b2": ("b", "A100"), "c1": ("c", "A100"), "c2": ("c", "A100")}
    for name, (rack, model) in layout.items():
        namespace.add_node(name, gpus=2, labels={RACK: rack, "nvidia.com/gpu.product": model})
    nodes = start(namespace, job("close", 4, 1, topology={"required": RACK}, gpuModels=["H100", "A100"]))
    assert nodes in (["c1", "c1", "c2", "c2"], ["c2", "c2", "c1", "c1"])


def test_a_resource_quota_that_admits_half_a_gang_holds_no_gpu_and_is_named(namespace, operator):
    namespace.add_node("a", gpus=8)
    hard = {"hard": {f"requests.{GPU}": "2"}}
    namespace.create({"kind": "ResourceQuota", "metadata": {"name": "team-gpus"}, "spec": hard})
    eventually(lambda: namespace.get("ResourceQuota", "team-gpus")["status"].get("used"))
    namespace.create(job("four", 4, 1))
    assert "team-gpus" in waits(namespace, "four", "ResourceQuota")
    assert nodes_of(namespace, "four") == []
    eventually(lambda: not pods_of(namespace, "four"))

    namespace.patch("ResourceQuota", "team-gpus", {"spec": {"hard": {f"requests.{GPU}": "4"}}})
    assert started(namespace, "four") == ["a"] * 4


def test_an_elastic_job_starts_at_the_size_that_its_resource_quota_allows(namespace, operator):
    namespace.add_node("a", gpus=8)
    namespace.create({"kind": "ResourceQuota", "metadata": {"name": "pods"}, "spec": {"hard": {"pods": "3"}}})
    eventually(lambda: namespace.get("ResourceQuota", "pods")["status"].get("used"))
    assert start(namespace, job("elastic", 2, 1, most=8)) == ["a"] * 3
    assert start(namespace.new_namespace(), job("rest", 5, 1)) == ["a"] * 5


def test_a_gang_is_rolled_back_whole_when_one_bind_is_refused(namespace, operator):
    namespace.add_node("good", gpus=1)
    namespace.add_node("refused", gpus=1)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    validation = {"expression": "object.target.name != 'refused'", "message": "not on this node"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}
    namespace.create({"kind": "ValidatingAdmissionPolicy", "metadata": {"name": "refuse"}, "spec": policy})
    binding = {"policyName": "refuse", "validationActions": ["Deny"]}
    namespace.create({"kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": "refuse"}, "spec": binding})
    try:
        attempt = {"metadata": {"name": "none"}, "target": {"name": "refused"}}
        path = namespace.path("Pod", "none", "binding")
        eventually(lambda: "not on this node" in namespace.http.post(path, json=attempt).text)
        namespace.create(job("pair", 2, 1))
        assert "not on this node" in waits(namespace, "pair", "RolledBack")
        eventually(lambda: nodes_of(namespace, "pair") == [])
    finally:
        namespace.delete("ValidatingAdmissionPolicyBinding", "refuse")
        namespace.delete("ValidatingAdmissionPolicy", "refuse")

    def runs():
        let_terminating_pods_go(namespace)
        return sorted(nodes_of(namespace, "pair")) == ["good", "refused"]

    eventually(runs)


def test_a_lost_pod_is_replaced_in_its_gangs_rack(namespace, operator):
    for name, rack in {"a1": "a", "a2": "a", "a3": "a", "b1": "b"}.items():
        namespace.add_node(name, gpus=1, labels={RACK: rack})
    first, second = start(namespace, job("pair", 2, 1, topology={"required": RACK}))
    namespace.patch("Node", first, {"spec": {"unschedulable": True}})
    namespace.delete("Pod", pods_of(namespace, "pair")[0]["metadata"]["name"], grace=0)
    (spare,) = {"a1", "a2", "a3"} - {first, second}
    eventually(lambda: sorted(nodes_of(namespace, "pair")) == sorted([second, spare]))
