"""One node: containerd, a kubelet and kube-proxy in namespaces and cgroups of their own."""

import uuid
from pathlib import Path

from oarlock.localcluster import cgroups, network, node_config, programs
from oarlock.localcluster.commands import Command, run, wait_until
from oarlock.localcluster.control_plane import api_client
from oarlock.localcluster.sandbox import Sandbox
from oarlock.localcluster.state import State

# A kubelet rewrites these machine-wide settings unless they have these values, so each node sees private copies.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
# What a node has its own of. The cluster's state and the cache can't lie beneath these.
PRIVATE_FOLDERS = [Path("/run"), Path("/var/lib"), Path("/var/log")]
NOT_READY_TAINTS = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


class NamespaceNode:
    def __init__(self, state: State, name: str) -> None:
        self.state, self.name = state, name
        self.number = state.node_names.index(name) + 1
        self.folder = state.folder / name
        self._env = programs.node_environment()
        self._control = Sandbox(state.control.folder, env=self._env)
        self._cgroups = state.cgroups(name)
        self._v2 = cgroups.is_v2(cgroups.hierarchies())
        daemons = [self._cgroups[0] / "daemons"] if self._v2 else self._cgroups
        self.sandbox = Sandbox(self.folder, daemons, self._env)

    def boot(self) -> None:
        """Bring up all but Kubernetes, so that images can be loaded before a pod asks for one."""
        for cgroup in self._cgroups:
            cgroups.create(cgroup, self._v2)
        Sandbox(self.folder, self._cgroups).create(["net", "cgroup", "uts", "ipc"], within=self._control)
        if self._v2:
            cgroups.move_to_leaf(self._cgroups[0], self.sandbox.cgroups[0])
        self.sandbox.script(self._mount_commands())
        cable = ["ip", "link", "add", self.name, "up", "type", "veth", "peer", "name", "eth0"]
        # Entering the network alone keeps the host's process ids valid.
        run(
            ["nsenter", f"--target={self._control.pid}", "--net", *cable, "netns", str(self.sandbox.pid)], env=self._env
        )
        self.reconnect()
        self.sandbox.script(network.node_commands(self.number, self.state.nodes))
        self.sandbox.start_daemon("containerd", node_config.containerd(self.folder, self.number))

        def listening() -> bool:
            self.sandbox.check_daemons()
            return Path(f"/proc/{self.sandbox.pid}/root{node_config.CONTAINERD_SOCKET}").exists()

        wait_until(listening, f"containerd on {self.name}")

    def load(self, archives: list[Path]) -> None:
        self.sandbox.script([["ctr", "--namespace=k8s.io", "images", "import", archive] for archive in archives])

    def join(self) -> None:
        pki = self.state.folder / "pki"
        self.sandbox.start_daemon("kubelet", node_config.kubelet(self.folder, self.number, pki))
        self.sandbox.start_daemon("kube-proxy", node_config.kube_proxy(self.name, pki))

    def wait_ready(self) -> None:
        """Wait until the kubelet of this boot has said so, and Services work."""
        machine = (self.folder / "boot_id").read_text().strip()
        with api_client(self.state.kubeconfig) as api:

            def ready() -> bool:
                self.sandbox.check_daemons()
                node = api.get(f"/api/v1/nodes/{self.name}").json()
                if node["kind"] != "Node" or node["status"]["nodeInfo"]["bootID"] != machine:
                    return False
                conditions = {condition["type"]: condition["status"] for condition in node["status"]["conditions"]}
                taints = {taint["key"] for taint in node["spec"].get("taints", [])}
                return conditions.get("Ready") == "True" and not taints & NOT_READY_TAINTS

            wait_until(ready, f"{self.name} to be Ready")
        wait_for_services(self.sandbox)

    def kill(self) -> None:
        if self.name in self._control.run(["ip", "-brief", "link"]).replace("@", " ").split():
            self._control.run(["ip", "link", "delete", self.name])
        self.sandbox.kill(meanwhile=lambda: cgroups.thaw_tree(self._cgroups))
        cgroups.remove(self._cgroups)

    def restart(self) -> None:
        self.kill()
        self.boot()
        self.join()
        self.wait_ready()

    def freeze(self) -> None:
        cgroups.freeze(self._cgroups)

    def thaw(self) -> None:
        cgroups.thaw(self._cgroups)

    def cut_off(self) -> None:
        self._control.run(["ip", "link", "set", self.name, "nomaster"])

    def reconnect(self) -> None:
        self._control.run(["ip", "link", "set", self.name, "master", network.BRIDGE])

    def recover(self) -> None:
        if not self.sandbox.alive:
            self.restart()
            return
        self.thaw()
        self.reconnect()
        self.wait_ready()

    def _mount_commands(self) -> list[Command]:
        commands: list[Command] = [
            ["sh", "-c", 'echo "$0" >/proc/sys/kernel/hostname', self.name],
            ["umount", "--recursive", cgroups.ROOT],
            ["mount", "-t", "sysfs", "sysfs", "/sys"],
            ["mount", "-t", "tmpfs", "tmpfs", cgroups.ROOT],
            *cgroups.remount_commands(),
            ["mount", "-t", "tmpfs", "tmpfs", "/run"],
        ]
        for folder in ("lib", "log"):
            (self.folder / folder).mkdir(exist_ok=True)
            commands.append(["mount", "--bind", self.folder / folder, f"/var/{folder}"])
        for setting, value in {**KERNEL_SETTINGS, "kernel/random/boot_id": uuid.uuid4()}.items():
            if (original := Path("/proc/sys", setting)).exists():
                (self.folder / original.name).write_text(f"{value}\n")
                commands.append(["mount", "--bind", self.folder / original.name, original])
        return [*commands, ["mount", "--make-rshared", "/"]]


def wait_for_services(sandbox: Sandbox) -> None:
    def programmed() -> bool:
        sandbox.check_daemons()
        return network.API_SERVICE_ADDRESS in sandbox.run(["iptables-save", "-t", "nat"])

    wait_until(programmed, f"kube-proxy on {sandbox.folder.name}")
