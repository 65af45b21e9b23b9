"""From Kubernetes objects, as the API server sends them, to the scheduler's types."""

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from oarlock.scheduler.model import Budget, Node, Requirement, Rules, Shape, Taint, Term, Toleration, selects
from oarlock.scheduler.resources import Requests, as_requests, parse_amounts

Raw = Mapping[str, Any]

GPU_MODEL_LABELS = (
    "oarlock.dev/gpu-model",
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "beta.amd.com/gpu.product-name",
    "gpu.intel.com/product",
    "habana.ai/product.name",
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-tpu-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
"""The first of these that a node has names its GPU model."""

_HOSTNAME = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_ZONE_LABELS = {
    f"{prefix}/{level}": f"topology.kubernetes.io/{level}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for level in ("zone", "region")
}


def dig(raw: Raw | None, *path: str) -> Any:
    """The value at a path, or None where the path ends early."""
    value: Any = raw
    for key in path:
        value = (value or {}).get(key)
    return value


def node_from(raw: Raw) -> Node:
    labels = {sys.intern(key): sys.intern(value) for key, value in (dig(raw, "metadata", "labels") or {}).items()}
    taints = {
        Taint(taint["key"], taint.get("value") or "", taint["effect"]) for taint in dig(raw, "spec", "taints") or ()
    }
    if dig(raw, "spec", "unschedulable"):
        taints.add(Taint("node.kubernetes.io/unschedulable"))
    # Kubernetes adds these taints itself, but a moment after the condition changes.
    for condition in dig(raw, "status", "conditions") or ():
        if condition["type"] == "Ready" and condition["status"] != "True":
            taints.add(Taint(f"node.kubernetes.io/{'not-ready' if condition['status'] == 'False' else 'unreachable'}"))
    return Node(
        name=raw["metadata"]["name"],
        allocatable=parse_amounts(dig(raw, "status", "allocatable")),
        labels=labels,
        taints=tuple(sorted(taints)),
        gpu_model=next((labels[key] for key in GPU_MODEL_LABELS if key in labels), ""),
    )


def requests_of(pod: Raw) -> Requests:
    """What the pod takes from its node, counted as the kubelet and kube-scheduler count it."""
    spec = pod["spec"]
    statuses = {
        status["name"]: status
        for kind in ("containerStatuses", "initContainerStatuses")
        for status in dig(pod, "status", kind) or ()
    }
    infeasible = any(
        condition["type"] == "PodResizePending" and condition.get("reason") == "Infeasible"
        for condition in dig(pod, "status", "conditions") or ()
    )

    def requested(container: Raw) -> dict[str, int]:
        """While a container is resized in place, it counts at the larger of what it has and what it asks for."""
        asked = parse_amounts(dig(container, "resources", "requests"))
        status = statuses.get(container.get("name"))
        if not status or status.get("resources") is None:
            return asked
        held = _larger(
            parse_amounts(dig(status, "resources", "requests")), parse_amounts(status.get("allocatedResources"))
        )
        return held if infeasible else _larger(asked, held)

    sidecars: dict[str, int] = {}
    start_up: dict[str, int] = {}
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars = _sum(sidecars, requested(container))
        else:
            start_up = _larger(start_up, _sum(sidecars, requested(container)))
    running = sidecars
    for container in spec.get("containers") or ():
        running = _sum(running, requested(container))
    total = _larger(running, start_up) | parse_amounts(dig(spec, "resources", "requests"))
    return as_requests(_sum(total, parse_amounts(spec.get("overhead"))) | {"pods": 1})


def shape_from(pod: Raw, volumes: Iterable[Raw] = ()) -> Shape:
    """The shape of an admitted pod, given the PersistentVolumes that its claims are bound to."""
    spec = pod["spec"]
    required: list[tuple[Term, ...]] = []
    if selector := spec.get("nodeSelector"):
        required.append((label_selector({"matchLabels": selector}),))
    affinity = dig(spec, "affinity", "nodeAffinity") or {}
    if affinity.get(_REQUIRED) is not None:
        required.append(_node_terms(affinity[_REQUIRED]))
    for volume in volumes:
        required += _volume_rules(volume)
    preferred = tuple(
        (wish["weight"], _node_term(wish.get("preference") or {}))
        for wish in affinity.get("preferredDuringSchedulingIgnoredDuringExecution") or ()
    )
    tolerations = {
        Toleration(
            raw.get("key") or "", raw.get("operator") or "Equal", raw.get("value") or "", raw.get("effect") or ""
        )
        for raw in spec.get("tolerations") or ()
    }
    labels = dig(pod, "metadata", "labels") or {}
    apart = {term["topologyKey"] for term in anti_affinity(pod) if _selects_itself(pod, term)}
    if host_ports(pod):
        apart.add(_HOSTNAME)
    spread = {
        rule["topologyKey"]
        for rule in spec.get("topologySpreadConstraints") or ()
        if rule.get("labelSelector") is not None and selects(label_selector(rule["labelSelector"]), labels)
        if rule.get("whenUnsatisfiable") != "ScheduleAnyway"
    }
    rules = Rules(tuple(required), preferred, tuple(sorted(tolerations)))
    return _shared(Shape(requests_of(pod), rules, tuple(sorted(apart)), tuple(sorted(spread))))


def budget_from(raw: Raw) -> Budget:
    """A budget whose status lags behind its spec allows nothing, as in the eviction API."""
    metadata, selector = raw["metadata"], dig(raw, "spec", "selector")
    current = (dig(raw, "status", "observedGeneration") or 0) >= metadata.get("generation", 0)
    return Budget(
        key=f"{metadata['namespace']}/{metadata['name']}",
        namespace=metadata["namespace"],
        selector=selector_from(selector),
        allowed=(dig(raw, "status", "disruptionsAllowed") or 0) if current else 0,
    )


def selector_from(raw: Raw | None) -> Term | None:
    """None, for a label selector that is absent, selects nothing."""
    return None if raw is None else label_selector(raw)


def label_selector(raw: Raw) -> Term:
    exact = [Requirement(key, "In", (value,)) for key, value in sorted((raw.get("matchLabels") or {}).items())]
    return (*exact, *_requirements(raw.get("matchExpressions")))


def anti_affinity(pod: Raw) -> list[Raw]:
    return dig(pod, "spec", "affinity", "podAntiAffinity", _REQUIRED) or []


def host_ports(pod: Raw) -> bool:
    containers = [*(pod["spec"].get("containers") or ()), *(pod["spec"].get("initContainers") or ())]
    ports = [port for container in containers for port in container.get("ports") or ()]
    return any(port.get("hostPort") or pod["spec"].get("hostNetwork") for port in ports)


def _selects_itself(pod: Raw, term: Raw) -> bool:
    namespaces = term.get("namespaces")
    if namespaces and term.get("namespaceSelector") is None and dig(pod, "metadata", "namespace") not in namespaces:
        return False
    selector = term.get("labelSelector")
    return selector is not None and selects(label_selector(selector), dig(pod, "metadata", "labels") or {})


def _volume_rules(volume: Raw) -> list[tuple[Term, ...]]:
    rules = []
    if (affinity := dig(volume, "spec", "nodeAffinity", "required")) is not None:
        rules.append(_node_terms(affinity))
    # Older volumes name their zones in labels. As in kube-scheduler, a node with no such label at all may use them.
    unzoned = tuple(Requirement(key, "DoesNotExist") for key in _ZONE_LABELS)
    for key, value in sorted((dig(volume, "metadata", "labels") or {}).items()):
        if key in _ZONE_LABELS:
            zones = tuple(zone.strip() for zone in value.split("__"))
            renamed = (Requirement(key, "DoesNotExist"), Requirement(_ZONE_LABELS[key], "In", zones))
            rules.append(((Requirement(key, "In", zones),), renamed, unzoned))
    return rules


def _node_terms(selector: Raw) -> tuple[Term, ...]:
    return tuple(_node_term(term) for term in selector.get("nodeSelectorTerms") or ())


def _node_term(raw: Raw) -> Term:
    fields = (requirement._replace(on_field=True) for requirement in _requirements(raw.get("matchFields")))
    return (*_requirements(raw.get("matchExpressions")), *fields)


def _requirements(expressions: Iterable[Raw] | None) -> list[Requirement]:
    return [Requirement(raw["key"], raw["operator"], tuple(raw.get("values") or ())) for raw in expressions or ()]


def _sum(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {**one, **{resource: one.get(resource, 0) + amount for resource, amount in other.items()}}


def _larger(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {**one, **{resource: max(one.get(resource, 0), amount) for resource, amount in other.items()}}


@lru_cache(maxsize=4096)
def _shared(shape: Shape) -> Shape:
    return shape
