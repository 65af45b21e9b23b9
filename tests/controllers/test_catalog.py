"""The AdapterCatalog controller, with the test playing the kubelet."""

import pytest

from oarlock.adapters import AdapterError, connect
from oarlock.api.catalog import AdapterCatalog
from oarlock.controllers.catalog.tasks import access_pod
from oarlock.kube.client import ApiError
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("operator")

KIND, DIGEST = "AdapterCatalog", "a" * 64


def catalog(name="support", **spec):
    defaults = {"baseModel": "example/tiny", "storage": {"uri": "pvc://adapters/catalog"}}
    return {"kind": KIND, "metadata": {"name": name}, "spec": defaults | spec}


def pods_that(namespace, command):
    return [pod for pod in namespace.list("Pod") if pod["spec"]["containers"][0]["command"][3] == command]


def end(namespace, pod, message, code=0):
    state = {"terminated": {"exitCode": code, "message": message}}
    container = {"name": "catalog", "image": "x", "imageID": "", "ready": False, "restartCount": 0, "state": state}
    namespace.set_pod_status(
        pod["metadata"]["name"], phase="Running" if code else "Succeeded", containerStatuses=[container]
    )


def finish(namespace, command, message, code=0):
    """Returns the command's arguments."""
    (pod,) = eventually(lambda: pods_that(namespace, command))
    end(namespace, pod, message, code)
    return pod["spec"]["containers"][0]["command"][4:]


def ready(namespace, **spec):
    namespace.create(catalog(**spec))
    arguments = finish(namespace, "check", "The storage is writable")
    namespace.wait_for(KIND, "support", "Ready")
    return arguments


def status(namespace):
    return namespace.get(KIND, "support")["status"]


def test_a_catalog_is_ready_once_a_restricted_pod_has_checked_its_storage(namespace, kube):
    kube.patch(
        "Namespace", namespace.namespace, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    )
    namespace.create(catalog())
    finish(namespace, "check", "Error: can't reach /mnt: Permission denied", code=1)
    assert "Permission denied" in namespace.wait_for(KIND, "support", "Ready", "False", "ContainerFailed")["message"]
    finish(namespace, "check", "The storage is writable")
    namespace.wait_for(KIND, "support", "Ready")
    eventually(lambda: not namespace.list("Pod"))


def test_declared_adapters_are_published_a_few_at_a_time_and_a_bad_one_holds_up_no_other(namespace):
    adapters = [{"name": f"a{number}", "source": f"hf://example/a{number}"} for number in range(6)]
    ready(namespace, adapters=adapters)
    namespace.wait_for(KIND, "support", "Published", "False", "Unschedulable")
    bad = eventually(lambda: len(pods := pods_that(namespace, "publish")) == 4 and pods)[0]
    end(namespace, bad, "Error: adapter_model.bin is a pickle", code=1)

    def others_are_published():
        for pod in pods_that(namespace, "publish"):
            if pod["metadata"]["name"] != bad["metadata"]["name"] and pod["status"]["phase"] == "Pending":
                end(namespace, pod, DIGEST)
        return len(status(namespace).get("adapters", ())) == 5

    eventually(others_are_published)
    assert "is a pickle" in namespace.wait_for(KIND, "support", "Published", "False", "ContainerFailed")["message"]
    assert namespace.condition(KIND, "support", "Ready")["status"] == "True"

    kept = [{"name": each["name"], "source": each["source"]} for each in status(namespace)["adapters"]]
    namespace.patch(KIND, "support", {"spec": {"adapters": kept}})
    namespace.wait_for(KIND, "support", "Published")
    eventually(lambda: not namespace.list("Pod"))
    namespace.patch(KIND, "support", {"spec": {"adapters": [*kept[1:], kept[0] | {"source": "hf://example/new"}]}})
    assert "--source=hf://example/new" in finish(namespace, "publish", "b" * 64)
    eventually(lambda: status(namespace)["adapters"][-1]["revision"] == "b" * 64)


def test_pins_reach_the_storage_without_taking_the_catalog_out_of_service(namespace):
    assert ready(namespace, adapters=[{"name": "billing", "pinned": True}])[-1] == "billing"
    namespace.wait_for(KIND, "support", "Published")
    assert (status(namespace)["pinned"], pods_that(namespace, "pin")) == (["billing"], [])
    namespace.patch(KIND, "support", {"spec": {"adapters": []}})
    namespace.wait_for(KIND, "support", "Published", "False")
    assert namespace.condition(KIND, "support", "Ready")["status"] == "True"
    assert finish(namespace, "pin", "Pinned") == []
    eventually(lambda: not status(namespace)["pinned"])


def test_a_users_access_pod_is_left_alone_until_it_has_ended(namespace):
    ready(namespace)
    resource = AdapterCatalog.model_validate(namespace.get(KIND, "support"))
    pod = namespace.create({"kind": "Pod"} | access_pod(resource, resource.status.image))
    namespace.patch(KIND, "support", {"spec": {"adapters": [{"name": "billing", "pinned": True}]}})
    finish(namespace, "pin", "Pinned")
    eventually(lambda: not pods_that(namespace, "pin"))
    assert pods_that(namespace, "linger")
    end(namespace, pod, "")
    eventually(lambda: not namespace.list("Pod"))


def test_connecting_says_why_there_is_no_catalog_to_use(namespace):
    def cause(name=None):
        with (
            pytest.raises(AdapterError) as refusal,
            connect(name, namespace=namespace.namespace, kubeconfig=namespace.kubeconfig),
        ):
            pass
        return str(refusal.value)

    assert cause() == f"there is no AdapterCatalog in the namespace {namespace.namespace}"
    for name in ("one", "two"):
        namespace.create(catalog(name))
    assert cause().endswith("name one of one, two")
    assert "AdapterCatalog one is not Ready" in cause("one")


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"adapters": [{"name": "billing"}]}, r"spec.adapters\[0\].source"),
        ({"adapters": [{"name": "../billing", "pinned": True}]}, r"spec.adapters\[0\].name"),
        ({"adapters": [{"name": "a", "pinned": True}] * 2}, "Duplicate value"),
        ({"adapters": [{"name": "a", "source": "https://example.com/a"}]}, "must be hf://"),
        ({"storage": {"uri": "pvc://claim/../other"}}, "spec.storage.uri"),
        ({"maxRank": 24}, "spec.maxRank"),
    ],
)
def test_a_wrong_manifest_is_refused_naming_the_field(namespace, spec, field):
    with pytest.raises(ApiError, match=field):
        namespace.create(catalog(**spec), dryRun="All")
