"""What a local cluster offers, whichever driver runs it."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol, Self

from oarlock.localcluster import programs
from oarlock.localcluster.commands import ClusterError, Command, run, step, wait_until
from oarlock.localcluster.control_plane import Flags
from oarlock.localcluster.paths import project_root
from oarlock.localcluster.project import image_references
from oarlock.localcluster.state import Guard, State

RELEASE = "oarlock"
OPERATOR_NAMESPACE = "oarlock-system"
GPU = "nvidia.com/gpu"
NODES_PER_RACK = 2


def node_labels(number: int) -> dict[str, str]:
    rack = (number - 1) // NODES_PER_RACK + 1
    return {"nvidia.com/gpu.product": "stand-in", "topology.oarlock.dev/rack": f"rack-{rack}"}


class Node(Protocol):
    """The faults that a test can give a node."""

    def kill(self) -> None:
        """Cut its power: every process ends, and no peer is told."""

    def restart(self) -> None:
        """Boot it again, killing it first if it runs, and wait until it is Ready. Its disk is kept."""

    def freeze(self) -> None:
        """Suspend every process on it."""

    def thaw(self) -> None: ...

    def cut_off(self) -> None:
        """Unplug its network. Its processes run on."""

    def reconnect(self) -> None: ...

    def recover(self) -> None:
        """Undo whichever of these faults it has, and wait until it is Ready."""


class Cluster(ABC):
    """Leaving a `with` block takes the cluster down."""

    def __init__(self, state: State, guard: Guard | None = None) -> None:
        self.state = state
        self._guard = guard

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def keep(self) -> None:
        """Let the cluster outlive this process."""
        if self._guard:
            self._guard.release()
            self._guard = None

    def down(self) -> None:
        self.state.remove()
        self.keep()  # the guard has nothing left to remove

    @property
    def kubeconfig(self) -> Path:
        return self.state.kubeconfig

    @property
    def node_names(self) -> list[str]:
        return self.state.node_names

    @property
    def images(self) -> dict[str, str]:
        """The reference of the `operator`, `training` and `vllm` image, as the nodes have them."""
        return image_references()

    @property
    def env(self) -> dict[str, str]:
        """Variables that point kubectl and helm at this cluster, and keep them out of the user's home."""
        tools = self.state.folder / "tools"
        homes = {name: str(tools) for name in ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME")}
        return {"KUBECONFIG": str(self.kubeconfig), "KUBERC": "off", **homes}

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        """Return the output, or raise ClusterError with it."""
        return run([programs.kubectl(), *arguments], input=input, env=self.env)

    def helm(self, *arguments: str | Path, input: str | None = None) -> str:
        # Helm's own variables, such as HELM_KUBEAPISERVER, would win over the kubeconfig.
        overrides = [f"--unset={name}" for name in os.environ if name.startswith("HELM_KUBE")]
        return run(["env", *overrides, programs.helm(), *arguments], input=input, env=self.env)

    def install_chart(self, values: Mapping[str, object] | None = None) -> None:
        """Install or upgrade Oarlock with the local images, and wait for the operator if there are nodes."""
        images = {**self.images, "pullPolicy": "IfNotPresent"}
        with step("Installing the chart"):
            self.helm(
                *("upgrade", "--install", RELEASE, project_root() / "charts/oarlock"),
                *("--namespace", OPERATOR_NAMESPACE, "--create-namespace", "--values=-"),
                *(f"--set-string=images.{name}={value}" for name, value in images.items()),
                input=json.dumps(values or {}),
            )
            if self.node_names:
                self._wait_for_operator()

    def refresh_images(self) -> None:
        """Load images built from the sources as they now are, and restart the operator. New pods get the new code."""
        self.load_images()
        for deployment in self._operator_deployments():
            self.kubectl("rollout", "restart", deployment, "--namespace", OPERATOR_NAMESPACE)
        self._wait_for_operator()

    def node(self, name: str) -> Node:
        if name not in self.node_names:
            raise ClusterError(f"there is no node {name!r}; the cluster has {', '.join(self.node_names) or 'none'}")
        return self._node(name)

    def advertise_gpus(self, node: str) -> None:
        wait_until(lambda: self.kubectl("get", "node", node, "--ignore-not-found"), f"{node} to register")
        gpus = {GPU: str(self.state.gpus)}
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)

    @property
    @abstractmethod
    def running(self) -> bool: ...

    @abstractmethod
    def start(self, flags: Flags) -> None: ...

    @abstractmethod
    def load_images(self) -> None: ...

    @abstractmethod
    def add_model(self, model: str, folder: Path | None = None) -> None:
        """Make the Hugging Face repository `model` available to pods. With `folder`, serve its files as that name."""

    @abstractmethod
    def forward(self, namespace: str, service: str, port: int) -> AbstractContextManager[int]:
        """Yield a port on 127.0.0.1 that leads to this port of a Service."""

    @abstractmethod
    def inside(self, command: Command) -> list[str]:
        """The command line that runs `command` where pod and Service addresses and names can be reached."""

    @abstractmethod
    def _node(self, name: str) -> Node: ...

    def _operator_deployments(self) -> list[str]:
        return self.kubectl("get", "deployments", "--namespace", OPERATOR_NAMESPACE, "--output=name").split()

    def _wait_for_operator(self) -> None:
        here = ("--namespace", OPERATOR_NAMESPACE)
        for deployment in self._operator_deployments():
            try:
                self.kubectl("rollout", "status", deployment, "--timeout=150s", *here)
            except ClusterError:
                report = self.kubectl("events", "--types=Warning", *here)
                with suppress(ClusterError):  # no container has started
                    report += self.kubectl("logs", deployment, "--tail=40", *here)
                raise ClusterError(f"the operator did not become ready:\n{report}") from None
