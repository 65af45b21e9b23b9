"""The local cluster itself, with the namespaces driver."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from oarlock import localcluster
from oarlock.localcluster import network
from oarlock.localcluster.paths import cache_root
from oarlock.localcluster.state import State
from tests.support.waiting import eventually

# Counts in a file of the shared volume, so that the test can see it run while its node is cut off.
SERVER = """
import http.server, itertools, os, pathlib, threading, time
def count():
    for number in itertools.count():
        pathlib.Path("/data/next").write_text(str(number))
        os.replace("/data/next", "/data/count")
        time.sleep(0.02)
threading.Thread(target=count, daemon=True).start()
os.chdir("/data")
http.server.ThreadingHTTPServer(("", 8000), http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def pod(cluster, name, node, *command):
    container = {
        "name": "main",
        "image": cluster.images["operator"],
        "command": command,
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "securityContext": {"runAsNonRoot": True, "readOnlyRootFilesystem": True},
    }
    spec = {
        "nodeSelector": {"kubernetes.io/hostname": node},
        "containers": [container],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    }
    return {"kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}


@pytest.fixture
def pods(cluster, namespace):
    """A server on node-3 behind a Service and a client on node-1, which share a volume. Yields the volume's folder."""
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim})
    service = {"selector": {"app": "server"}, "ports": [{"port": 80, "targetPort": 8000}]}
    namespace.create({"kind": "Service", "metadata": {"name": "server"}, "spec": service})
    volume = eventually(lambda: namespace.get("PersistentVolumeClaim", "data")["spec"].get("volumeName"))
    namespace.create(pod(cluster, "server", "node-3", "python", "-c", SERVER))
    namespace.create(pod(cluster, "client", "node-1", "sleep", "infinity"))
    for name in ("server", "client"):
        namespace.wait_for("Pod", name, "Ready", timeout=120)
    return Path(namespace.get("PersistentVolume", volume)["spec"]["hostPath"]["path"])


def reachable(kubectl):
    fetch = "import urllib.request; print(urllib.request.urlopen('http://server/count', timeout=2).read().decode())"
    with suppress(localcluster.ClusterError):
        return kubectl("exec", "client", "--", "python", "-c", fetch).strip().isdigit()
    return False


def test_nodes_advertise_gpus_and_racks(kube):
    nodes = kube.list("Node")
    assert [node["status"]["allocatable"]["nvidia.com/gpu"] for node in nodes] == ["2", "2", "2"]
    assert [node["metadata"]["labels"]["topology.oarlock.dev/rack"] for node in nodes] == ["rack-1", "rack-1", "rack-2"]


def test_kubelets_refuse_anonymous_calls(cluster):
    authority = cluster.state.folder / "pki/ca.crt"
    for number in (1, 2, 3):
        url = f"https://{network.node_address(number)}:10250/pods"
        curl = ["curl", "--silent", "--noproxy", "*", "--cacert", authority, "--write-out", " %{http_code}", url]
        assert subprocess.check_output(cluster.inside(curl), text=True).split() == ["Unauthorized", "401"]


def test_no_route_leads_out_of_the_cluster_or_into_it(cluster):
    show = ["ip", "-json", "route", "show", "table", "main"]
    tables = [subprocess.check_output(cluster.inside(show))]
    tables += [cluster.node(name).sandbox.run(show) for name in cluster.node_names]
    own = {"10.77.0.0/24", network.SERVICES, *map(network.pod_subnet, (1, 2, 3))}
    for table in tables:
        assert {network.SERVICES} < {route["dst"] for route in json.loads(table)} <= own
    # One end of each cable is on the bridge and the other in a node, so none is left for the host.
    links = json.loads(subprocess.check_output(cluster.inside(["ip", "-json", "link", "show", "up"])))
    assert {link["ifname"] for link in links} == {"lo", network.BRIDGE, *cluster.node_names}


def test_pods_on_two_nodes_share_dns_services_and_a_volume_that_goes_with_its_claim(cluster, namespace, kubectl, pods):
    eventually(lambda: reachable(kubectl))
    kubectl("exec", "client", "--", "sh", "-c", "echo hello >/data/greeting")
    with cluster.forward(namespace.namespace, "server", 80) as port:
        assert eventually(lambda: _get(f"http://127.0.0.1:{port}/greeting")) == "hello\n"
    assert _get(f"http://127.0.0.1:{port}/greeting") is None
    namespace.delete("Pod", grace=1)
    namespace.delete("PersistentVolumeClaim")
    eventually(lambda: not pods.exists())


