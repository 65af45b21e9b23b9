"""Starts each contender on three stand-in nodes, which are process trees on this machine, and watches its steps."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from oarlock.coordinator.policy import Timing
from oarlock.localcluster.cache import cached
from tests.agent.harness import LocalJob
from tests.support.waiting import eventually

WORKER = Path(__file__).with_name("recovery_worker.py")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TORCHFT = "torchft==0.2.0"
TELEMETRY = [f"opentelemetry-{part}==1.39.*" for part in ("api", "sdk", "exporter-otlp-proto-http")]


class Commit(NamedTuple):
    time: float
    step: int
    workers: int


class Arena:
    """A folder and the processes that write to it, all of which go on exit."""

    def __init__(self, layout, blocks):
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._arguments = [layout, str(blocks), str(self.folder)]
        (self.folder / "steps").touch()

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        for log in sorted(self.folder.glob("*.out")) if error else ():
            print(log.name, log.read_text()[-3000:], sep="\n", file=sys.stderr)
        self._stack.close()

    def script(self, loop):
        return [str(WORKER), loop, *self._arguments]

    def start(self, command, **env):
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".out", delete=False) as log:
            process = subprocess.Popen(command, env=os.environ | ENVIRONMENT | env, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(kill_tree, process)
        return process

    def job(self, loop, **options):
        """With the timings that the operator uses."""
        job = LocalJob([sys.executable, *self.script(loop)], self.folder, timing=Timing(), **options)
        return self._stack.enter_context(job)

    def commits(self, after=0.0, workers=None):
        lines = (self.folder / "steps").read_text().rpartition("\n")[0].splitlines()
        found = sorted(Commit(float(at), int(step), int(count)) for at, step, count in map(str.split, lines))
        return [each for each in found if each.time > after and workers in (None, each.workers)]

    def first_commit(self, workers, after=0.0, steps=1):
        """Returns it once that many workers have made `steps` commits each."""

        def check():
            found = self.commits(after, workers)
            return len(found) >= steps * workers and found[0]

        return eventually(check, f"{workers} workers commit a step", timeout=45, interval=0.2)


def kill_tree(process):
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                each.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_oarlock(arena):
    """Like the two below, returns the call that kills a node."""
    job = arena.job("oarlock", min=2, max=3, replace=False)
    return lambda: job.kill_worker(job.workers["worker-2"])


def start_torchrun(arena):
    """The node that is killed never hosts the rendezvous, which torchrun would not survive."""
    endpoint = f"127.0.0.1:{free_port()}"

    def node(host):
        tuning = f"last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2,is_host={host}"
        options = ["--nnodes=2:3", "--max-restarts=10", "--monitor-interval=0.1", "--local-addr=127.0.0.1"]
        options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=bench", f"--rdzv-conf={tuning}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, *arena.script("restarted")]
        return arena.start(command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    return partial(kill_tree, [node(1), node(0), node(0)][-1])


def start_torchft(arena):
    """The join timeout is the lighthouse command's default. A brief one drops healthy replicas that are a bit late."""
    packages, address = install_torchft(), f"127.0.0.1:{free_port()}"
    serve = (
        "import signal, torchft._torchft as ft; "
        f"server = ft.LighthouseServer({address!r}, min_replicas=2, "
        "join_timeout_ms=60_000, quorum_tick_ms=20, heartbeat_timeout_ms=500); signal.pause()"
    )
    environment = {"PYTHONPATH": str(packages), "TORCHFT_LIGHTHOUSE": f"http://{address}", "RUST_LOG": "warn"}
    arena.start([sys.executable, "-c", serve], **environment)
    command = [sys.executable, *arena.script("torchft")]
    return partial(kill_tree, [arena.start(command, WORKER=f"replica{n}", **environment) for n in range(3)][-1])


def install_torchft():
    """Into a cached folder of its own. It uses the project's torch."""

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}"]
        subprocess.run([*pip, "--no-deps", TORCHFT], check=True)
        subprocess.run([*pip, *TELEMETRY], check=True)

    return cached("torchft", TORCHFT.partition("==")[2], "Installing torchft", install)


@contextmanager
def partitioned(worker, coordinator_port):
    """Drops every packet to or from a worker, and new connections to the coordinator, in this network namespace."""
    agent = psutil.Process(worker.agent.pid)
    sockets = [each for process in [agent, *agent.children(recursive=True)] for each in process.net_connections("tcp")]
    rules = [
        f"-A INPUT -p tcp --{end} {port} -j DROP"
        for port in {each.laddr.port for each in sockets}
        for end in ("sport", "dport")
    ]
    rules.append(f"-A INPUT -p tcp --syn --dport {coordinator_port} -j DROP")
    subprocess.run(["iptables-restore"], input="\n".join(["*filter", *rules, "COMMIT\n"]), text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["iptables", "--flush", "INPUT"], check=True)
