"""A TrainingJob without Kubernetes: the real coordinator, and real agents that run real processes.

The coordinator has a thread of its own, so tests and benchmarks call this from plain blocking code:

    with LocalJob([sys.executable, "train.py"], tmp_path, min=2, max=3) as job:
        job.wait(lambda: job.step > 5)
        job.kill_process(job.trainers[0])
        assert job.wait_for_end().succeeded

Like the controller, it replaces lost workers, unless `replace` is False.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from oarlock.api.training_status import TrainingJobStatus
from oarlock.coordinator.job import Job
from oarlock.coordinator.policy import Departure, Policy, Seat, Timing
from oarlock.coordinator.server import RefusedError, serve
from oarlock.coordinator.session import Session
from oarlock_workers.agent.inject import inject
from tests.support.waiting import eventually

KUBELET_SECONDS = 0.5  # how late the end of a worker is seen from outside


@dataclass
class Worker:
    name: str
    node: str
    agent: subprocess.Popen
    log_file: Path
    departure: Departure | None = None
    ended_at: float | None = None

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def processes(self):
        """Its ranks' processes, by local rank."""
        found = {}
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.agent.pid).children():
                with contextlib.suppress(psutil.Error, KeyError):
                    found[int(child.environ()["LOCAL_RANK"])] = child
        return found

    def signal_all(self, number):
        """The agent is stopped first, so that it neither starts a process nor reports what happens to the rest."""
        if self.agent.poll() is None:
            agent = psutil.Process(self.agent.pid)
            agent.suspend()
            eventually(lambda: agent.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), interval=0.001)
            for process in [agent, *agent.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)


