"""What one job of 2,000 workers costs the coordinator. The workers are simulated; the server and sockets are real.

The coordinator has a process of its own, so its CPU time and memory are its alone. Checking tokens and storing
generations, which are the API server's work, are left out.
"""

import asyncio
import contextlib
import json
import multiprocessing
import random
import resource
import time
from dataclasses import asdict
from multiprocessing.connection import Connection

import orjson
import psutil
import uvloop

from oarlock.api.training_status import TrainingJobStatus
from oarlock.coordinator.job import Job
from oarlock.coordinator.policy import Policy, Seat, Timing
from oarlock.coordinator.server import serve
from oarlock.coordinator.session import Session
from oarlock_workers.agent.protocol import VERSION, encode
from tests.coordinator.simulated import SimulatedAgent


class _Forgetful:
    async def store(self, job: Job) -> None:
        job.record()["membership"].to_json()

    def changed(self, job: Job) -> None:
        job.events.clear()


def _coordinate(workers: int, parent: Connection) -> None:
    async def run() -> None:
        job = Job(Policy(workers // 2, workers), Timing(), TrainingJobStatus(), time.time())
        job.seat([Seat(f"worker-{index}", f"node-{index}") for index in range(workers)], time.time())
        session = Session(job, _Forgetful())

        async def authenticate(token: str) -> tuple[Session, str]:
            return session, token

        server = await serve(authenticate, "127.0.0.1", 0)
        parent.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    uvloop.run(run())


class _Fleet:
    def __init__(self, port: int) -> None:
        self.port = port
        self.steps_a_second = 1.0
        self.agents: dict[str, SimulatedAgent] = {}
        self.tasks: dict[str, asyncio.Task[None]] = {}

    def add(self, name: str) -> None:
        self.agents[name] = SimulatedAgent(library=True)
        self.tasks[name] = asyncio.create_task(self._converse(name, self.agents[name]))

    def kill(self, name: str) -> None:
        del self.agents[name]
        self.tasks.pop(name).cancel()

    async def stepping(self, generation: int) -> None:
        async with asyncio.timeout(120):
            while not all(each.state.stepping and each.state.generation >= generation for each in self.agents.values()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def _converse(self, name: str, agent: SimulatedAgent) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 20)
        writer.write(encode("hello", version=VERSION, token=name, host="127.0.0.1", probe_port=1, processes=1))
        beating = asyncio.create_task(self._beat(agent, writer))
        with contextlib.closing(writer), contextlib.ExitStack() as stack:
            stack.callback(beating.cancel)
            async for line in reader:
                order = orjson.loads(line)
                if order["type"] == "probe":
                    writer.write(encode("probed", worker=order["worker"], alive=order["worker"] in self.agents))
                elif order["type"] != "beat":
                    if order["type"] != "welcome":
                        agent.obey(order["type"], order)
                    agent.warm_up()
                    writer.write(encode("state", orders=agent.orders, **vars(agent.state)))

    async def _beat(self, agent: SimulatedAgent, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(random.uniform(0, Timing().beat))
        while True:
            step = int(time.monotonic() * self.steps_a_second)
            writer.write(encode("beat", **asdict(agent.progress(step, seconds=1 / self.steps_a_second))))
            await asyncio.sleep(Timing().beat)


async def _measure(coordinator: psutil.Process, port: int, workers: int, seconds: float) -> dict[str, float]:
    def cpu_seconds() -> float:
        return sum(coordinator.cpu_times()[:2])

    fleet, empty = _Fleet(port), coordinator.memory_info().rss
    for index in range(workers):
        fleet.add(f"worker-{index}")
    await fleet.stepping(2)
    figures: dict[str, float] = {"simulated_workers": workers}
    for rate in (1, 1000):
        fleet.steps_a_second, before = rate, cpu_seconds()
        await asyncio.sleep(seconds)
        figures[f"cpu_cores_at_{rate}_steps_per_s"] = round((cpu_seconds() - before) / seconds, 3)
    recoveries = []
    for trial in range(3):
        started, before = time.monotonic(), cpu_seconds()
        fleet.kill(f"worker-{trial}")
        await fleet.stepping(3 + trial)
        recoveries.append((time.monotonic() - started, cpu_seconds() - before))
    wall, cpu = sorted(recoveries)[1]
    figures |= {"new_generation_s": round(wall, 3), "new_generation_cpu_s": round(cpu, 3)}
    figures["memory_mb"] = round((coordinator.memory_info().rss - empty) / 1e6, 1)
    for name in [*fleet.agents]:
        fleet.kill(name)
    return figures


def measure(workers: int = 2000, seconds: float = 6) -> dict[str, float]:
    """CPU while stepping, the time from a worker's death until all others have a new generation, and added memory."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_coordinate, args=(workers, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        return uvloop.run(_measure(psutil.Process(process.pid), ours.recv(), workers, seconds))
    finally:
        process.kill()


if __name__ == "__main__":
    results = measure()
    for figure, value in results.items():
        print(f"{figure:32} {value}")
    print(json.dumps(results))
