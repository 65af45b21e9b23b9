"""TrainingJobs as the scheduler's tests need them. No kubelet runs, so a deleted pod stays until a test lets it go."""

from tests.support.waiting import eventually

GPU = "nvidia.com/gpu"


def job(name, workers=1, gpus=1, *, most=None, pod=None, container=None, labels=None, **spec):
    main = {"name": "train", "image": "example.test/train:1", "command": ["python", "train.py"]}
    main |= {"resources": {"limits": {GPU: gpus}}} | (container or {})
    template = {"metadata": {"labels": labels or {}}, "spec": {"containers": [main]} | (pod or {})}
    sizes = {"min": workers} | ({"max": most} if most else {})
    return {"kind": "TrainingJob", "metadata": {"name": name}, "spec": {"workers": sizes, "template": template} | spec}


def foreign_pod(name, node, gpus=0, labels=None, container=None, **spec):
    main = {"name": "main", "image": "example.test/other:1", "resources": {"limits": {GPU: gpus}}} | (container or {})
    metadata = {"name": name, "labels": labels or {}}
    return {"kind": "Pod", "metadata": metadata, "spec": {"nodeName": node, "containers": [main]} | spec}


def queue(name, **spec):
    return {"kind": "Queue", "metadata": {"name": name}, "spec": spec}


def pods_of(kube, name):
    pods = kube.list("Pod", f"oarlock.dev/trainingjob={name}")
    return sorted(pods, key=lambda pod: int(pod["metadata"]["labels"]["oarlock.dev/index"]))


def is_terminating(pod):
    return "deletionTimestamp" in pod["metadata"]


def nodes_of(kube, name):
    """Where the job's pods are bound and staying, by rank."""
    return [
        pod["spec"]["nodeName"] for pod in pods_of(kube, name) if "nodeName" in pod["spec"] and not is_terminating(pod)
    ]


def leaving(kube, name):
    return [pod for pod in pods_of(kube, name) if is_terminating(pod) and "nodeName" in pod["spec"]]


def let_terminating_pods_go(kube):
    for pod in kube.list("Pod"):
        if is_terminating(pod):
            kube.delete("Pod", pod["metadata"]["name"], grace=0)


def start(kube, manifest):
    kube.create(manifest)
    return started(kube, manifest["metadata"]["name"])


def started(kube, name):
    kube.wait_for("TrainingJob", name, "Scheduled")
    return nodes_of(kube, name)


def waits(kube, name, reason):
    return kube.wait_for("TrainingJob", name, "Scheduled", "False", reason)["message"]


def unschedulable(kube, name):
    conditions = (each for pod in pods_of(kube, name) for each in pod["status"].get("conditions", ()))
    return sum(each["type"] == "PodScheduled" and each.get("reason") == "Unschedulable" for each in conditions)


def settle(kube):
    """Returns once the scheduler has seen every earlier change to pods, and has acted on it."""
    probe = job("probe", pod={"nodeSelector": {"example.test/nowhere": "true"}})
    probe["metadata"] = {"generateName": "probe-"}
    name = kube.create(probe)["metadata"]["name"]
    eventually(lambda: unschedulable(kube, name))
    kube.delete("TrainingJob", name)
