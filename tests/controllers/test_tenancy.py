"""What a user of one namespace can and cannot reach through Oarlock."""

import pytest

from oarlock.kube.client import ApiError
from tests.controllers.jobs import foreign_pod, job, nodes_of, pods_of, settle, start, waits
from tests.support.waiting import eventually


def allowed(kube, user, verb, resource, namespace):
    name, _, subresource = resource.partition("/")
    attributes = {
        "group": "oarlock.dev",
        "resource": name,
        "subresource": subresource,
        "verb": verb,
        "namespace": namespace,
    }
    review = {"spec": {"user": user, "resourceAttributes": attributes}}
    return kube.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", json=review)["status"]["allowed"]


def test_editors_and_viewers_get_oarlocks_resources_in_their_namespace_alone(namespace):
    here = namespace.namespace
    for role in ("edit", "view"):
        binding = {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [{"kind": "User", "name": role}]}
        namespace.create({"kind": "RoleBinding", "metadata": {"name": role}} | binding)
    for resource in ("trainingjobs", "servingdeployments", "adaptercatalogs"):
        eventually(lambda: allowed(namespace, "edit", "create", resource, here))  # noqa: B023
        eventually(lambda: allowed(namespace, "view", "list", resource, here))  # noqa: B023
        assert not allowed(namespace, "view", "create", resource, here)
        assert not allowed(namespace, "edit", "get", resource, "default")
        assert not allowed(namespace, "edit", "patch", f"{resource}/status", here)
    assert not allowed(namespace, "edit", "update", "queues", "")


def test_a_pod_that_copies_anothers_labels_and_owner_neither_joins_nor_disturbs_its_gang(namespace, operator):
    namespace.add_node("a", gpus=4)
    start(namespace, job("victim", 2, 1))
    before = pods_of(namespace, "victim")
    other = namespace.new_namespace()
    copied = {field: before[0]["metadata"][field] for field in ("labels", "ownerReferences")}
    for name, node in (("unbound", None), ("bound", "a")):
        forged = foreign_pod(name, node, gpus=1, schedulerName="oarlock")
        # The finalizer keeps the garbage collector from hiding the outcome.
        forged["metadata"] |= copied | {"finalizers": ["example.test/keep"]}
        other.create(forged)
    try:
        settle(namespace)
        assert "nodeName" not in other.get("Pod", "unbound")["spec"]
        assert pods_of(namespace, "victim") == before
        assert namespace.condition("TrainingJob", "victim", "Scheduled")["message"] == "2 pods are bound to a."
    finally:
        for name in ("unbound", "bound"):
            other.patch("Pod", name, {"metadata": {"finalizers": None}})


def test_a_job_gets_no_pod_that_its_namespace_would_refuse(namespace, operator):
    namespace.add_node("a")
    restricted = namespace.new_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    restricted.create(job("escape", pod={"hostPID": True}))
    assert "violates PodSecurity" in waits(restricted, "escape", "PodRefused")
    assert pods_of(restricted, "escape") == []
    assert start(restricted, job("plain")) == ["a"]


def test_a_template_cannot_pin_its_own_pod_past_the_scheduler(namespace, operator):
    namespace.add_node("a", gpus=1)
    for field in ({"nodeName": "a"}, {"schedulerName": "default-scheduler"}):
        with pytest.raises(ApiError, match=next(iter(field))):
            namespace.create(job("direct", pod=field))
    forged = job("pinned", 1, 2)
    forged["spec"]["template"]["metadata"]["annotations"] = {"oarlock.dev/pinned-to": "a"}
    namespace.create(forged)
    waits(namespace, "pinned", "NoSuitableNodes")
    assert start(namespace, job("honest")) == ["a"]
    assert nodes_of(namespace, "pinned") == []


@pytest.mark.parametrize(
    "reference",
    [
        {"publish": {"catalog": "other/catalog", "adapter": "a"}},
        {"checkpoint": {"uri": "s3://bucket/run", "secretRef": {"name": "keys", "namespace": "other"}}},
        {"checkpoint": {"uri": "s3://bucket/run", "secretRef": {"name": "../other/keys"}}},
        {"checkpoint": {"uri": "pvc://claim/../../other"}},
    ],
)
def test_a_reference_cannot_name_another_namespace(kube, reference):
    with pytest.raises(ApiError, match=f"spec.{next(iter(reference))}"):
        kube.create(job("curious", **reference), dryRun="All")
