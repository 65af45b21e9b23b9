"""The operator as a process beside a control plane, with the chart's own CRDs, RBAC and settings."""

import json
import os
import signal
import socket
import subprocess
import sys

import httpx
from prometheus_client.parser import text_string_to_metric_families

from oarlock.controllers.settings import SETTINGS_VARIABLE
from oarlock.localcluster import OPERATOR_NAMESPACE as NAMESPACE
from tests.support.waiting import eventually
from tools.generate import render_chart


def install_without_pods(kube):
    """Returns the settings that the chart gives the operator."""
    kube.create({"kind": "Namespace", "metadata": {"name": NAMESPACE}})
    manifests = render_chart()
    for manifest in manifests:
        if manifest["kind"] != "Deployment":
            kube.within(NAMESPACE).create(manifest)
    for manifest in manifests:
        if manifest["kind"] == "CustomResourceDefinition":
            kube.wait_for(manifest["kind"], manifest["metadata"]["name"], "Established")
    (deployment,) = (manifest for manifest in manifests if manifest["kind"] == "Deployment")
    variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"]
    return json.loads(next(each["value"] for each in variables if each["name"] == SETTINGS_VARIABLE))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Operator:
    def __init__(self, kube, settings, folder, server=None):
        """`server` is a way to the API server other than the direct one."""
        local = {"listenAddress": "127.0.0.1", "coordinatorHost": "127.0.0.1"}
        self.settings = settings | local | {"metricsPort": free_port(), "coordinatorPort": free_port()}
        self.log = folder / "operator.log"
        self.process = None
        self._kubeconfig = folder / "operator.kubeconfig"
        self._kubeconfig.write_text(json.dumps(as_service_account(kube.within(NAMESPACE), "oarlock", server)))

    def start(self, leading=True):
        environment = os.environ | {"KUBECONFIG": str(self._kubeconfig), SETTINGS_VARIABLE: json.dumps(self.settings)}
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "oarlock.controllers"]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

        def started():
            if self.process.poll() is not None:
                raise RuntimeError(f"the operator exited:\n{self.log.read_text()[-4000:]}")
            try:
                return self.metric("oarlock_leader") if leading else self.get("/readyz").is_success
            except httpx.TransportError:
                return False

        eventually(started, "the operator starts", timeout=300)
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def kill(self):
        self.stop(signal.SIGKILL)

    def get(self, path):
        url = f"http://127.0.0.1:{self.settings['metricsPort']}{path}"
        return httpx.get(url, timeout=60, trust_env=False, verify=False)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = (
            sample for family in text_string_to_metric_families(self.get("/metrics").text) for sample in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def as_service_account(kube, name, server=None):
    path = kube.path("ServiceAccount", name, "token")
    token = kube.request("POST", path, json={"spec": {"expirationSeconds": 86400}})["status"]["token"]
    cluster = {
        "server": server or kube.connection.server,
        "certificate-authority": kube.connection.configuration.ssl_ca_cert,
    }
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "oarlock", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "oarlock"}}],
        "current-context": "test",
    }
