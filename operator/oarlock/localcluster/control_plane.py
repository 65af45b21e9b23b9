"""etcd, the API server, the controller manager and kube-scheduler.

With nodes they run in the sealed network, and the host reaches the API through a relay. Alone they dial nothing, so
the API server listens on the host's loopback itself and a benchmark measures no relay.
"""

import base64
import socket
import ssl
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from oarlock.localcluster import network, programs
from oarlock.localcluster.commands import Command, wait_until
from oarlock.localcluster.credentials import ADMINS, Credentials
from oarlock.localcluster.sandbox import Sandbox
from oarlock.localcluster.state import State

SEALED_API_PORT = 6443
# etcd has no authentication here, so it listens only in the cluster's private folder. It wants a port in the name.
ETCD = "unix://etcd.sock:0"


@dataclass(frozen=True)
class Flags:
    """More flags for each component. They come last, so they override the cluster's own."""

    api_server: Sequence[str] = ()
    controller_manager: Sequence[str] = ()
    scheduler: Sequence[str] = ()


def relay_command(listener: socket.socket, host: str, port: int) -> list[str]:
    return [sys.executable, "-I", str(Path(__file__).with_name("relay.py")), *map(str, (listener.fileno(), host, port))]


def api_client(kubeconfig: Path) -> httpx.Client:
    """A client for a kubeconfig that `Credentials` wrote."""
    config = yaml.safe_load(kubeconfig.read_text())
    authority = base64.b64decode(config["clusters"][0]["cluster"]["certificate-authority-data"]).decode()
    return httpx.Client(
        base_url=config["clusters"][0]["cluster"]["server"],
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
        verify=ssl.create_default_context(cadata=authority),
        trust_env=False,
        timeout=30,
    )


def start(state: State, flags: Flags) -> None:
    """Return once the API server is ready. The other components may still be starting."""
    control, binaries, pki = state.control, programs.control_plane() / "bin", state.folder / "pki"
    control.create(["net"] if state.nodes else [])
    control.start_daemon("etcd", [binaries / "etcd", *_etcd_flags()])

    # Holding the port until the API server binds it too (SO_REUSEPORT) keeps anyone else from taking it.
    with socket.socket() as door:
        door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        door.bind(("127.0.0.1", 0))
        outer = ("127.0.0.1", door.getsockname()[1])
        inner = (network.CONTROL_ADDRESS, SEALED_API_PORT) if state.nodes else outer
        _write_credentials(state, "https://{}:{}".format(*outer), "https://{}:{}".format(*inner))
        if state.nodes:
            Sandbox(control.folder, env=programs.node_environment()).script(network.control_plane_commands(state.nodes))
            door.listen()
            control.start_daemon("relay", relay_command(door, *inner), [door.fileno()])
        api_server: Command = [binaries / "kube-apiserver", *_api_server_flags(state, *inner), *flags.api_server]
        control.start_daemon("kube-apiserver", api_server)
        wait_for(state, "/readyz")

    common = [f"--kubeconfig={pki}/admin.kubeconfig", "--leader-elect=false", "--secure-port=0"]
    manager = [*common, *_controller_manager_flags(state), *flags.controller_manager]
    control.start_daemon("kube-controller-manager", [binaries / "kube-controller-manager", *manager])
    control.start_daemon("kube-scheduler", [binaries / "kube-scheduler", *common, *flags.scheduler])


def wait_for(state: State, path: str) -> None:
    with api_client(state.kubeconfig) as api:

        def answers() -> bool:
            state.control.check_daemons()
            try:
                return api.get(path).is_success
            except httpx.TransportError:
                return False

        wait_until(answers, f"the API server to answer {path}")


def _write_credentials(state: State, outer_url: str, inner_url: str) -> None:
    credentials = Credentials(state.folder / "pki", state.name)
    credentials.issue(
        "kubernetes",
        addresses=["127.0.0.1", network.CONTROL_ADDRESS, network.API_SERVICE_ADDRESS],
        hosts=["kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"],
    )
    credentials.issue("kubelet-client", group=ADMINS)
    credentials.add_user(state.kubeconfig, outer_url, "admin")
    credentials.add_user(credentials.folder / "admin.kubeconfig", inner_url, "control-plane")
    for number, node in enumerate(state.node_names, 1):
        credentials.issue(node, addresses=[network.node_address(number)])
        kubeconfig = credentials.folder / f"{node}.kubeconfig"
        credentials.add_user(kubeconfig, inner_url, f"system:node:{node}", "system:nodes")


def _etcd_flags() -> list[str]:
    peer = "unix://etcd-peer.sock:0"
    return [
        *("--data-dir=etcd", f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"),
        *("--unsafe-no-fsync", "--enable-grpc-gateway=false", "--logger=zap", "--log-level=warn"),
    ]


def _api_server_flags(state: State, address: str, port: int) -> list[str]:
    pki = state.folder / "pki"
    return [
        f"--etcd-servers={ETCD}",
        *(f"--bind-address={address}", f"--advertise-address={address}", f"--secure-port={port}"),
        "--permit-port-sharing",
        f"--endpoint-reconciler-type={'lease' if state.nodes else 'none'}",
        f"--service-cluster-ip-range={network.SERVICES}",
        *(f"--tls-cert-file={pki}/kubernetes.crt", f"--tls-private-key-file={pki}/kubernetes.key"),
        *(f"--token-auth-file={pki}/tokens.csv", "--authorization-mode=Node,RBAC"),
        "--enable-admission-plugins=NodeRestriction",
        # Only the node lifecycle controller takes the not-ready taint off a new Node.
        *([] if state.nodes else ["--disable-admission-plugins=TaintNodesByCondition"]),
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        f"--service-account-key-file={pki}/service-accounts.key",
        f"--service-account-signing-key-file={pki}/service-accounts.key",
        *(f"--kubelet-certificate-authority={pki}/ca.crt", "--kubelet-preferred-address-types=InternalIP"),
        *(f"--kubelet-client-certificate={pki}/kubelet-client.crt", f"--kubelet-client-key={pki}/kubelet-client.key"),
        "--allow-privileged",
    ]


def _controller_manager_flags(state: State) -> list[str]:
    pki = state.folder / "pki"
    flags = [
        f"--service-account-private-key-file={pki}/service-accounts.key",
        f"--root-ca-file={pki}/ca.crt",
        f"--flex-volume-plugin-dir={state.control.folder}/volume-plugins",  # it would make one under /usr
    ]
    if state.nodes:
        return [*flags, "--node-monitor-period=2s", "--node-monitor-grace-period=20s"]
    # Node objects that have no kubelet must not be marked as lost.
    return [*flags, "--controllers=*,-node-lifecycle-controller,-taint-eviction-controller"]