class LocalJob:
    def __init__(
        self, command, folder, *, min=1, max=None, workers=None, processes=1, env=None, nodes=None, replace=True,
        timing=None, agent_python=sys.executable, agent_options=(), **policy,
    ):  # fmt: skip
        """`nodes` maps a worker's serial number to its node's name. `policy` takes the fields of `Policy`."""
        self.command, self.folder, self.env, self.replace = [*map(str, command)], Path(folder), env or {}, replace
        self.policy = Policy(min, max or min, **{"backoff_seconds": 0.1} | policy)
        self.timing = timing or Timing(beat=0.5, silence=20)
        self.size = workers or self.policy.max_workers
        self.workers = {}
        self.departed = []
        self.events = []
        self.stored = []  # each status that was made durable
        self.port = 0
        self._nodes = nodes or (lambda serial: f"node-{serial}")
        self._agent_python = agent_python
        self._agent_options = [*agent_options, *([f"--processes={processes}"] if processes else [])]
        self._serials = itertools.count()
        self._known = TrainingJobStatus()
        self._server = None

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self._home = Path(tempfile.mkdtemp(prefix="oarlock-"))  # short, since a socket's path is limited
        inject(self._home)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start_coordinator()
        self._tending = asyncio.run_coroutine_threadsafe(self._tend(), self._loop)
        return self

    def __exit__(self, error, *_):
        if error:
            print(self.logs(), self.events, self.status, sep="\n", file=sys.stderr)
        self._tending.cancel()
        self.stop_coordinator()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for worker in self.workers.values():
            worker.signal_all(signal.SIGKILL)
            worker.agent.wait()
        shutil.rmtree(self._home)

    @property
    def status(self):
        return self._call(lambda: TrainingJobStatus(**self.job.record()))

    @property
    def step(self):
        return self.job.tracker.step

    @property
    def generation(self):
        return self.job.generation

    @property
    def trainers(self):
        """The workers of the live generation, by rank. Empty between generations."""
        job = self.job
        return self._call(lambda: [] if job.ending else [self.workers[n] for n in job.trainers if n in self.workers])

    def logs(self):
        return "\n".join(f"--- {worker.name}\n{worker.log}" for worker in [*self.departed, *self.workers.values()])

    def wait(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while True:
            ended = self.job.outcome
            if result := condition():
                return result
            assert not ended, f"the job ended first: {ended}"
            assert time.monotonic() < deadline, f"still not so after {timeout} s"
            if self._tending.done():
                self._tending.result()
            time.sleep(0.01)

    def wait_for_end(self, timeout=240):
        """Returns the outcome once the agents have exited."""
        outcome = self.wait(lambda: self.job.outcome, timeout)
        for worker in self._call(lambda: [*self.workers.values()]):
            if worker.name not in self.job.fenced:
                worker.agent.wait(60)
        return outcome

    def kill_process(self, worker, local_rank=0, number=signal.SIGKILL):
        worker.processes()[local_rank].send_signal(number)

    def kill_worker(self, worker):
        worker.signal_all(signal.SIGKILL)

    def freeze(self, worker):
        worker.signal_all(signal.SIGSTOP)

    def thaw(self, worker):
        worker.signal_all(signal.SIGCONT)

    def drain(self, worker):
        """What deleting its pod does."""
        worker.agent.terminate()

    def resize(self, size, leavers=None):
        """As the scheduler does it. Unless `leavers` are named, the newest workers go."""

        def change():
            self.size = size
            for worker in leavers or self._staying()[size:]:
                worker.departure = Departure("Shrunk", "The job shrinks", disruptive=False)
            self._sync()

        self._call(change)

    def preempt(self):
        """Gives all workers notice, and waits until they are gone. `resize` starts the job again."""

        def change():
            self.size = 0
            for worker in self.workers.values():
                worker.departure = Departure("Preempted", "A job of higher priority needs the GPUs")
            self._sync()

        self._call(change)
        self.wait(lambda: not self.workers)

    def drop_connections(self, *workers):
        connections = self._session.connections
        dropped = self._call(lambda: [connections[each.name] for each in workers or self.workers.values()])
        self._call(lambda: [each.transport.abort() for each in dropped])
        self.wait(lambda: not any(each in dropped for each in [*connections.values()]))

    def stop_coordinator(self):
        """As in a crash: only what was stored is kept."""

        async def stop():
            if self._server:
                self._server.close()
                self._session.close()
                self._server = None
                await asyncio.sleep(0.01)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()

    def start_coordinator(self):
        async def start():
            self.job = Job(self.policy, self.timing, self._known, time.time())
            self._session = Session(self.job, self)
            self._server = await serve(self._authenticate, "127.0.0.1", self.port)
            self.port = self._server.sockets[0].getsockname()[1]
            self._sync()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    async def store(self, job):
        self._known = TrainingJobStatus(**job.record())
        self.stored.append(self._known)

    def changed(self, job):
        self._known = TrainingJobStatus(**job.record())
        self.events += job.events
        job.events.clear()

    async def _authenticate(self, token):
        if token not in self.workers or not self._server:
            raise RefusedError("unknown token")
        return self._session, token

    def _call(self, function):
        if self._loop.is_closed():
            return function()
        future = concurrent.futures.Future()

        def run():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._loop.call_soon_threadsafe(run)
        return future.result()

    def _staying(self):
        members = self.job.members
        return [
            worker
            for name, worker in self.workers.items()
            if not (worker.departure or name in self.job.fenced or (name in members and members[name].departure))
        ]

    async def _tend(self):
        while True:
            await asyncio.sleep(0.1)
            if self._server and not self.job.outcome:
                self._sync()

    def _sync(self):
        """The controller's and the kubelet's part."""
        now = time.time()
        for worker in [*self.workers.values()]:
            if worker.agent.poll() is not None:
                worker.ended_at = worker.ended_at or now
            if worker.ended_at and now - worker.ended_at > KUBELET_SECONDS:
                self.job.lose(worker.name, "Infrastructure", "WorkerLost", "Its agent ended", now)
                self.departed.append(self.workers.pop(worker.name))
                if not self.replace and not worker.departure:
                    self.size -= 1
        present = self._staying() if self.replace else [w for w in self.workers.values() if not w.departure]
        if now > self.job.ending_since + KUBELET_SECONDS or not self.job.fenced:
            for _ in range(self.size - len(present)):
                self._start_worker()
        self.job.seat([Seat(each.name, each.node, departure=each.departure) for each in self.workers.values()], now)
        self._session.stir()

    def _start_worker(self):
        serial = next(self._serials)
        name = f"worker-{serial}"
        home = self._home / name
        (home / "token").mkdir(parents=True)
        (home / "token" / "token").write_text(name)
        argv = [self._agent_python, "-S", self._home / "agent.py", f"127.0.0.1:{self.port}", f"--home={home}"]
        environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "OARLOCK_JOB": "local", "WORKER": name}
        log_file = self.folder / f"{name}.log"
        with log_file.open("w") as log:
            agent = subprocess.Popen(
                [*argv, *self._agent_options, "--", *self.command],
                env=os.environ | environment | {"OARLOCK_JOB_UID": self._home.name} | self.env,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        self.workers[name] = Worker(name, self._nodes(serial), agent, log_file)

    def set_policy(self, **fields):
        self.policy = self.job.policy = replace(self.policy, **fields)
