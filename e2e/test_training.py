"""TrainingJobs on real kubelets. Scripts need torch only where torch is the point."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from oarlock.localcluster.cluster import OPERATOR_NAMESPACE
from oarlock.localcluster.commands import ClusterError
from tests.controllers.jobs import job, pods_of
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[1]
RAY_EXAMPLE = ROOT / "manifests/examples/ray"
PATIENCE = 240
JOB_LABEL = "oarlock.dev/trainingjob"

DDP = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    raise ValueError("a bad batch")
model(torch.tensor([dist.get_rank() + 1.0])).backward()
print("mean gradient", model.module.weight.grad.item())
dist.destroy_process_group()
"""


@pytest.fixture
def submit(cluster, namespace):
    files = {"ring.py": (ROOT / "tests/agent/ring.py").read_text(), "ddp.py": DDP}
    namespace.create({"kind": "ConfigMap", "metadata": {"name": "scripts"}, "data": files})

    def submit(command, workers=1, gpus=0, name="job", container=None, spread=False, **spec):
        """Most jobs ask for no GPU, since other tests' deployments may hold some."""
        mounts = [{"name": "scripts", "mountPath": "/scripts"}]
        main = {"image": cluster.images["training"], "command": command, "volumeMounts": mounts, "workingDir": "/tmp"}
        pod = {"volumes": [{"name": "scripts", "configMap": {"name": "scripts"}}]}
        if spread:
            apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {JOB_LABEL: name}}}
            pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
        namespace.create(job(name, workers, gpus, pod=pod, container=main | (container or {}), **spec))

    return submit


def status(kube, name="job"):
    return kube.get("TrainingJob", name).get("status", {})


def training(kube, workers, after=0, name="job"):
    def check():
        now = status(kube, name)
        assert now.get("state") == "Running", now
        return now["workers"] == workers and now["membership"]["generation"] > after and now

    return eventually(check, timeout=PATIENCE, interval=0.25)


def logged(kubectl, pod, pattern):
    def search():
        with contextlib.suppress(ClusterError):  # the kubelet has yet to report that the container started
            return re.findall(pattern, kubectl("logs", pod, "-c", "train"))

    return eventually(search, pattern, PATIENCE, 0.5)


def leader(kube):
    system = kube.within(OPERATOR_NAMESPACE)
    holder = system.get("Lease", "oarlock")["spec"]["holderIdentity"]
    return next(pod for pod in system.list("Pod") if holder.startswith(pod["metadata"]["name"]))


def quietest(kube, pods):
    """The pod whose node can fail without taking the leading operator, or more than it must, with it."""
    load = Counter(pod["spec"].get("nodeName") for pod in kube.within("").list("Pod"))
    load[leader(kube)["spec"]["nodeName"]] += 1000
    return min(pods, key=lambda pod: load[pod["spec"]["nodeName"]])


def test_an_unchanged_torchrun_script_restarts_in_place_after_an_error_and_succeeds(submit, namespace, kubectl):
    submit(["torchrun", "--nproc-per-node=gpu", "/scripts/ddp.py"], workers=2, gpus=1, spread=True)
    namespace.wait_for("TrainingJob", "job", "Succeeded", timeout=PATIENCE)
    pods = pods_of(namespace, "job")
    [failure] = status(namespace)["failures"]
    assert len({pod["spec"]["nodeName"] for pod in pods}) == len(pods) == 2
    assert (failure["cause"], failure["rank"], failure["node"]) == ("User", 1, pods[1]["spec"]["nodeName"])
    assert "ValueError: a bad batch" in failure["message"]
    log = kubectl("logs", failure["pod"], "-c", "train")
    assert log.index("a bad batch") < log.index("mean gradient 1.5")
    assert kubectl("get", "tjob", "job").splitlines()[1].split()[1] == "Succeeded"
    eventually(lambda: all(pod["status"]["phase"] == "Succeeded" for pod in pods_of(namespace, "job")))
    kubectl("delete", "trainingjob", "job")
    eventually(lambda: not namespace.list("Pod"))


def test_rank_zeros_pod_is_replaced_like_any_other_and_a_new_operator_disturbs_nothing(
    submit, kube, namespace, kubectl
):
    submit(["sh", "-c", "torchrun /scripts/ring.py"], workers=2, processesPerWorker=2, failurePolicy={"maxRestarts": 0})
    first, second = training(namespace, 2)["membership"]["pods"]
    logged(kubectl, first, "generation 1 rank 0 of 4")
    kube.within(OPERATOR_NAMESPACE).delete("Pod", leader(kube)["metadata"]["name"])
    logged(kubectl, first, "(?s)Generation 1.*No connection to the operator")
    namespace.delete("Pod", first, grace=0)
    now = training(namespace, 2, after=1)
    assert (now["membership"]["generation"], now["membership"]["pods"][1]) == (2, second)
    assert [failure["pod"] for failure in now["failures"]] == [first]
    logged(kubectl, second, r"generation 2 rank 3 of 4")


