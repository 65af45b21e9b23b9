"""A worker of a job with `runtime: ray`: one Ray node, and on the first worker also the user's script.

Each generation gets a new Ray cluster, and to the agent this is one more process that may fail.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time

from .environment import SECRET_VARIABLE

_AWAIT_NODES = """\
import os, ray, time
ray.init(logging_level="error", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["OARLOCK_WORKERS"]):
    time.sleep(0.2)
"""
_NODE_LOST = 128 + signal.SIGKILL  # so that it isn't taken for the script's failure
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "NODE_RANK", "TORCHELASTIC_", "PET_")


def main() -> None:
    gpus, *script = sys.argv[1:]
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    head = os.environ["GROUP_RANK"] == "0"
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    # Ray Train sets up torch's environment itself, and its workers aren't the agent's ranks.
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Without a token, any pod that can reach Ray's ports could run code in this one.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ[SECRET_VARIABLE],
        **{name: value for name, value in os.environ.items() if not name.startswith(_TORCH_VARIABLES)},
        "RAY_ADDRESS": address,
        "OARLOCK_WORKERS": os.environ["GROUP_WORLD_SIZE"],
        "OARLOCK_AGENT": "",
    }
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--num-gpus={gpus}"]
    start.append(f"--node-ip-address={_own_address(host, port)}")
    if not head:
        _await_port(host, port)
        subprocess.run([*start, f"--address={address}"], env=environment)
        sys.exit(_NODE_LOST)
    node = subprocess.Popen([*start, "--head", f"--port={port}"], env=environment)
    _await_port(host, port, node)
    # The script shares this process's group, so it gets SIGTERM too, and may need time to act on it.
    signal.signal(signal.SIGTERM, lambda *_: None)
    for command in ([sys.executable, "-c", _AWAIT_NODES], script):
        code = _run_beside(node, subprocess.Popen(command, env=environment))
        if code:
            sys.exit(code)


def _own_address(host: str, port: int) -> str:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((host, port))
        return str(route.getsockname()[0])


def _await_port(host: str, port: int, node: subprocess.Popen[bytes] | None = None) -> None:
    while node is None or node.poll() is None:
        try:
            socket.create_connection((host, port), timeout=2).close()
            return
        except OSError:
            time.sleep(0.2)
    sys.exit(node.returncode or 1)


def _run_beside(node: subprocess.Popen[bytes], child: subprocess.Popen[bytes]) -> int:
    while node.poll() in (None, 0) and child.poll() is None:
        time.sleep(0.2)
    code = _NODE_LOST if child.returncode is None else child.returncode
    return code if code >= 0 else 128 - code
