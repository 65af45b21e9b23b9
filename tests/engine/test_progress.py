import asyncio
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from oarlock_workers.engine.progress import Progress
from tests.router.rig import expected, rig_in, until

STUCK_SECONDS = 60


class Engine:
    """Counters, and probes that are answered only while `stepping` is set. Time passes in `run`."""

    def __init__(self):
        self.now = self.probes = 0
        self.counters = {"generation_tokens_total": 0, "kv_cache_usage_perc": 0, "num_requests_waiting": 0}
        self.stepping = asyncio.Event()
        self.progress = Progress(self, "tiny", STUCK_SECONDS, lambda: self.now)

    async def send(self, method, path, body=None):
        if method == "POST":
            self.probes += 1
            await self.stepping.wait()

        async def read():
            return "".join(f"\nvllm:{name}{{}} {value}" for name, value in self.counters.items()).encode()

        @asynccontextmanager
        async def reply():
            yield SimpleNamespace(status=200, read=read)

        return reply()

    async def run(self, seconds, *, busy, moving=None):
        """Returns the seconds at which it counted as stuck."""
        stuck = []
        for _ in range(seconds):
            self.now += 1
            if moving:
                self.counters[moving] += 1
            await self.progress.look(busy=busy)
            await asyncio.sleep(0)
            stuck += [self.now] * self.progress.stuck
        return stuck


@pytest.fixture
async def engine():
    engine = Engine()
    await engine.run(1, busy=False)
    with closing(engine.progress):
        yield engine


async def test_an_idle_engine_is_left_alone(engine):
    assert (await engine.run(600, busy=False), engine.probes) == ([], 0)


@pytest.mark.parametrize("counter", ["generation_tokens_total", "kv_cache_usage_perc"])
async def test_an_overloaded_engine_is_not_stuck_though_a_probe_waits_in_its_queue(engine, counter):
    await engine.run(STUCK_SECONDS // 2, busy=True)
    assert (await engine.run(600, busy=True, moving=counter), engine.probes) == ([], 1)


async def test_a_client_that_reads_slowly_does_not_make_an_engine_stuck(engine):
    engine.stepping.set()
    assert await engine.run(600, busy=True) == []


async def test_a_hung_engine_is_found_also_if_its_clients_give_up_and_recovers_when_it_steps(engine):
    engine.progress.expect_work()
    stuck = await engine.run(100, busy=False, moving="num_requests_waiting")
    assert stuck == list(range(1 + STUCK_SECONDS, 102))
    engine.stepping.set()
    assert await engine.run(100, busy=False) == []


async def test_a_stuck_engine_fails_its_liveness_probe_and_its_stream_goes_on_elsewhere(tmp_path):
    async with rig_in(tmp_path) as rig:
        hung = await rig.engine(stuck_seconds=0.1)
        hung.vllm.pause_at = 0
        await rig.start()
        asking = asyncio.create_task(rig.ask(stream=True))
        await until(lambda: hung.vllm.paused)
        await rig.engine()
        assert (await asking).text == expected()
        assert (await rig.http.get(f"http://{hung.address}/health")).status == 503
