"""Which pods Oarlock may not bind by itself, because they carry a constraint that only kube-scheduler checks.

It works from lists of what is known to be harmless, so a field or volume type from a newer Kubernetes is
delegated rather than ignored.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from oarlock.scheduler.convert import Raw, anti_affinity, dig, host_ports, label_selector
from oarlock.scheduler.model import Term, selects

_UNDERSTOOD_FIELDS = frozenset({
    "activeDeadlineSeconds", "affinity", "automountServiceAccountToken", "containers", "dnsConfig", "dnsPolicy",
    "enableServiceLinks", "ephemeralContainers", "hostAliases", "hostIPC", "hostNetwork", "hostPID", "hostUsers",
    "hostname", "hostnameOverride", "imagePullSecrets", "initContainers", "nodeName", "nodeSelector", "os", "overhead",
    "preemptionPolicy", "priority", "priorityClassName", "readinessGates", "resources", "restartPolicy",
    "runtimeClassName", "schedulerName", "securityContext", "serviceAccount", "serviceAccountName",
    "setHostnameAsFQDN", "shareProcessNamespace", "subdomain", "terminationGracePeriodSeconds", "tolerations",
    "volumes",
})  # fmt: skip
_FIELD_NAMES = {
    "resourceClaims": "resource claims",
    "topologySpreadConstraints": "topology spread constraints",
    "schedulingGates": "scheduling gates",
}
_PLAIN_VOLUMES = frozenset(
    {"name", "configMap", "csi", "downwardAPI", "emptyDir", "hostPath", "image", "nfs", "projected", "secret"}
)
_UNCOUNTED_SOURCES = ("hostPath", "local", "nfs")


class _Repulsion(NamedTuple):
    selector: Term
    namespaces: frozenset[str] | None


class Repellers:
    """The required anti-affinity of bound pods, which binds newcomers too."""

    def __init__(self) -> None:
        self._by_pod: dict[str, list[_Repulsion]] = {}
        self._counts: Counter[_Repulsion] = Counter()

    def put(self, key: str, pod: Raw) -> None:
        self.remove(key)
        repulsions = []
        for term in anti_affinity(pod):
            if term.get("labelSelector") is not None:
                namespaces = frozenset(term.get("namespaces") or [pod["metadata"]["namespace"]])
                # Namespaces' labels aren't known here, so a namespace selector is taken to select them all.
                everywhere = term.get("namespaceSelector") is not None
                repulsions.append(_Repulsion(label_selector(term["labelSelector"]), None if everywhere else namespaces))
        if repulsions:
            self._by_pod[key] = repulsions
            self._counts.update(repulsions)

    def remove(self, key: str) -> None:
        for repulsion in self._by_pod.pop(key, ()):
            self._counts[repulsion] -= 1
            if not self._counts[repulsion]:
                del self._counts[repulsion]

    def __len__(self) -> int:
        return len(self._by_pod)

    def repel(self, pod: Raw) -> bool:
        namespace, labels = dig(pod, "metadata", "namespace"), dig(pod, "metadata", "labels") or {}
        return any(
            (namespaces is None or namespace in namespaces) and selects(selector, labels)
            for selector, namespaces in self._counts
        )


def why_delegated(
    pod: Raw,
    claims: Mapping[str, Raw] | None = None,
    volumes: Mapping[str, Raw] | None = None,
    limited_drivers: Collection[str] = (),
    repellers: Repellers | None = None,
) -> str | None:
    """What the pod has that needs kube-scheduler, or None if it can be bound directly.

    `claims` are its namespace's PersistentVolumeClaims and `volumes` the PersistentVolumes, both by name.
    `limited_drivers` are the CSI drivers for which some CSINode limits the number of volumes.
    """
    spec = pod["spec"]
    for name, value in spec.items():
        if value and name not in _UNDERSTOOD_FIELDS:
            return _FIELD_NAMES.get(name, f"the field {name}")
    for kind, rules in (spec.get("affinity") or {}).items():
        if kind != "nodeAffinity" and rules and any(rules.values()):
            return "pod affinity or anti-affinity"
    if any(raw.get("operator") not in (None, "", "Equal", "Exists") for raw in spec.get("tolerations") or ()):
        return "a toleration that compares numbers"
    if host_ports(pod):
        return "host ports"
    for volume in spec.get("volumes") or ():
        if reason := _why_volume(volume, claims or {}, volumes or {}, limited_drivers):
            return reason
    if repellers and repellers.repel(pod):
        return "labels that another pod's anti-affinity selects"
    return None


def _why_volume(
    volume: Raw, claims: Mapping[str, Raw], volumes: Mapping[str, Raw], limited_drivers: Collection[str]
) -> str | None:
    name = dig(volume, "persistentVolumeClaim", "claimName")
    if name is None:
        kinds = [kind for kind, source in volume.items() if source is not None and kind not in _PLAIN_VOLUMES]
        return f"a volume of type {kinds[0]}" if kinds else None
    claim = claims.get(name)
    bound = volumes.get(dig(claim, "spec", "volumeName") or "")
    if bound is None or dig(claim, "status", "phase") != "Bound" or dig(claim, "metadata", "deletionTimestamp"):
        return f"the claim {name}, which is not bound to a volume"
    if "ReadWriteOncePod" in (dig(claim, "spec", "accessModes") or ()):
        return f"the claim {name}, which only one pod may use"
    driver = dig(bound, "spec", "csi", "driver")
    if driver in limited_drivers or not (driver or any(source in bound["spec"] for source in _UNCOUNTED_SOURCES)):
        return f"the claim {name}, which counts against a node's limit of attached volumes"
    return None
