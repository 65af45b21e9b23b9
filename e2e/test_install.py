"""Upgrading, uninstalling and installing again, under a running job."""

import json
import shutil

from e2e.test_training import training
from oarlock.localcluster import OPERATOR_NAMESPACE
from tests.controllers.jobs import job, pods_of
from tests.support.waiting import eventually
from tools.generate import CHART

RELEASE = ("oarlock", f"--namespace={OPERATOR_NAMESPACE}")


def workers(kube):
    pods = pods_of(kube, "job")
    return [(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["state"]) for pod in pods]


def test_an_upgrade_and_an_uninstall_disturb_no_worker_and_leave_nothing_stuck(cluster, kube, namespace, tmp_path):
    idle = {"image": cluster.images["training"], "command": ["python", "-c", "import signal; signal.pause()"]}
    namespace.create(job("job", 2, 0, container=idle))
    generation = training(namespace, 2)["membership"]["generation"]
    before = eventually(lambda: all("running" in state for _, state in workers(namespace)) and workers(namespace))

    newer = shutil.copytree(CHART, tmp_path / "oarlock")
    definition = newer / "files/crds/trainingjobs.yaml"
    definition.write_text(definition.read_text().replace("shortNames: [tjob]", "shortNames: [tjob, newer]"))
    values = json.dumps({"podAnnotations": {"upgraded": "yes"}})
    try:
        cluster.helm("upgrade", *RELEASE, newer, "--reuse-values", "--values=-", "--wait", input=values)
        assert (
            "newer" in kube.get("CustomResourceDefinition", "trainingjobs.oarlock.dev")["spec"]["names"]["shortNames"]
        )
        cluster.helm("test", *RELEASE)
        namespace.create(job("later", gpus=0))
        namespace.wait_for("TrainingJob", "later", "Scheduled")

        cluster.helm("uninstall", *RELEASE)
        eventually(lambda: not kube.within(OPERATOR_NAMESPACE).list("Pod"))
        namespace.delete("TrainingJob", "later")
        eventually(lambda: not namespace.get("TrainingJob", "later") and not pods_of(namespace, "later"))
    finally:
        cluster.install_chart()

    namespace.patch("TrainingJob", "job", {"spec": {"ttlSecondsAfterFinished": 600}})
    eventually(lambda: namespace.get("TrainingJob", "job")["status"]["observedGeneration"] == 2)
    assert training(namespace, 2)["membership"]["generation"] == generation
    assert workers(namespace) == before
