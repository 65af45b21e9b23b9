"""The operator's process, and the status that it keeps."""

import pytest

from oarlock.kube.client import ApiError
from tests.controllers.jobs import GPU, queue
from tests.support.operator import NAMESPACE
from tests.support.waiting import eventually


def test_it_serves_health_and_metrics(operator):
    assert [operator.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    assert operator.metric("oarlock_api_requests_total", resource="pods", method="GET", code="200") >= 1


@pytest.mark.parametrize(
    ("verb", "resource", "subresource"),
    [("get", "secrets", ""), ("list", "secrets", ""), ("create", "pods", "exec"), ("patch", "nodes", "")],
)
def test_its_service_account_lacks_what_it_does_not_need(kube, verb, resource, subresource):
    def allowed(**attributes):
        spec = {"user": f"system:serviceaccount:{NAMESPACE}:oarlock", "resourceAttributes": attributes}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return kube.request("POST", path, json={"spec": spec})["status"]["allowed"]

    assert allowed(verb="create", resource="pods", subresource="binding")
    assert not allowed(verb=verb, resource=resource, subresource=subresource)


def test_a_status_write_follows_the_generation_and_leaves_the_rest_to_its_author(namespace, operator):
    manifest = queue("team", quota={GPU: 4})
    manifest["metadata"] |= {"labels": {"team": "red"}}
    created = namespace.create(manifest, fieldManager="author")
    namespace.wait_for("Queue", "team", "Ready")
    stored = namespace.get("Queue", "team")
    assert stored["metadata"].keys() == created["metadata"].keys()
    assert created["metadata"]["managedFields"][0] in stored["metadata"]["managedFields"]
    assert stored["spec"] == created["spec"]

    namespace.patch("Queue", "team", {"spec": {"weight": 2}})
    eventually(lambda: namespace.get("Queue", "team")["status"]["observedGeneration"] == 2)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"quota": {GPU: "many"}}, "spec.quota"),
        ({"quota": {GPU: -1}}, "spec.quota"),
        ({"weight": 0}, "spec.weight"),
        ({"namespaces": ["Not A Name"]}, "spec.namespaces"),
        ({"quotas": {GPU: 1}}, "spec.quotas"),
    ],
)
def test_a_wrong_queue_is_refused_with_the_field_named(kube, spec, field):
    with pytest.raises(ApiError, match=field):
        kube.create(queue("wrong", **spec))
