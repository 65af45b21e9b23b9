"""The driver for machines with a Docker engine: kind, and the project's Dockerfiles on their real base images."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock.localcluster import cpu_vllm, programs, project
from oarlock.localcluster.base_images import ONE_THREAD, env_instruction
from oarlock.localcluster.cluster import Cluster, node_labels
from oarlock.localcluster.commands import ClusterError, Command, run, step, wait_until
from oarlock.localcluster.control_plane import Flags
from oarlock.localcluster.paths import project_root

SHARED_FOLDER = "/var/oarlock-volumes"


def program() -> Path:
    return programs.from_conda_forge("kind", ["kubernetes-kind==0.31.0"]) / "bin/kind"


def config(name: str, nodes: int, volume: str, flags: Flags) -> dict[str, object]:
    def extra(arguments: Command) -> dict[str, dict[str, str]]:
        pairs = (str(argument).lstrip("-").partition("=") for argument in arguments)
        return {"extraArgs": {flag: value or "true" for flag, _, value in pairs}}

    mounts = {"extraMounts": [{"hostPath": volume, "containerPath": SHARED_FOLDER}]}
    components = {
        "kind": "ClusterConfiguration",
        "apiServer": extra(flags.api_server),
        "controllerManager": extra(flags.controller_manager),
        "scheduler": extra(flags.scheduler),
    }
    machines: list[dict[str, object]] = [
        {"role": "control-plane", "kubeadmConfigPatches": [json.dumps(components)], **mounts}
    ]
    for number in range(1, nodes + 1):
        join = {"kind": "JoinConfiguration", "nodeRegistration": {"name": f"node-{number}"}}
        machines.append(
            {"role": "worker", "labels": node_labels(number), "kubeadmConfigPatches": [json.dumps(join)], **mounts}
        )
    return {"kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4", "name": name, "nodes": machines}


class KindCluster(Cluster):
    @property
    def running(self) -> bool:
        return bool(run(["docker", "ps", "--quiet", "--filter", f"name=^{self.state.unique_name}-control-plane$"]))

    def start(self, flags: Flags) -> None:
        state = self.state
        # A Docker volume, since the user couldn't remove what pods write into a folder of the host.
        run(["docker", "volume", "create", state.unique_name])
        volume = run(["docker", "volume", "inspect", "--format={{.Mountpoint}}", state.unique_name]).strip()
        with step("Starting kind"):
            create: Command = [state.kind, "create", "cluster", "--config=-", "--kubeconfig", self.kubeconfig]
            run(create, input=json.dumps(config(state.unique_name, state.nodes, volume, flags)))
            self.kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=300s")
        for name in self.node_names:
            self.advertise_gpus(name)
        shared = {"data": {"config.json": json.dumps({"sharedFileSystemPath": SHARED_FOLDER})}}
        storage = "--namespace=local-path-storage"
        self.kubectl("patch", "configmap/local-path-config", storage, "--patch", json.dumps(shared))
        self.kubectl("rollout", "restart", "deployment/local-path-provisioner", storage)
        self.load_images()

    def load_images(self) -> None:
        for name, reference in self.images.items():
            with step(f"Building and loading {reference}"):
                base = [f"--build-arg=BASE={_cpu_vllm_base()}"] if name == "vllm" else []
                if name == "training":
                    base = [f"--build-arg=BASE={_derive('training', 'python:3.12', env_instruction(ONE_THREAD))}"]
                dockerfile = project_root() / project.DOCKERFILES[name]
                run(["docker", "build", "--tag", reference, "--file", dockerfile, *base, project_root()])
                run([self.state.kind, "load", "docker-image", reference, "--name", self.state.unique_name])

    def add_model(self, model: str, folder: Path | None = None) -> None:
        """Pods in kind reach Hugging Face themselves."""
        if folder:
            raise ClusterError("only the namespaces driver can serve a folder as a model")

    @contextmanager
    def forward(self, namespace: str, service: str, port: int) -> Iterator[int]:
        target = [f"--namespace={namespace}", f"service/{service}", f":{port}", "--address=127.0.0.1"]
        with tempfile.NamedTemporaryFile("r") as log, Path(log.name).open("w") as output:
            command: Command = [programs.kubectl(), "port-forward", *target]
            process = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **self.env})
            try:
                wait_until(lambda: "\n" in Path(log.name).read_text(), "kubectl port-forward")
                if not (local := re.search(r"127\.0\.0\.1:(\d+)", said := log.read())):
                    raise ClusterError(f"could not forward {namespace}/{service}: {said}")
                yield int(local[1])
            finally:
                process.terminate()
                process.wait()

    def inside(self, command: Command) -> list[str]:
        raise ClusterError("only the namespaces driver can run the host's programs inside the cluster's network")

    def _node(self, name: str) -> "KindNode":
        number = self.node_names.index(name) + 1
        return KindNode(self, name, f"{self.state.unique_name}-worker{number if number > 1 else ''}")


class KindNode:
    def __init__(self, cluster: KindCluster, name: str, container: str) -> None:
        self._cluster, self._name, self._container = cluster, name, container

    def kill(self) -> None:
        run(["docker", "kill", self._container])

    def restart(self) -> None:
        run(["docker", "restart", "--time=0", self._container])
        self.recover()

    def freeze(self) -> None:
        run(["docker", "pause", self._container])

    def thaw(self) -> None:
        run(["docker", "unpause", self._container])

    def cut_off(self) -> None:
        run(["docker", "network", "disconnect", "kind", self._container])

    def reconnect(self) -> None:
        run(["docker", "network", "connect", "kind", self._container])

    def recover(self) -> None:
        (container,) = json.loads(run(["docker", "inspect", self._container]))
        if container["State"]["Paused"]:
            self.thaw()
        if "kind" not in container["NetworkSettings"]["Networks"]:
            self.reconnect()
        run(["docker", "start", self._container])
        self._cluster.kubectl("wait", "--for=condition=Ready", f"node/{self._name}", "--timeout=300s")
        self._cluster.advertise_gpus(self._name)


def _cpu_vllm_base() -> str:
    architecture = "x86_64" if platform.machine() == "x86_64" else "arm64"
    return _derive(
        "vllm",
        f"vllm/vllm-openai-cpu:v{project.vllm_version()}-{architecture}",
        "COPY constraints.txt /tmp/",
        "RUN python3 -m pip install --no-cache-dir --no-deps --constraint /tmp/constraints.txt nixl nixl-cu12",
        "COPY --chmod=755 vllm /opt/venv/bin/vllm",
        "RUN chmod a+rx /root",  # its interpreter may lie beneath
        env_instruction({**ONE_THREAD, **cpu_vllm.ENVIRONMENT}),
    )


def _derive(name: str, base: str, *instructions: str) -> str:
    reference = f"oarlock/{name}-cpu-base:local"
    with tempfile.TemporaryDirectory() as context:
        shutil.copyfile(cpu_vllm.__file__, Path(context, "vllm"))
        shutil.copy(project_root() / "constraints.txt", context)
        run(
            ["docker", "build", "--tag", reference, "--file=-", context],
            input="\n".join([f"FROM {base}", *instructions]),
        )
    return reference
