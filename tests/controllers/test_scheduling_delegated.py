"""Constraints that only kube-scheduler implements are met by kube-scheduler, on the node that Oarlock chose."""

from collections import Counter

from tests.controllers.jobs import (
    foreign_pod,
    job,
    let_terminating_pods_go,
    nodes_of,
    pods_of,
    start,
    started,
    unschedulable,
    waits,
)
from tests.support.waiting import eventually

HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CLAIM = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


def schedulers(kube, name):
    return {pod["spec"]["schedulerName"] for pod in pods_of(kube, name)}


def about(app, key=HOST):
    return {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}]}


def add_claim(kube, storage_class, node=None):
    size = {"storage": "1Gi"}
    common = {"storageClassName": storage_class, "accessModes": ["ReadWriteMany"]}
    if node:
        term = {"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}
        volume = {
            "capacity": size,
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }
        kube.create({"kind": "PersistentVolume", "metadata": {"name": kube.namespace}, "spec": common | volume})
    claim = common | {"resources": {"requests": size}}
    kube.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim})


def add_waiting_class(kube):
    binding = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    kube.create({"kind": "StorageClass", "metadata": {"name": kube.namespace}} | binding)
    return kube.namespace


def test_host_ports_keep_pods_apart_and_off_a_node_that_uses_the_port(namespace, operator):
    port = {"ports": [{"containerPort": 80, "hostPort": 9000}]}
    for name in "abc":
        namespace.add_node(name)
    namespace.create(foreign_pod("holder", "a", gpus=1, container=port))
    assert sorted(start(namespace, job("ports", 2, 1, container=port))) == ["b", "c"]
    assert schedulers(namespace, "ports") == {"default-scheduler"}


def test_pod_affinity_finds_the_one_node_among_many(namespace, operator):
    for index in range(30):
        namespace.add_node(f"n{index}")
    namespace.create(foreign_pod("cache", "n17", labels={"app": "cache"}))
    assert start(namespace, job("near", 2, 1, pod={"affinity": {"podAffinity": about("cache")}})) == ["n17", "n17"]


def test_another_pods_anti_affinity_is_honoured(namespace, operator):
    namespace.add_node("a")
    namespace.add_node("b")
    namespace.create(foreign_pod("loner", "a", gpus=4, affinity={"podAntiAffinity": about("noisy")}))
    assert start(namespace, job("noisy", labels={"app": "noisy"})) == ["b"]
    assert start(namespace, job("quiet")) == ["a"]
    assert schedulers(namespace, "quiet") == {"oarlock"}


def test_a_spread_constraint_beats_packing(namespace, operator):
    for name in "ab":
        namespace.add_node(name)
    spread = {"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {"app": "even"}}
    nodes = start(namespace, job("even", 4, 1, labels={"app": "even"}, pod={"topologySpreadConstraints": [spread]}))
    assert Counter(nodes) == {"a": 2, "b": 2}


def test_a_waiting_delegated_gang_shows_as_unschedulable_and_then_starts(namespace, operator):
    namespace.create(job("ports", container={"ports": [{"containerPort": 80, "hostPort": 9000}]}))
    eventually(lambda: unschedulable(namespace, "ports") == 1)
    namespace.add_node("a")
    assert started(namespace, "ports") == ["a"]


def test_a_bound_volume_decides_the_node_without_kube_scheduler(namespace, operator):
    for name in "abc":
        namespace.add_node(name)
    add_claim(namespace, "static", node="b")
    eventually(lambda: namespace.get("PersistentVolumeClaim", "data")["status"]["phase"] == "Bound")
    assert start(namespace, job("local", 2, 1, pod=CLAIM)) == ["b", "b"]
    assert schedulers(namespace, "local") == {"oarlock"}


def test_a_volume_that_waits_for_its_pod_is_bound_on_the_way(namespace, operator):
    namespace.add_node("a")
    add_claim(namespace, add_waiting_class(namespace), node="a")
    assert start(namespace, job("first", 2, 1, pod=CLAIM)) == ["a", "a"]
    assert namespace.get("PersistentVolumeClaim", "data")["status"]["phase"] == "Bound"


def test_a_missing_claim_is_named_and_holds_no_gpu(namespace, operator):
    namespace.add_node("a")
    namespace.create(job("stuck", 1, 8, pod=CLAIM))
    assert "data does not exist" in waits(namespace, "stuck", "WaitingForVolume")
    assert start(namespace, job("other", 1, 8)) == ["a"]
    assert unschedulable(namespace, "stuck") == 0


def test_a_volume_that_can_never_bind_leaves_other_jobs_unaffected(namespace, operator):
    namespace.add_node("a")
    add_claim(namespace, add_waiting_class(namespace))
    namespace.create(job("stuck", 1, 8, pod=CLAIM))
    eventually(
        lambda: any(
            "oarlock.dev/pinned-to" in pod["metadata"].get("annotations", {}) for pod in pods_of(namespace, "stuck")
        )
    )
    assert start(namespace, job("other", 1, 8)) == ["a"]
    let_terminating_pods_go(namespace)
    eventually(
        lambda: "persistent volumes" in namespace.condition("TrainingJob", "stuck", "Scheduled").get("message", "")
    )
    assert nodes_of(namespace, "stuck") == []
