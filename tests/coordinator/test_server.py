import asyncio
import contextlib
import json
import time
from dataclasses import asdict

import pytest

from oarlock.api.training_status import TrainingJobStatus
from oarlock.coordinator.job import Job
from oarlock.coordinator.policy import Policy, Seat, Timing
from oarlock.coordinator.server import MAX_LINE_BYTES, serve
from oarlock.coordinator.session import Session
from oarlock_workers.agent.protocol import VERSION, WorkerState, encode

IDLE = encode("state", orders=0, **asdict(WorkerState(port=1)))


class Rig:
    def __init__(self):
        self.job = Job(Policy(1, 1), Timing(), TrainingJobStatus(), time.time())
        self.job.seat([Seat("worker", "node")], time.time())
        self.session = Session(self.job, self)
        self.attempts, self.storage_works = asyncio.Queue(), True

    async def store(self, job):
        self.attempts.put_nowait(job.generation)
        if not self.storage_works:
            raise OSError("the API server is down")

    def changed(self, job):
        pass

    async def authenticate(self, token):
        return self.session, token

    async def hear(self):
        return json.loads(await self.reader.readline())


@pytest.fixture
async def rig():
    rig = Rig()
    server = await serve(rig.authenticate, "127.0.0.1", 0)
    rig.reader, rig.writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    with contextlib.closing(server), contextlib.closing(rig.session), contextlib.closing(rig.writer):
        rig.writer.write(encode("hello", version=VERSION, token="worker", host="127.0.0.1", probe_port=1, processes=1))
        assert (await rig.hear())["type"] == "welcome"
        yield rig


async def test_a_generation_is_announced_only_once_it_is_stored(rig):
    rig.storage_works = False
    rig.writer.write(IDLE)
    assert [await rig.attempts.get(), await rig.attempts.get()] == [1, 1]
    rig.writer.write(encode("beat"))
    assert await rig.hear() == {"type": "beat"}
    rig.storage_works = True
    assert (await rig.hear())["generation"] == 1


@pytest.mark.parametrize(
    "line",
    [
        b"not json\n",
        b"[]\n",
        encode("state", orders=0, alive="many"),
        encode("saved", step=-1),
        b" " * 2 * MAX_LINE_BYTES,
    ],
    ids=["text", "list", "wrong type", "negative step", "too long"],
)
async def test_a_malformed_message_ends_the_connection_and_changes_nothing(rig, line):
    rig.writer.write(line)
    assert "malformed or overlong" in (await rig.hear())["why"]
    assert (rig.job.generation, rig.job.ledger.history, rig.job.members["worker"].connected) == (0, [], False)


async def test_a_warning_that_repeats_becomes_one_event(rig):
    rig.writer.write(encode("warning", reason="DiskFull", message="No space left") * 100 + encode("beat"))
    await rig.hear()
    assert [event.reason for event in rig.job.events] == ["DiskFull"]
