"""The part of a pod's spec that bears on where it can run.

Pods made from one template share one `Demand`, so 50,000 of them cost little, and what is worked out from it is worked
out once. Fields are dropped by name rather than kept by name, so that a new kind of constraint stays visible.
"""

from dataclasses import dataclass
from functools import lru_cache

import orjson

from oarlock.api.base import GROUP
from oarlock.kube.kinds import Json

PINNED_ANNOTATION = f"{GROUP}/pinned-to"

_UNRELATED_POD_FIELDS = frozenset({"nodeName", "hostname", "subdomain", "ephemeralContainers", "volumes"})
_CONTAINER_FIELDS = ("name", "resources", "restartPolicy", "ports")
_NODELESS_VOLUMES = frozenset({"name", "configMap", "downwardAPI", "emptyDir", "projected", "secret"})
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True, slots=True, eq=False)
class Demand:
    pod: Json  # a pod with only the fields that matter; never changed

    @property
    def spec(self) -> Json:
        spec: Json = self.pod["spec"]
        return spec


def demand_of(raw: Json) -> Demand:
    whole = raw["spec"]
    spec = {field: value for field, value in whole.items() if field not in _UNRELATED_POD_FIELDS}
    for field in ("containers", "initContainers"):
        spec[field] = [{key: each[key] for key in _CONTAINER_FIELDS if key in each} for each in whole.get(field, ())]
    spec["volumes"] = [volume for volume in whole.get("volumes", ()) if not _NODELESS_VOLUMES.issuperset(volume)]
    if node := raw["metadata"].get("annotations", {}).get(PINNED_ANNOTATION):
        spec["affinity"] = _unpinned(spec.get("affinity", {}), node)
    # A pod that is being resized in place holds the larger of what it asks for and what it has.
    statuses = {
        field: [
            {key: each[key] for key in ("name", "resources", "allocatedResources") if key in each} for each in found
        ]
        for field in ("containerStatuses", "initContainerStatuses")
        if (found := raw.get("status", {}).get(field))
    }
    return _shared(orjson.dumps({"spec": spec, "status": statuses}))


@lru_cache(maxsize=4096)
def _shared(pod: bytes) -> Demand:
    return Demand(orjson.loads(pod))


def pinned(affinity: Json, node: str) -> Json:
    """The affinity, narrowed to one node in the only way that Kubernetes allows on a gated pod."""
    terms = affinity.get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    return _with_terms(affinity, [term | {"matchFields": [*term.get("matchFields", ()), _pin(node)]} for term in terms])


def _unpinned(affinity: Json, node: str) -> Json:
    terms = []
    for term in affinity.get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms", ()):
        fields = term.get("matchFields", [])
        rest = term | {"matchFields": fields[:-1] if fields[-1:] == [_pin(node)] else fields}
        terms.append({key: value for key, value in rest.items() if value})
    return _with_terms(affinity, [term for term in terms if term])


def _pin(node: str) -> Json:
    return {"key": "metadata.name", "operator": "In", "values": [node]}


def _with_terms(affinity: Json, terms: list[Json]) -> Json:
    rest = {key: value for key, value in affinity.get("nodeAffinity", {}).items() if key != _REQUIRED}
    return affinity | {"nodeAffinity": rest | ({_REQUIRED: {"nodeSelectorTerms": terms}} if terms else {})}
