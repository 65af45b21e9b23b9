"""The kinds of object that Oarlock reads or writes, and where the API server keeps them."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from oarlock.api.base import API_VERSION, Resource

Json = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        scope = ("namespaces", namespace) if namespace else ()
        return "/".join((root, *(quote(part, safe="") for part in (*scope, self.plural, name, subresource) if part)))


def kind_of(resource: type[Resource]) -> Kind:
    return Kind(API_VERSION, resource.__name__, resource.plural)


CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
CONTROLLER_REVISION = Kind("apps/v1", "ControllerRevision", "controllerrevisions")
CSI_NODE = Kind("storage.k8s.io/v1", "CSINode", "csinodes")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
DISRUPTION_BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
EVENT = Kind("v1", "Event", "events")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
NAMESPACE = Kind("v1", "Namespace", "namespaces")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
SECRET = Kind("v1", "Secret", "secrets")
SERVICE = Kind("v1", "Service", "services")
STORAGE_CLASS = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses")
TOKEN_REVIEW = Kind("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes")
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
