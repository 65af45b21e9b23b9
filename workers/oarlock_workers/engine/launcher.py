"""Runs vLLM, joined to the other nodes of its replica, and leaves the cause of a crash as the termination message.

vLLM's last lines only say "see root cause above", and Kubernetes keeps too little of the log to reach it. This file is
copied into the pod and runs on the vLLM image's Python, so it imports nothing but the standard library.
"""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

NODES_VARIABLE = "OARLOCK_NODES"
RANK_VARIABLE = "OARLOCK_NODE_RANK"
RAY_GPUS_VARIABLE = "OARLOCK_RAY_GPUS"
"""Set only where the replica runs on Ray."""

_RAY_PORT = 6379
_AWAIT_RAY_NODES = """
import ray, sys, time
ray.init(sys.argv[1], logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(0.5)
"""
_ERROR_LINE = re.compile(r"(?:^|[\])] )((?:[\w.]*(?:Error|Exception)|[\w .]+: error): .+)")
_EXPLANATION = re.compile(r"(?:^|[\])] ) +(?:Value error|Assertion failed), (.+?)(?: \[type=.*)?$")
_ONLY_A_CONSEQUENCE = re.compile(r"root cause|EngineDeadError|Engine ?[Cc]ore initialization failed")
_RECENT_SECONDS = 60
_MAX_LINE_BYTES = 1 << 16


def place_in_replica(environ: Mapping[str, str]) -> tuple[list[str], int]:
    """The DNS names of the replica's pods, the leader's first, and this pod's index. No names for a single pod."""
    return environ.get(NODES_VARIABLE, "").split(), int(environ.get(RANK_VARIABLE, "0"))


def joined(command: list[str], environ: Mapping[str, str]) -> list[str]:
    """What this node runs, once the leader has an address."""
    nodes, rank = place_in_replica(environ)
    if not nodes:
        return command
    own = environ["VLLM_HOST_IP"]
    leader = _until("the leader's address", lambda: socket.getaddrinfo(nodes[0], None)[0][4][0]) if rank else own
    if not environ.get(RAY_GPUS_VARIABLE):
        place = [f"--nnodes={len(nodes)}", f"--node-rank={rank}", f"--master-addr={leader}"]
        return [*command, *place, *(["--headless"] if rank else [])]

    if importlib.util.find_spec("ray") is None:
        sys.exit(
            "the image has no Ray: install it, or leave out --distributed-executor-backend for vLLM's own launcher"
        )
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", f"--node-ip-address={own}"]
    start.append(f"--num-gpus={environ[RAY_GPUS_VARIABLE]}")
    address = f"[{leader}]:{_RAY_PORT}" if ":" in str(leader) else f"{leader}:{_RAY_PORT}"
    if rank:
        _until("Ray's head", lambda: socket.create_connection((str(leader), _RAY_PORT), timeout=5).close())
        return [*start, "--block", f"--address={address}"]
    subprocess.run([*start, "--head", f"--port={_RAY_PORT}", "--include-dashboard=false"], check=True)
    subprocess.run([sys.executable, "-c", _AWAIT_RAY_NODES, address, str(len(nodes))], check=True)
    return ["env", f"RAY_ADDRESS={address}", *command]


def _until(what: str, attempt: Callable[[], object]) -> object:
    print(f"Waiting for {what}", flush=True)
    while True:
        try:
            return attempt()
        except OSError:
            time.sleep(0.5)


def error_in(line: str) -> str | None:
    line = re.sub(r"\x1b\[[0-9;]*m", "", line).rstrip()
    found = _EXPLANATION.search(line) or _ERROR_LINE.search(line)
    return found[1][:1000] if found and not _ONLY_A_CONSEQUENCE.search(line) else None


def run(command: list[str], message_file: Path) -> int:
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    told_to_stop = threading.Event()

    def pass_on(number: int, _: object) -> None:
        told_to_stop.set()
        os.kill(child.pid, number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    errors: collections.deque[tuple[float, str]] = collections.deque(maxlen=1)

    def copy_output() -> None:
        while child.stdout and (line := child.stdout.readline(_MAX_LINE_BYTES)):
            os.write(sys.stdout.fileno(), line)
            if (b"rror" in line or b"Exception" in line or b"failed" in line) and (
                error := error_in(line[:4096].decode(errors="replace"))
            ):
                errors.append((time.monotonic(), error))

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    while (ended := os.wait())[0] != child.pid:  # As process 1, this also collects orphans.
        pass
    copier.join(2)  # A worker that outlives vLLM keeps the pipe open.
    # When its core dies, vLLM's server exits with 0.
    code = os.waitstatus_to_exitcode(ended[1]) or int(not told_to_stop.is_set())
    if code < 0:
        cause = f"vLLM was ended by {signal.Signals(-code).name}"
    else:
        cause = next((error for at, error in errors if code and time.monotonic() - at < _RECENT_SECONDS), "")
    with contextlib.suppress(OSError):
        message_file.write_text(cause)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # Process 1 would ignore it while it waits for its peers.
    os._exit(run(joined(sys.argv[1:], os.environ), Path("/dev/termination-log")))
