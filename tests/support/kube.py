"""A blocking client for tests, which also plays the kubelet where there is none."""

import httpx

from oarlock.api.base import API_VERSION
from oarlock.kube.client import ApiError
from oarlock.kube.connection import Connection
from oarlock.kube.kinds import Kind
from tests.support.waiting import eventually

_API_VERSIONS = (
    "v1",
    "apps/v1",
    "batch/v1",
    "policy/v1",
    "node.k8s.io/v1",
    "storage.k8s.io/v1",
    "scheduling.k8s.io/v1",
    "networking.k8s.io/v1",
    "coordination.k8s.io/v1",
    "apiextensions.k8s.io/v1",
    "rbac.authorization.k8s.io/v1",
    "admissionregistration.k8s.io/v1",
    API_VERSION,
)


class Kube:
    """Objects are named by kind and name. Namespaced ones are in `namespace`."""

    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig = kubeconfig
        self.namespace = namespace
        self.connection = Connection.load(kubeconfig)
        headers = {each["key"]: each["value"] for each in self.connection.configuration.auth_settings().values()}
        self.http = httpx.Client(
            base_url=self.connection.server, verify=self.connection.tls(), headers=headers, timeout=60, trust_env=False
        )
        self._kinds = {}

    def within(self, namespace):
        other = object.__new__(Kube)
        other.__dict__.update(self.__dict__, namespace=namespace)
        return other

    def new_namespace(self, labels=None):
        made = self.create({"kind": "Namespace", "metadata": {"generateName": "test-", "labels": labels or {}}})
        inside = self.within(made["metadata"]["name"])
        eventually(lambda: inside.get("ServiceAccount", "default"))
        return inside

    def request(self, method, path, **options):
        response = self.http.request(method, path, **options)
        if response.is_error:
            raise ApiError(response.status_code, response.json().get("message", response.text))
        return response.json()

    def path(self, kind, name="", subresource=""):
        found, namespaced = self._kind(kind)
        return found.path(self.namespace if namespaced else "", name, subresource)

    def create(self, manifest, **query):
        """Refuses unknown fields, as `kubectl apply` does. `apiVersion` may be left out."""
        body = {"apiVersion": self._kind(manifest["kind"])[0].api_version} | manifest
        return self.request(
            "POST", self.path(manifest["kind"]), json=body, params={"fieldValidation": "Strict"} | query
        )

    def get(self, kind, name):
        try:
            return self.request("GET", self.path(kind, name))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def list(self, kind, labels=""):
        return self.request("GET", self.path(kind), params={"labelSelector": labels})["items"]

    def patch(self, kind, name, patch, subresource=""):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", self.path(kind, name, subresource), json=patch, headers=headers)

    def delete(self, kind, name="", grace=None):
        """With no name, deletes all of the kind."""
        try:
            self.request("DELETE", self.path(kind, name), json={"gracePeriodSeconds": grace})
        except ApiError as error:
            if error.status != 404:
                raise

    def condition(self, kind, name, type):
        conditions = self.get(kind, name).get("status", {}).get("conditions") or []
        return next((condition for condition in conditions if condition["type"] == type), {})

    def wait_for(self, kind, name, type, status="True", reason=None, timeout=60):
        def check():
            condition = self.condition(kind, name, type)
            assert condition.get("status") == status, condition
            assert reason in (None, condition.get("reason")), condition
            return condition

        return eventually(check, f"{kind} {name} has {type}={status} {reason or ''}", timeout)

    def events(self, name):
        return [event for event in self.list("Event") if event["involvedObject"]["name"] == name]

    def add_node(self, name, gpus=8, labels=None, taints=(), allocatable=None):
        """A Ready node with no kubelet."""
        self.create(node_manifest(name, gpus, labels, taints, allocatable))
        # Admission taints every new node as not ready.
        return self.patch("Node", name, {"spec": {"taints": [*taints]}})

    def set_pod_status(self, name, **status):
        return self.patch("Pod", name, {"status": status}, "status")

    def _kind(self, name):
        if name not in self._kinds:
            for api_version in _API_VERSIONS:
                response = self.http.get(f"/apis/{api_version}" if "/" in api_version else "/api/v1")
                for each in response.json().get("resources", ()) if response.is_success else ():
                    if "/" not in each["name"]:
                        self._kinds[each["kind"]] = Kind(api_version, each["kind"], each["name"]), each["namespaced"]
        return self._kinds[name]


def node_manifest(name, gpus=8, labels=None, taints=(), allocatable=None):
    resources = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "110", "nvidia.com/gpu": str(gpus)}
    resources |= allocatable or {}
    return {
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})},
        "spec": {"taints": [*taints]},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
