import pytest

from oarlock.scheduler import (
    Gang,
    Part,
    Repellers,
    Snapshot,
    budget_from,
    cycle,
    node_from,
    parse_amounts,
    requests_of,
    shape_from,
    why_delegated,
)
from oarlock.scheduler.resources import size_of

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ZONE, OLD_ZONE = "topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"
SELF = {"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": "rack"}


def container(cpu, **more):
    return {"name": "main", "resources": {"requests": {"cpu": cpu}}, **more}


def pod(namespace="team", **spec):
    return {
        "metadata": {"namespace": namespace, "labels": {"app": "a"}},
        "spec": {"containers": [container(1)], **spec},
    }


def affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(key, operator, *values, kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": list(values)}]}


def is_placed(raw_pod, labels=None, spec=None, status=None, volumes=()):
    snapshot = Snapshot()
    status = {"allocatable": {"cpu": "4", "pods": "110"}, **(status or {})}
    snapshot.put_node(node_from({"metadata": {"name": "node", "labels": labels}, "spec": spec, "status": status}))
    snapshot.put_gang(Gang("gang", (Part("main", shape_from(raw_pod, volumes), 1),)))
    return bool(cycle(snapshot, 0).decisions)


@pytest.mark.parametrize(
    ("resource", "quantity", "amount"),
    [
        ("cpu", "1.1", 1100),
        ("cpu", "250m", 250),
        ("cpu", "100u", 1),
        ("cpu", 2, 2000),
        ("memory", "1.5Gi", 3 * 2**29),
        ("memory", "129e6", 129_000_000),
        ("memory", "1E", 10**18),
        ("memory", "1500m", 2),
        ("rdma/hca", "1k", 1000),
    ],
)
def test_quantities_are_exact_and_round_up(resource, quantity, amount):
    assert parse_amounts({resource: quantity}) == {resource: amount}


@pytest.mark.parametrize("quantity", ["", "8 GPUs", "1GB", "1e999999999"])
def test_a_bad_quantity_is_named(quantity):
    with pytest.raises(ValueError, match="is not a quantity of memory"):
        parse_amounts({"memory": quantity})


@pytest.mark.parametrize(
    ("resource", "size"),
    [("amd.com/gpu", 2), ("habana.ai/gaudi", 2), ("nvidia.com/mig-3g.40gb", 6 / 7), ("rdma/hca", 1)],
)
def test_any_vendors_accelerator_counts_as_gpus(resource, size):
    assert size_of((("cpu", 16_000), (resource, 2))) == pytest.approx(size)


@pytest.mark.parametrize(
    ("spec", "cores"),
    [
        ({"containers": [container(1), container(2)]}, 3),
        ({"initContainers": [container(4), container(2)]}, 4),
        ({"initContainers": [container(2, restartPolicy="Always")]}, 3),
        ({"initContainers": [container(2, restartPolicy="Always"), container(4)]}, 6),
        ({"initContainers": [container(4), container(2, restartPolicy="Always")]}, 4),
        ({"initContainers": [container(4)], "overhead": {"cpu": "1"}}, 5),
        ({"resources": {"requests": {"cpu": "6"}}, "overhead": {"cpu": "1"}}, 7),
    ],
)
def test_a_pod_is_counted_as_the_kubelet_counts_it(spec, cores):
    assert requests_of(pod(**spec)) == (("cpu", cores * 1000), ("pods", 1))


def test_a_pod_that_is_being_resized_counts_at_what_it_still_holds():
    assert dict(requests_of(pod() | {"status": {"containerStatuses": [container(3)]}}))["cpu"] == 3000
    refused = {
        "containerStatuses": [container(0.5)],
        "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}],
    }
    assert dict(requests_of(pod() | {"status": refused}))["cpu"] == 500


@pytest.mark.parametrize(
    ("spec", "placed"),
    [
        ({"nodeSelector": {"size": "8"}}, True),
        ({"nodeSelector": {"size": "8", "other": ""}}, False),
        ({"nodeSelector": {"size": "9"}, **affinity(term("size", "Exists"))}, False),
        (affinity(term("size", "In", "4"), term("size", "In", "8", "8")), True),
        (affinity(term("absent", "NotIn", "x")), True),
        (affinity(term("size", "DoesNotExist")), False),
        (affinity(term("size", "Gt", "7")), True),
        (affinity(term("size", "Lt", "8")), False),
        (affinity(term("word", "Gt", "0")), False),
        (affinity(term("metadata.name", "In", "node", kind="matchFields")), True),
        (affinity(term("size", "Exists") | term("metadata.name", "NotIn", "node", kind="matchFields")), False),
        (affinity({}), False),
        ({"containers": [{"resources": {"requests": {"rdma/hca": "1"}}}]}, False),
        ({"containers": [{"resources": {"requests": {"rdma/hca": "0"}}}]}, True),
    ],
)
def test_selectors_affinity_and_resources_filter_nodes(spec, placed):
    assert is_placed(pod(**spec), {"size": "8", "word": "1_0"}) == placed


@pytest.mark.parametrize(
    ("toleration", "placed"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "team", "operator": "Exists"}, True),
        ({"key": "team", "value": "a"}, True),
        ({"key": "team", "value": "b"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"key": "team", "value": "a", "effect": "NoSchedule"}, False),
    ],
)
def test_a_taint_needs_a_matching_toleration(toleration, placed):
    taints = [{"key": "team", "value": "a", "effect": "NoExecute"}]
    assert is_placed(pod(tolerations=[toleration]), spec={"taints": taints}) == placed


