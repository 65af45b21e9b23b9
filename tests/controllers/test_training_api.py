"""What the API server makes of a TrainingJob, and the pods that it gets."""

import json

import pytest

from oarlock.kube.client import ApiError
from tests.controllers.jobs import job, pods_of
from tests.support.waiting import eventually

RECIPE = {
    "model": {"uri": "hf://org/model"},
    "data": {"configMap": {"name": "data", "key": "chats.jsonl"}},
    "export": {"uri": "pvc://results/$(HOME)"},
}


def manifest(name="job", **spec):
    return {"kind": "TrainingJob", "metadata": {"name": name}, "spec": spec}


def template(**container):
    return {"spec": {"containers": [{"name": "train"} | container]}}


SCRIPT = template(image="example.test/train:1", command=["python", "train.py"])
PUBLISH = {"catalog": "support", "adapter": "billing"}
MISTAKES = [
    (manifest(), "spec.template", "needs a command"),
    (manifest(template=template(image="x", args=["train.py"])), "spec.template", "cannot see the image's entrypoint"),
    (manifest(template=template(command=["python"])), "spec.template", "needs an image"),
    (manifest(template=template(image="x", comand=["python"])), "comand", "unknown field"),
    (manifest("a.b", template=SCRIPT), "metadata.name", "lowercase letters"),
    (manifest(template=SCRIPT, workers={"min": 0}), "spec.workers.min", "greater than or equal to 1"),
    (manifest(template=SCRIPT, workers={"min": 4, "max": 2}), "spec.workers.max", "at least min"),
    (manifest(template=SCRIPT, workers={"min": 2, "max": 5, "multipleOf": 2}), "spec.workers.max", "multiple"),
    (manifest(template=SCRIPT, failurePolicy={"fatalExitCodes": [0]}), "fatalExitCodes[0]", "greater than"),
    (manifest(template=SCRIPT, checkpoint={"uri": "/tmp/x"}), "spec.checkpoint.uri", "pvc://"),
    (manifest(template=SCRIPT, runtime="ray", processesPerWorker=2), "spec.processesPerWorker", "only for runtime"),
    (manifest(template=SCRIPT, recipe=RECIPE), "spec.template", "takes no command"),
    (manifest(recipe=RECIPE | {"export": None}), "spec.recipe", "result would be lost"),
    (manifest(recipe=RECIPE | {"data": {}}), "spec.recipe.data", "either uri or configMap"),
    (manifest(recipe=RECIPE | {"method": "full"}, publish=PUBLISH), "spec.publish", "only adapters"),
    (manifest(recipe=RECIPE | {"method": "full", "lora": {}}), "spec.recipe.lora", "only for method lora"),
]


@pytest.mark.parametrize(("wrong", "field", "why"), MISTAKES, ids=[f"{field} {why}" for _, field, why in MISTAKES])
def test_a_wrong_manifest_is_refused_naming_the_field(kube, wrong, field, why):
    with pytest.raises(ApiError) as refusal:
        kube.create(wrong, dryRun="All")
    assert field in refusal.value.message
    assert why in refusal.value.message


def test_the_shortest_manifests_get_pods_that_pass_the_restricted_level(namespace, operator):
    restricted = namespace.new_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    restricted.create(manifest("script", template=SCRIPT))
    restricted.create(manifest("recipe", recipe=RECIPE))
    [script] = eventually(lambda: pods_of(restricted, "script"))
    [recipe] = eventually(lambda: pods_of(restricted, "recipe"))

    assert script["spec"]["containers"][0]["command"][-3:] == ["--", "python", "train.py"]
    tokens = [source for each in script["spec"]["volumes"] for source in each.get("projected", {}).get("sources", ())]
    assert [token["serviceAccountToken"]["audience"] for token in tokens] == ["oarlock.dev/coordinator"]

    [trainer] = recipe["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in trainer["env"]}
    assert (trainer["image"], trainer["resources"]["limits"]) == (
        operator.settings["images"]["training"],
        {"nvidia.com/gpu": "1"},
    )
    assert json.loads(variables["OARLOCK_RECIPE"])["method"] == "lora"
    assert variables["OARLOCK_DATA_URI"].endswith("/chats.jsonl")
    assert variables["OARLOCK_EXPORT_URI"].endswith("/$$(HOME)")


def test_a_job_that_starts_costs_one_create_and_one_bind_for_each_pod_and_one_status_write(namespace, operator):
    def writes():
        kinds = (("POST", "pods"), ("PATCH", "pods"), ("PATCH", "trainingjobs"))
        return [operator.metric("oarlock_api_requests_total", method=verb, resource=kind) for verb, kind in kinds]

    namespace.add_node("node", gpus=9)
    namespace.create(job("first"))
    namespace.wait_for("TrainingJob", "first", "Scheduled")
    before = writes()
    namespace.create(job("second", 4, gpus=2))
    namespace.wait_for("TrainingJob", "second", "Scheduled")
    eventually(lambda: [now - then for now, then in zip(writes(), before, strict=True)] == [8, 0, 1])
    assert "--gpus=2" in pods_of(namespace, "second")[0]["spec"]["containers"][0]["command"]
    assert namespace.get("TrainingJob", "second")["status"]["state"] == "Starting"


def test_a_job_that_publishes_waits_for_its_catalog(namespace, operator):
    namespace.create(job("job", publish=PUBLISH))
    assert "support" in namespace.wait_for("TrainingJob", "job", "Scheduled", "False", "CatalogNotFound")["message"]
    storage = {"baseModel": "org/model", "storage": {"uri": "pvc://adapters"}}
    namespace.create({"kind": "AdapterCatalog", "metadata": {"name": "support"}, "spec": storage})
    namespace.wait_for("TrainingJob", "job", "Scheduled", "False", "CatalogNotReady")
    assert not pods_of(namespace, "job")
