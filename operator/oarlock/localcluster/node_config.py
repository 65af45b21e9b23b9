"""The configuration of a node's daemons. Each function writes what its daemon reads and returns the command."""

import json
from pathlib import Path

from oarlock.localcluster import environment, network, programs
from oarlock.localcluster.cluster import node_labels
from oarlock.localcluster.commands import Command, run

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
SANDBOX_IMAGE = "oarlock/sandbox:1"


def containerd(folder: Path, number: int) -> Command:
    (folder / "cni").mkdir(exist_ok=True)
    addresses = {"type": "host-local", "subnet": network.pod_subnet(number), "routes": [{"dst": "0.0.0.0/0"}]}
    plugins = [
        {"type": "bridge", "bridge": "pods", "isGateway": True, "hairpinMode": True, "ipam": addresses},
        {"type": "portmap", "capabilities": {"portMappings": True}},
    ]
    (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}))
    (folder / "container.json").write_text(json.dumps(_container_defaults()))
    (folder / "containerd.toml").write_text(f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {json.dumps(str(programs.node() / "lib/cni"), ensure_ascii=False)}
conf_dir = {json.dumps(str(folder / "cni"), ensure_ascii=False)}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = {json.dumps(str(folder / "container.json"), ensure_ascii=False)}
""")
    return ["containerd", "--config", folder / "containerd.toml"]


def _container_defaults() -> object:
    """containerd's own defaults for a container, and the read-only mounts that the local images are thin without."""
    spec = json.loads(run(["ctr", "oci", "spec"], env=programs.node_environment()))
    del spec["process"]["rlimits"]  # containerd drops this limit of 1,024 files too when it makes the defaults itself
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    for target, source in environment.mounts().items():
        options = ["bind", "ro", "nosuid", "rprivate"]
        spec["mounts"].append({"destination": str(target), "type": "bind", "source": str(source), "options": options})
    return spec


def kubelet(folder: Path, number: int, pki: Path) -> Command:
    name = folder.name
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": True},
            "x509": {"clientCAFile": f"{pki}/ca.crt"},
        },
        "authorization": {"mode": "Webhook"},
        "tlsCertFile": f"{pki}/{name}.crt",
        "tlsPrivateKeyFile": f"{pki}/{name}.key",
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "cgroupDriver": "cgroupfs",
        "clusterDomain": "cluster.local",
        "clusterDNS": [network.CONTROL_ADDRESS],
        "resolvConf": "",
        "nodeLeaseDurationSeconds": 16,  # renewed at a quarter of this
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",  # it would make one under /usr
        # The disk, the memory and the swap are the host's: their state is no reason to evict pods or drop images.
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "10Mi"},
    }
    (folder / "kubelet.json").write_text(json.dumps(config))
    # A kubelet that finds no device plugin's files when it starts sets the stand-in GPUs to zero.
    (folder / "lib/kubelet/device-plugins").mkdir(parents=True, exist_ok=True)
    (folder / "lib/kubelet/device-plugins/stand-in-gpus").touch()
    labels = ",".join(f"{key}={value}" for key, value in node_labels(number).items())
    return [
        *("kubelet", f"--config={folder}/kubelet.json", f"--kubeconfig={pki}/{name}.kubeconfig"),
        *(f"--node-ip={network.node_address(number)}", f"--node-labels={labels}"),
    ]


def kube_proxy(node: str, pki: Path) -> Command:
    return [
        *("kube-proxy", f"--kubeconfig={pki}/admin.kubeconfig", f"--hostname-override={node}"),
        *("--proxy-mode=iptables", f"--cluster-cidr={network.PODS}", "--oom-score-adj=0"),
        # Zero leaves the machine's connection tracking as it is.
        *("--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0"),
        "--conntrack-tcp-timeout-close-wait=0",
    ]