@pytest.mark.parametrize("fault", ["freeze", "cut_off", "kill"])
def test_survivors_go_on_in_memory_when_a_node_fails(cluster, submit, kube, namespace, kubectl, fault):
    submit(["python", "/scripts/ring.py", "library"], workers=3, spread=True, failurePolicy={"maxRestarts": 0})
    before = training(namespace, 3, after=1)["membership"]
    namespace.patch("TrainingJob", "job", {"spec": {"workers": {"min": 2, "max": 3}}})
    eventually(lambda: status(namespace).get("progress"))
    victim = quietest(kube, [namespace.get("Pod", name) for name in before["pods"]])
    name, node = victim["metadata"]["name"], cluster.node(victim["spec"]["nodeName"])
    getattr(node, fault)()
    now = training(namespace, 2, after=before["generation"])
    survivors = now["membership"]["pods"]
    assert survivors == [each for each in before["pods"] if each != name]
    assert [(each["pod"], each["cause"]) for each in now["failures"]] == [(name, "Infrastructure")]
    logged(kubectl, survivors[0], rf"generation {now['membership']['generation']} rank 0 of 2 step [1-9]")
    node.recover()
    eventually(lambda: (namespace.get("Pod", name) or {}).get("status", {}).get("phase") != "Running", timeout=PATIENCE)
    assert "state lost" not in kubectl("logs", survivors[0], "-c", "train")
    assert len(status(namespace)["failures"]) == 1


def test_what_can_only_fail_later_shows_in_a_condition_with_its_cause(submit, namespace):
    rows = '{"text": "fine"}\n{"text": \n'
    namespace.create({"kind": "ConfigMap", "metadata": {"name": "data"}, "data": {"rows.jsonl": rows}})
    submit(["python"], name="image", container={"image": "oarlock/absent:1", "imagePullPolicy": "Never"})
    submit(["python"], name="secret", checkpoint={"uri": "s3://bucket/run", "secretRef": {"name": "absent"}})
    submit(["python"], name="volume", checkpoint={"uri": "pvc://absent"})
    submit(["trian.sh"], name="command")
    submit(["python2", "train.py"], name="python")
    namespace.create(yaml.safe_load((RAY_EXAMPLE / "volume.yaml").read_text()))
    for name, key in (("file", "absent.jsonl"), ("row", "rows.jsonl")):
        recipe = {
            "model": {"uri": "hf://HuggingFaceTB/SmolLM2-135M-Instruct"},
            "data": {"configMap": {"name": "data", "key": key}},
            "export": {"uri": "pvc://line-checkpoints"},
        }
        namespace.create({"kind": "TrainingJob", "metadata": {"name": name}, "spec": {"recipe": recipe}})
    for name, type, cause in (
        ("image", "Running", "oarlock/absent:1"),
        ("secret", "Running", 'secret "absent" not found'),
        ("volume", "Scheduled", "absent"),
        ("command", "Failed", "Cannot run 'trian.sh'"),
        ("python", "Failed", "python2"),
        ("file", "Running", "absent.jsonl"),
        ("row", "Failed", "line 2"),
    ):

        def explained(name=name, type=type, cause=cause):
            assert cause in namespace.condition("TrainingJob", name, type).get("message", ""), status(namespace, name)
            return True

        eventually(explained, timeout=PATIENCE, interval=0.25)
        assert status(namespace, name)["restarts"]["user"] == 0


def test_a_ray_train_script_resumes_on_a_new_cluster_after_a_resize(namespace, kubectl):
    kubectl("create", "configmap", "line-script", f"--from-file={RAY_EXAMPLE / 'train.py'}")
    kubectl("apply", "-f", RAY_EXAMPLE / "volume.yaml")
    manifest = yaml.safe_load((RAY_EXAMPLE / "job.yaml").read_text())
    endless_until_resized = "[ $OARLOCK_WORKERS = 1 ] && n=12 || n=100000; EPOCHS=$n exec python /script/train.py"
    manifest["spec"]["template"]["spec"]["containers"][0]["command"] = ["sh", "-c", endless_until_resized]
    namespace.create(manifest)
    head = training(namespace, 2, name="line")["membership"]["pods"][0]
    logged(kubectl, head, "epoch 2 with 2 workers|exited with code")
    assert not status(namespace, "line")["failures"]
    namespace.patch("TrainingJob", "line", {"spec": {"workers": {"min": 1}}})
    eventually(lambda: status(namespace, "line").get("completionTime"), timeout=PATIENCE, interval=0.5)
    assert status(namespace, "line")["state"] == "Succeeded"
    resumed = [int(epoch) for epoch in logged(kubectl, head, r"epoch (\d+) with 1 workers")]
    assert min(resumed) > 0
    assert not status(namespace, "line")["failures"]
