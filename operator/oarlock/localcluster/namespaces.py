"""The driver that needs no Docker: real Kubernetes components, in Linux namespaces."""

import json
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from oarlock.localcluster import control_plane, images, network, node_config, programs, volumes
from oarlock.localcluster.cluster import Cluster
from oarlock.localcluster.commands import ClusterError, Command, step, wait_until
from oarlock.localcluster.node import NamespaceNode, wait_for_services
from oarlock.localcluster.sandbox import Sandbox

COREFILE = """
cluster.local in-addr.arpa {{
    bind {address}
    errors
    kubernetes {{
        kubeconfig ../pki/admin.kubeconfig {context}
        pods insecure
    }}
}}
. {{
    bind {address}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""


class NamespaceCluster(Cluster):
    @property
    def running(self) -> bool:
        return self.state.control.alive

    def start(self, flags: control_plane.Flags) -> None:
        if self.node_names:
            with ThreadPoolExecutor() as pool:
                archives = pool.submit(images.archives)
                programs.control_plane()
                programs.node_environment()
                with step("Starting the control plane"):
                    control_plane.start(self.state, flags)
            with step(f"Starting {', '.join(self.node_names)}"):
                self._start_nodes(archives.result())
        else:
            control_plane.start(self.state, flags)
        control_plane.wait_for(self.state, "/api/v1/namespaces/default/serviceaccounts/default")

    def load_images(self) -> None:
        archives = images.archives()
        self._on_each_node(lambda node: node.load(archives))

    def add_model(self, model: str, folder: Path | None = None) -> None:
        from oarlock.localcluster import hub  # slow to import

        hub.publish(self.state.folder / "models", model, folder)

    @contextmanager
    def forward(self, namespace: str, service: str, port: int) -> Iterator[int]:
        spec = json.loads(self.kubectl("get", "service", "--output=json", f"--namespace={namespace}", service))["spec"]
        if port not in [entry["port"] for entry in spec.get("ports", [])] or spec.get("clusterIP", "None") == "None":
            raise ClusterError(f"the Service {namespace}/{service} has no cluster address with port {port}")
        with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as door:
            command = control_plane.relay_command(door, spec["clusterIP"], port)
            with self.state.control.attached(command, [door.fileno()]):
                yield door.getsockname()[1]

    def inside(self, command: Command) -> list[str]:
        if not self.node_names:
            raise ClusterError("a control plane alone has no network of its own")
        enter = ["nsenter", f"--target={self.state.control.pid}", "--net", "unshare", "--mount"]
        use_cluster_dns = ["sh", "-ec", 'mount --bind "$0" /etc/resolv.conf; exec "$@"']
        return [*enter, *use_cluster_dns, str(self.state.folder / "resolv.conf"), *map(str, command)]

    def _node(self, name: str) -> NamespaceNode:
        return NamespaceNode(self.state, name)

    def _on_each_node(self, action: Callable[[NamespaceNode], None]) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(action, map(self._node, self.node_names)))

    def _start_nodes(self, archives: list[Path]) -> None:
        folder = self.state.folder
        control = Sandbox(self.state.control.folder, env=programs.node_environment())
        (folder / "resolv.conf").write_text(
            f"nameserver {network.CONTROL_ADDRESS}\nsearch svc.cluster.local cluster.local\noptions ndots:5\n"
        )
        (control.folder / "Corefile").write_text(
            COREFILE.format(address=network.CONTROL_ADDRESS, context=self.state.name)
        )
        control.start_daemon("coredns", ["coredns", "-conf", "Corefile"])
        control.start_daemon("services", [sys.executable, "-m", "oarlock.localcluster.services", folder])
        self.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(volumes.STORAGE_CLASS))

        def start(node: NamespaceNode) -> None:
            node.boot()
            node.load(archives)
            node.join()
            node.wait_ready()
            self.advertise_gpus(node.name)

        self._on_each_node(start)
        # With a kube-proxy here, a forwarded Service doesn't depend on any one node. It must name a Node to start.
        control.start_daemon("kube-proxy", node_config.kube_proxy(self.node_names[0], folder / "pki"))
        wait_for_services(control)

        def serving() -> bool:
            control.check_daemons()
            listening = control.run(["ss", "--listening", "--tcp", "--numeric"])
            return all(f"{network.CONTROL_ADDRESS}:{port} " in listening for port in (53, network.HUB_PORT))

        wait_until(serving, "DNS and the Hugging Face endpoint")
