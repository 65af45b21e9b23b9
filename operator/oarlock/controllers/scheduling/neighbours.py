"""Nodes that other pods rule out for a delegated pod, through host ports or required pod affinity.

kube-scheduler has the last word on these, but it is asked about one node at a time. Without this hint, a pod that fits
one node in a thousand would find it by trial and error. What can't be judged here is left to kube-scheduler.
"""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache

from oarlock.controllers.demand import Demand
from oarlock.controllers.gangs import gang_id_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.kube.kinds import Json
from oarlock.scheduler.convert import label_selector
from oarlock.scheduler.model import selects

FRESH_SECONDS = 2

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Neighbours:
    def __init__(self, context: Context) -> None:
        self._nodes = context.nodes
        self._by_namespace: dict[str, dict[str, Pod]] = {}
        self._exclusive: dict[str, Pod] = {}  # pods with host ports or anti-affinity
        self._answers: dict[str, frozenset[str]] = {}
        self._answered_at = 0.0
        context.pods.cache.listen(self._index)

    def ruled_out(self, pod: Pod) -> frozenset[str] | None:
        """None if no other pod has a say. Pods of its own gang are the core's business."""
        if not (_is_exclusive(pod.demand) or _terms(pod.demand, "podAffinity") or any(self._repelling(pod))):
            return None
        if time.monotonic() - self._answered_at > FRESH_SECONDS:
            self._answers, self._answered_at = {}, time.monotonic()
        if pod.uid not in self._answers:
            self._answers[pod.uid] = frozenset(self._work_out(pod))
        return self._answers[pod.uid]

    def _work_out(self, pod: Pod) -> Iterator[str]:
        if ports := _host_ports(pod.demand):
            others = _strangers(pod, self._exclusive.values())
            yield from (other.node or "" for other in others if ports & _host_ports(other.demand))
        barred = {self._domain(other, key) for other, key in self._repelling(pod)}
        for term in _terms(pod.demand, "podAntiAffinity"):
            barred |= self._domains(pod, term)
        wanted = [
            self._domains(pod, term) for term in _terms(pod.demand, "podAffinity") if self._is_about_others(pod, term)
        ]
        for node in self._nodes if barred or wanted else ():
            labels = node["metadata"]["labels"].items()
            if not barred.isdisjoint(labels) or any(domains.isdisjoint(labels) for domains in wanted):
                yield node["metadata"]["name"]

    def _is_about_others(self, pod: Pod, term: Json) -> bool:
        """A term that selects the pod's own owner's pods may be met by pods that aren't bound yet."""
        siblings = (
            each
            for each in self._by_namespace.get(pod.namespace, {}).values()
            if each.controller_uid == pod.controller_uid
        )
        return "namespaceSelector" not in term and not any(_selects(term, pod, each) for each in siblings)

    def _repelling(self, pod: Pod) -> Iterator[tuple[Pod, str]]:
        for other in _strangers(pod, self._exclusive.values()):
            for term in _terms(other.demand, "podAntiAffinity"):
                if _selects(term, other, pod):
                    yield other, term["topologyKey"]

    def _domains(self, pod: Pod, term: Json) -> set[tuple[str, str | None]]:
        namespaces = self._by_namespace if term.get("namespaceSelector") == {} else _namespaces(term, pod)
        nearby = (other for namespace in namespaces for other in self._by_namespace.get(namespace, {}).values())
        return {
            self._domain(other, term["topologyKey"]) for other in _strangers(pod, nearby) if _selects(term, pod, other)
        }

    def _domain(self, pod: Pod, key: str) -> tuple[str, str | None]:
        node = self._nodes.get("", pod.node or "")
        return key, node["metadata"]["labels"].get(key) if node else None

    def _index(self, before: Pod | None, after: Pod | None) -> None:
        if after and not after.finished:
            self._by_namespace.setdefault(after.namespace, {})[after.uid] = after
            if after.node and _is_exclusive(after.demand):
                self._exclusive[after.uid] = after
        elif before and not before.finished:
            del self._by_namespace[before.namespace][before.uid]
            if not self._by_namespace[before.namespace]:
                del self._by_namespace[before.namespace]
            self._exclusive.pop(before.uid, None)


def _strangers(pod: Pod, pods: Iterable[Pod]) -> Iterator[Pod]:
    gang = gang_id_of(pod)
    return (other for other in pods if other.node and (other.terminating or gang_id_of(other) != gang))


def _namespaces(term: Json, author: Pod) -> list[str]:
    names: list[str] = term.get("namespaces", [])
    return names or ([] if "namespaceSelector" in term else [author.namespace])


def _selects(term: Json, author: Pod, pod: Pod) -> bool:
    if term.get("namespaceSelector") != {} and pod.namespace not in _namespaces(term, author):
        return False
    return "labelSelector" in term and selects(label_selector(term["labelSelector"]), pod.labels)


def _terms(demand: Demand, kind: str) -> list[Json]:
    terms: list[Json] = demand.spec.get("affinity", {}).get(kind, {}).get(_REQUIRED, [])
    return terms


@lru_cache(maxsize=4096)
def _host_ports(demand: Demand) -> frozenset[tuple[str, int]]:
    """Those on all of the host's addresses."""
    ports = (port for container in demand.spec["containers"] for port in container.get("ports", ()))
    return frozenset(
        (port["protocol"], port["hostPort"]) for port in ports if port.get("hostPort") and not port.get("hostIP")
    )


@lru_cache(maxsize=4096)
def _is_exclusive(demand: Demand) -> bool:
    return bool(_host_ports(demand) or _terms(demand, "podAntiAffinity"))
