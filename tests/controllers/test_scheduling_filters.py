"""Oarlock's filters accept a pod on a node exactly when kube-scheduler does."""

import random

from oarlock import scheduler as core
from oarlock.controllers.pod import reduce_pod
from tests.support.waiting import eventually

CASES = 150
KEYS = ["zone", "size"]
VALUES = ["1", "2", "10", "x"]
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
AMOUNTS = {
    "cpu": ["100m", "1", "1500m"],
    "memory": ["1Gi", "1G", "1536Mi"],
    "ephemeral-storage": ["1Gi", "2Gi"],
    "nvidia.com/gpu": ["1", "2"],
    "amd.com/gpu": ["1"],
    "nvidia.com/mig-1g.10gb": ["1", "3"],
    "rdma/hca": ["1"],
}
ALLOCATABLE = {
    "cpu": ["2", "3100m", "8"],
    "memory": ["3G", "3Gi", "8Gi"],
    "ephemeral-storage": ["3Gi", "8Gi"],
    "nvidia.com/gpu": ["2", "4", "8"],
    "amd.com/gpu": ["0", "2", "4"],
    "nvidia.com/mig-1g.10gb": ["3", "7"],
    "rdma/hca": ["1", "4"],
    "pods": ["1", "2", "110", "110"],
}


def some(draw, make, weights=(6, 3, 1)):
    return [make() for _ in range(draw.choices(range(len(weights)), weights)[0])]


def container(draw, name, **fields):
    limits = {resource: draw.choice(amounts) for resource, amounts in AMOUNTS.items() if draw.random() < 0.3}
    return {"name": name, "image": "example.test/any:1", "resources": {"limits": limits}} | fields


def requirement(draw):
    operator = draw.choice(["In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
    values = {"In": draw.sample(VALUES, 3), "NotIn": draw.sample(VALUES, 1), "Gt": ["1"], "Lt": ["10"]}.get(
        operator, []
    )
    return {"key": draw.choice(KEYS), "operator": operator, "values": values}


def toleration(draw):
    key = draw.choice(["", "spot", "spot", "gpu", "node.kubernetes.io/unschedulable"])
    how = {"operator": "Exists"} if not key or draw.random() < 0.5 else {"value": draw.choice("ab")}
    return {"key": key, "effect": draw.choice(["", "", *EFFECTS])} | how


def pod_spec(draw, node, runtime_class):
    sidecar = [{}, {"restartPolicy": "Always"}]
    spec = {
        "containers": [container(draw, f"main-{index}") for index in range(draw.choice([1, 1, 2]))],
        "initContainers": [
            container(draw, f"init-{index}", **draw.choice(sidecar)) for index in range(draw.randrange(4))
        ],
        "nodeSelector": {"case": node} | dict(some(draw, lambda: (draw.choice(KEYS), draw.choice(VALUES)), (9, 1))),
        "tolerations": some(draw, lambda: toleration(draw), (2, 4, 4)),
    }
    field = {"key": "metadata.name", "operator": draw.choice(["In", "NotIn"]), "values": [node]}
    terms = [{"matchExpressions": [requirement(draw)]}, {"matchExpressions": [requirement(draw), requirement(draw)]}]
    if chosen := some(draw, lambda: draw.choice([*terms, {"matchFields": [field]}])):
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": chosen}}
        spec["affinity"] = {"nodeAffinity": required}
    return spec | ({"runtimeClassName": runtime_class} if draw.random() < 0.3 else {})


def add_case(kube, draw, name):
    """A node with perhaps one pod on it, and a pod that can go nowhere else."""
    labels = {"case": name} | {key: draw.choice(VALUES) for key in KEYS if draw.random() < 0.8}
    taints = [
        {"key": key, "value": draw.choice("ab"), "effect": draw.choice(EFFECTS)}
        for key in ("spot", "gpu")
        if draw.random() < 0.2
    ]
    allocatable = {resource: draw.choice(amounts) for resource, amounts in ALLOCATABLE.items()}
    node = kube.add_node(name, labels=labels, taints=taints, allocatable=allocatable)
    if draw.random() < 0.1:
        node = kube.patch("Node", name, {"spec": {"unschedulable": True}})
    resident = {"nodeName": name, "containers": [container(draw, "main")], "tolerations": [{"operator": "Exists"}]}
    residents = some(
        draw, lambda: kube.create({"kind": "Pod", "metadata": {"generateName": "resident-"}, "spec": resident}), (1, 1)
    )
    return node, residents, pod_spec(draw, name, kube.namespace)


def oarlock_accepts(node, residents, pod):
    snapshot = core.Snapshot(core.Policy())
    snapshot.put_node(core.node_from(node))
    for resident in map(reduce_pod, residents):
        snapshot.occupy(resident.uid, core.Pod(resident.node, core.requests_of(resident.demand.pod)))
    snapshot.put_gang(core.Gang("case", (core.Part("pod", core.shape_from(reduce_pod(pod).as_json(), []), 1),)))
    return bool(core.cycle(snapshot, 0).decisions)


def test_the_filters_agree_with_kube_scheduler_on_generated_cases(namespace):
    overhead = {"handler": "runc", "overhead": {"podFixed": {"cpu": "600m", "memory": "512Mi"}}}
    namespace.create({"kind": "RuntimeClass", "metadata": {"name": namespace.namespace}} | overhead)
    draw = random.Random(7)
    cases = {f"case-{index}": add_case(namespace, draw, f"case-{index}") for index in range(CASES)}
    ours = {
        name: oarlock_accepts(
            node, residents, namespace.create({"kind": "Pod", "metadata": {"name": name}, "spec": spec})
        )
        for name, (node, residents, spec) in cases.items()
    }

    def agree():
        pods = [pod for pod in namespace.list("Pod") if pod["metadata"]["name"] in cases]
        judged = [pod for pod in pods if pod["status"].get("conditions")]
        assert {pod["metadata"]["name"]: "nodeName" in pod["spec"] for pod in judged} == ours
        return True

    eventually(agree, interval=0.5)
    assert CASES / 5 < sum(ours.values()) < CASES * 4 / 5