def test_a_node_that_is_cordoned_unready_or_out_of_pod_slots_takes_nothing():
    assert not is_placed(pod(), spec={"unschedulable": True})
    assert not is_placed(pod(), status={"conditions": [{"type": "Ready", "status": "Unknown"}]})
    assert not is_placed(pod(), status={"allocatable": {"cpu": "4", "pods": "0"}})
    assert is_placed(pod(tolerations=[{"operator": "Exists"}]), spec={"unschedulable": True})


@pytest.mark.parametrize(
    ("volume", "labels", "placed"),
    [
        ({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term(ZONE, "In", "a")]}}}}, {ZONE: "a"}, True),
        ({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term(ZONE, "In", "a")]}}}}, {ZONE: "b"}, False),
        ({"metadata": {"labels": {ZONE: "a__b"}}}, {ZONE: "b"}, True),
        ({"metadata": {"labels": {ZONE: "a"}}}, {ZONE: "b"}, False),
        ({"metadata": {"labels": {OLD_ZONE: "a"}}}, {ZONE: "a"}, True),
        ({"metadata": {"labels": {ZONE: "a"}}}, {}, True),
    ],
)
def test_a_bound_volume_keeps_a_pod_in_its_zone(volume, labels, placed):
    assert is_placed(pod(), labels, volumes=[volume]) == placed


def test_equal_pods_share_one_shape_and_pods_that_repel_each_other_say_so():
    assert shape_from(pod()) is shape_from(pod())
    assert shape_from(pod(affinity={"podAntiAffinity": {REQUIRED: [SELF]}})).apart == ("rack",)
    assert shape_from(pod(containers=[container(1, ports=[{"hostPort": 80}])])).apart == ("kubernetes.io/hostname",)
    assert shape_from(pod(topologySpreadConstraints=[SELF])).spread == ("rack",)


def test_a_budget_whose_status_is_stale_allows_nothing():
    raw = {"metadata": {"namespace": "team", "name": "guard", "generation": 2}, "spec": {"selector": {}}}
    for seen, allowed in ((1, 0), (2, 3)):
        assert budget_from(raw | {"status": {"observedGeneration": seen, "disruptionsAllowed": 3}}).allowed == allowed


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"resourceClaims": [{"name": "gpu"}]}, "resource claims"),
        ({"topologySpreadConstraints": [SELF]}, "spread"),
        ({"affinity": {"podAffinity": {REQUIRED: [SELF]}}}, "pod affinity"),
        ({"containers": [container(1, ports=[{"hostPort": 80}])]}, "host ports"),
        ({"hostNetwork": True, "initContainers": [container(1, ports=[{"containerPort": 80}])]}, "host ports"),
        ({"volumes": [{"name": "v", "ephemeral": {}}]}, "type ephemeral"),
        ({"volumes": [{"name": "v", "iscsi": {"lun": 0}}]}, "type iscsi"),
        ({"tolerations": [{"key": "k", "operator": "Gt", "value": "1"}]}, "compares numbers"),
        ({"somethingNew": {"a": 1}}, "somethingNew"),
    ],
)
def test_what_the_core_does_not_check_is_delegated(spec, cause):
    assert cause in why_delegated(pod(**spec))


def test_an_ordinary_pod_is_bound_directly():
    volumes = [{"name": "shm", "emptyDir": {}}, {"name": "token", "projected": {}}]
    ordinary = pod(volumes=volumes, containers=[container(1, ports=[{"containerPort": 80}])], **affinity({}))
    assert why_delegated(ordinary, repellers=Repellers()) is None


@pytest.mark.parametrize(
    ("phase", "mode", "source", "cause"),
    [
        ("Bound", "ReadWriteMany", {"nfs": {}}, None),
        ("Bound", "ReadWriteMany", {"csi": {"driver": "files"}}, None),
        ("Pending", "ReadWriteMany", {"nfs": {}}, "not bound"),
        ("Bound", "ReadWriteOncePod", {"nfs": {}}, "only one pod"),
        ("Bound", "ReadWriteOnce", {"csi": {"driver": "disks"}}, "attached volumes"),
        ("Bound", "ReadWriteOnce", {"awsElasticBlockStore": {}}, "attached volumes"),
    ],
)
def test_a_claim_is_delegated_unless_only_its_zone_matters(phase, mode, source, cause):
    claim = {"spec": {"volumeName": "pv", "accessModes": [mode]}, "status": {"phase": phase}}
    user = pod(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    found = why_delegated(user, {"data": claim}, {"pv": {"spec": source}}, {"disks"})
    assert found is None if cause is None else cause in found


def test_another_pods_anti_affinity_binds_a_newcomer_for_as_long_as_that_pod_lives():
    repellers = Repellers()
    for key in ("one", "two"):
        repellers.put(key, pod(affinity={"podAntiAffinity": {REQUIRED: [SELF]}}))
    assert why_delegated(pod("elsewhere"), repellers=repellers) is None
    for key in ("one", "two"):
        assert "anti-affinity" in why_delegated(pod(), repellers=repellers)
        repellers.remove(key)
    assert why_delegated(pod(), repellers=repellers) is None
