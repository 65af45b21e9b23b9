"""A script on the library, sharded over real nodes, resized and cut off."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.test_training import JOB_LABEL, logged, quietest, status
from tests.controllers.jobs import job
from tests.support.waiting import eventually

TOY = Path(__file__).parents[1] / "tests/training/toy.py"
PATIENCE = 240
SCRIPT = """
import sys, time, torch, toy
from oarlock_workers.training import Run

torch.manual_seed(0)
model = toy.Model()
optimizer, scheduler = toy.optimize(model)
layout = toy.layout(sys.argv[1])
run = Run(model, optimizer, toy.Sentences(), batch_size=11, micro_batch_size=2, scheduler=scheduler, layout=layout)
for step in run.steps(int(sys.argv[2])):
    with step:
        for _, words, targets in step:
            step.backward(*toy.loss_and_tokens(model(words), targets))
        step.commit()
        print(f"step {step.number} loss {step.loss} workers {run.world_size} from {run.origin}", flush=True)
        time.sleep(float(sys.argv[3]))
"""


def commits(log):
    found = re.findall(r"step (\d+) loss (\S+) workers (\d+) from (\w+)", log)
    return [(int(step), float(loss), f"{workers} from {origin}") for step, loss, workers, origin in found]


def test_a_sharded_run_is_resized_live_and_survives_a_partition_with_the_losses_of_an_undisturbed_one(
    cluster, kube, namespace, kubectl
):
    files = {"toy.py": TOY.read_text(), "train.py": SCRIPT}
    namespace.create({"kind": "ConfigMap", "metadata": {"name": "scripts"}, "data": files})
    container = {
        "image": cluster.images["training"],
        "command": ["python", "/scripts/train.py", "fsdp", "1000000", "0.3"],
        "volumeMounts": [{"name": "scripts", "mountPath": "/scripts"}],
    }
    pod = {"volumes": [{"name": "scripts", "configMap": {"name": "scripts"}}]}
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {JOB_LABEL: "job"}}}
    pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    namespace.create(job("job", 2, gpus=0, pod=pod, container=container))  # Other tests' deployments may hold GPUs.

    def stepping(name, state):
        def check():
            found = commits("\n".join(logged(kubectl, name, "step .*")))
            return sum(bool(re.fullmatch(state, each[2])) for each in found[-3:]) == 3 and found

        return eventually(check, f"{name} steps as one of {state}", PATIENCE, 1)

    eventually(lambda: status(namespace).get("progress"), "the first step", PATIENCE, 0.5)
    pods = [namespace.get("Pod", name) for name in status(namespace)["membership"]["pods"]]
    target = quietest(kube, pods)
    victim, survivor = (each["metadata"]["name"] for each in sorted(pods, key=lambda each: each is not target))

    # Raising only the maximum would wait for the scheduler's cooldown between resizes.
    namespace.patch("TrainingJob", "job", {"spec": {"workers": {"min": 3, "max": 3}}})
    grown = stepping(survivor, "3 from memory")
    assert [step for step, _, _ in grown] == list(range(1, len(grown) + 1))
    namespace.patch("TrainingJob", "job", {"spec": {"workers": {"min": 2, "max": 3}}})
    cluster.node(target["spec"]["nodeName"]).cut_off()
    disturbed = stepping(survivor, "2 from (snapshot|memory)")  # the latter if the snapshot is of the last step

    assert status(namespace)["failures"][0]["pod"] == victim
    assert status(namespace)["progress"]["samplesPerSecond"] > 0
    command = [sys.executable, "-c", SCRIPT, "ddp", str(max(disturbed)[0]), "0"]
    expected = {step: loss for step, loss, _ in commits(subprocess.check_output(command, cwd=TOY.parent, text=True))}
    for step, loss, _ in disturbed:
        assert loss == pytest.approx(expected[step], abs=1e-5), step