def _get(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).text
    return None


def test_a_node_can_be_frozen_cut_off_killed_and_restarted(cluster, namespace, kubectl, pods):
    node = cluster.node("node-3")
    count = (pods / "count").read_text
    eventually(lambda: reachable(kubectl))

    node.freeze()
    before = count()
    assert not reachable(kubectl)
    assert count() == before
    node.thaw()
    eventually(lambda: reachable(kubectl))

    node.cut_off()
    before = count()
    assert not reachable(kubectl)
    eventually(lambda: count() != before)
    node.reconnect()
    eventually(lambda: reachable(kubectl))

    (server,) = (each for each in psutil.process_iter(["cmdline"]) if SERVER in (each.info["cmdline"] or []))
    node.kill()
    assert not server.is_running()
    node.restart()
    eventually(lambda: reachable(kubectl), timeout=120)
    assert namespace.get("Pod", "server")["status"]["containerStatuses"][0]["restartCount"] == 1
    assert namespace.get("Node", "node-3")["status"]["allocatable"]["nvidia.com/gpu"] == "2"


class Up:
    """`oarlock cluster up`, beside the tests' own cluster, for a user who has a kubeconfig."""

    def __init__(self, folder):
        self.home = folder / "home"
        (self.home / ".kube").mkdir(parents=True)
        (self.home / ".kube/config").write_text("current-context: production\n")
        self.folder = folder / "state/oarlock/second"
        self.env = os.environ | {
            "HOME": str(self.home),
            "KUBECONFIG": str(self.home / ".kube/config"),
            "XDG_STATE_HOME": str(folder / "state"),
            "XDG_CACHE_HOME": str(cache_root().parent),
        }
        # A test run that was started in the background hands down an ignored SIGINT.
        command = ["env", "--default-signal=INT", *self.command("up", "--nodes=1")]
        self.process = subprocess.Popen(command, env=self.env, start_new_session=True)

    def command(self, *arguments):
        return [Path(sys.executable).with_name("oarlock"), "cluster", *arguments, "--name=second"]

    def wait_for_kubelet(self):
        def started():
            if self.process.poll():
                pytest.fail("`oarlock cluster up` failed")
            return (self.folder / "node-1/kubelet.log").exists()

        eventually(started, timeout=240)
        self.state = State.load(self.folder)
        assert self.leftovers()

    def leftovers(self):
        """Every process of the cluster inherits this HOME, or is in the cgroups, which can't go before it does."""
        processes = psutil.process_iter(["environ", "cmdline"], ad_value={})
        running = [
            each.info["cmdline"] for each in processes if (each.info["environ"] or {}).get("HOME") == str(self.home)
        ]
        return running + [path for path in (self.folder, *self.state.cgroups("node-1")) if path.exists()]


@pytest.fixture
def up(tmp_path):
    started = Up(tmp_path)
    yield started
    started.process.kill()
    started.process.wait()
    localcluster.down(folder=started.folder)


def test_down_leaves_nothing_and_neither_another_cluster_nor_the_users_kubeconfig_is_touched(cluster, kube, up):
    up.wait_for_kubelet()
    assert up.process.wait() == 0
    assert subprocess.check_output(up.command("kubeconfig"), env=up.env, text=True) == f"{up.folder}/kubeconfig\n"
    second = localcluster.find(folder=up.folder)
    assert second.kubectl("get", "nodes", "--output=name") == "node/node-1\n"
    second.node("node-1").freeze()

    subprocess.check_call(up.command("down"), env=up.env)
    eventually(lambda: not up.leftovers())
    assert [str(path.relative_to(up.home)) for path in sorted(up.home.rglob("*"))] == [".kube", ".kube/config"]
    assert (up.home / ".kube/config").read_text() == "current-context: production\n"
    assert len(kube.list("Node")) == len(cluster.node_names)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "crash"])
def test_an_interrupted_start_leaves_nothing(up, ending):
    up.wait_for_kubelet()
    os.killpg(up.process.pid, ending)
    assert up.process.wait() != 0
    eventually(lambda: not up.leftovers())
