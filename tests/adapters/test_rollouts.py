"""New revisions, canaries and rollbacks, through two real routers."""

import asyncio
import threading
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import REGISTRY

from oarlock_workers.adapters import AdapterError, Lineage, transitions
from oarlock_workers.adapters.records import NOTHING
from oarlock_workers.router import revision_metrics
from oarlock_workers.router.names import Limits
from oarlock_workers.router.traffic import Traffic
from oarlock_workers.storage import StorageError
from tests.adapters.folders import peft_folder
from tests.router.rig import expected, metric, until

# Names are read only when their beacon says so.
LIMITS = Limits(poll_seconds=0.01, fresh_seconds=600, patience_seconds=600, tick_seconds=0.001)


class Scene:
    def __init__(self, rig, routers, pods):
        self.rig, self.routers, self.pods, self.catalog = rig, routers, pods, rig.catalog
        self.texts = {}

    def stage(self, seed, share=0):
        folder = peft_folder(self.rig.folder / "peft" / str(seed), seed)
        digest = self.catalog.publish("billing", folder, share=share).revision
        self.texts[digest] = expected((folder / "adapter_model.safetensors").read_bytes())
        return digest

    def corrupt(self, digest):
        (path,) = self.rig.folder.glob(f"catalog/revisions/*/{digest}/*/adapter_model.safetensors")
        path.write_bytes(path.read_bytes()[:-1] + b"!")

    async def answer(self, router, model="billing", **fields):
        """The revision that answered, which must be the one that the reply names."""
        reply = await router.ask(model=model, **fields)
        assert (reply.status, reply.error) == (200, None)
        digest = reply.headers["X-Oarlock-Revision"]
        assert {document["model"] for document in reply.documents} == {f"billing@{digest[:12]}"}
        assert reply.text == self.texts[digest]
        return digest

    async def answers(self, count=1, **fields):
        return Counter(await asyncio.gather(*(self.answer(router, **fields) for router in self.routers * count)))

    async def settles_on(self, digest, count=1):
        async def settled():
            return set(await self.answers(count)) == {digest}

        await until(settled)

    async def records(self, action):
        async def recorded():
            await self.answers()
            return self.catalog.current("billing").action == action

        await until(recorded)
        return self.catalog.current("billing").state

    @asynccontextmanager
    async def traffic(self):
        async def client(stream):
            while not stop.is_set():
                await self.answers(stream=stream)

        stop = asyncio.Event()
        async with asyncio.TaskGroup() as clients:
            for stream in (False, True):
                clients.create_task(client(stream))
            yield
            stop.set()


@pytest.fixture
async def scene(rig):
    pods = [await rig.engine(), await rig.engine()]
    await rig.start(limits=LIMITS)
    return Scene(rig, [rig, await rig.another_router(limits=LIMITS)], pods)


async def test_a_name_follows_publishes_and_rollbacks_under_load_and_a_revision_stays_put(scene):
    first = scene.stage(1, 100)
    async with scene.traffic():
        await scene.settles_on(first)
        second = scene.stage(2, 100)
        await scene.settles_on(second)
        assert {
            *await scene.answers(model=f"billing@{first[:12]}"),
            *await scene.answers(model=f"billing@{first}"),
        } == {first}
        scene.catalog.rollback("billing")
        await scene.settles_on(first)
    for pod in scene.pods:
        assert all(load["lora_path"] == str(pod.folder / load["lora_name"]) for load in pod.vllm.loads)
        assert {load["lora_name"] for load in pod.vllm.loads} <= {first, second}


@pytest.mark.parametrize("share", [100, 99])
async def test_a_new_revision_gets_no_traffic_until_it_is_loaded(scene, share):
    old, new, gate = scene.stage(1, 100), scene.stage(2), threading.Event()
    await scene.answers()
    storage = scene.rig.storage
    storage.before_read = lambda key: key.startswith(f"revisions/{new[:3]}/{new}") and gate.wait(120)
    scene.catalog.promote("billing", share=share)
    try:
        await until(lambda: any(new in key for key in storage.reads))
        for _ in range(5):
            assert set(await scene.answers(3)) == {old}
    finally:
        gate.set()
    await scene.settles_on(new)


async def test_a_new_revision_waits_out_a_storage_outage_and_is_not_blamed_for_it(scene):
    old, new = scene.stage(1, 100), scene.stage(2)
    await scene.answers()

    def refuse(key):
        if new in key:
            raise StorageError("down")

    scene.rig.storage.before_read = refuse
    scene.catalog.promote("billing")
    await until(lambda: sum(new in key for key in scene.rig.storage.reads) >= 3)
    assert set(await scene.answers()) == {old}
    scene.rig.storage.before_read = lambda key: None
    await scene.settles_on(new)


async def test_a_canary_gets_its_share_and_has_its_own_metrics(scene):
    old, new = scene.stage(101, 100), scene.stage(102, 25)
    seen = await scene.answers(100, stream=True)
    assert 15 < seen[new] < 90  # 50 are expected, and this is over five standard deviations
    for digest in (old, new):
        labels = {"adapter": "billing", "revision": digest[:12]}
        await until(lambda d=digest, at=labels: metric("revision_requests_total", outcome="ok", **at) == seen[d])
        assert metric("revision_first_chunk_seconds_count", **labels) == seen[digest]
    scene.catalog.rollback("billing")
    await scene.settles_on(old, 25)


@pytest.mark.parametrize("share", [100, 50])
@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
@pytest.mark.parametrize("fault", ["corrupt", "unloadable", "failing"])
async def test_a_bad_revision_is_rolled_back_once_with_the_cause_and_no_request_fails(scene, fault, warm, share):
    scene.stage(0, 100)
    good, bad = scene.stage(1, 100), scene.stage(2)
    if warm:
        await scene.answers()
    if fault == "corrupt":
        scene.corrupt(bad)
    for pod in scene.pods if fault != "corrupt" else ():
        getattr(pod.vllm, fault).add(bad)
    scene.catalog.promote("billing", share=share)
    state = await scene.records("reject")
    cause = {"corrupt": "doesn't match its digest", "unloadable": "the rank is too high", "failing": "requests failed"}
    assert (state.serving, state.failure.revision, cause[fault] in state.failure.cause) == ((good,), bad, True)

    async def is_left_alone():
        def tries():
            return sum(bad in str(call) for pod in scene.pods for call in pod.vllm.requests + pod.vllm.loads)

        before = tries()
        return set(await scene.answers(10)) == {good} and tries() == before

    await until(is_left_alone)
    assert [entry.action for entry in scene.catalog.history("billing")].count("reject") == 1


async def test_two_corrupt_revisions_in_a_row_lead_back_to_the_last_good_one(scene):
    good = scene.stage(1, 100)
    for seed in (2, 3):
        scene.corrupt(scene.stage(seed, 100))
    assert (await scene.records("reject")).current == good


async def test_a_corrupt_revision_that_is_published_again_is_mended(scene):
    scene.stage(1, 100)
    scene.corrupt(new := scene.stage(2, 100))
    await scene.records("reject")

    async def is_mended():  # An engine remembers a failure for a moment.
        scene.stage(2, 100)
        return set(await scene.answers()) == {new}

    await until(is_mended)


async def test_errors_that_the_old_revision_has_too_roll_nothing_back(scene):
    scene.stage(1, 100)
    new = scene.stage(2, 100)
    await scene.settles_on(new)
    for pod in scene.pods:
        pod.vllm.fail_with = 500
    for _ in range(8):
        assert (await scene.rig.ask(model="billing")).status == 500
    for pod in scene.pods:
        pod.vllm.fail_with = None
    for _ in range(8):
        assert (await scene.rig.ask(model="billing", max_tokens=10**9)).status == 400
    assert (set(await scene.answers()), scene.catalog.current("billing").action) == ({new}, "publish")


async def test_a_router_that_cannot_write_to_the_catalog_still_leaves_a_bad_revision(scene):
    def refuse(_):
        raise StorageError("read-only")

    good = scene.stage(1, 100)
    scene.corrupt(scene.stage(2, 100))
    scene.rig.storage.before_write = refuse
    assert set(await scene.answers(5)) == {good}
    assert (await scene.rig.http.get("/v1/models/billing")).status == 200
    assert set(await scene.answers(model=f"billing@{good}")) == {good}


async def test_a_resumed_stream_stays_on_its_revision(scene):
    old = scene.stage(1, 100)
    for pod in scene.pods:
        pod.vllm.pause_at = 2
    answer = asyncio.create_task(scene.answer(scene.rig, stream=True))
    await until(lambda: any(pod.vllm.paused for pod in scene.pods))
    victim, survivor = sorted(scene.pods, key=lambda pod: -pod.vllm.paused)
    victim.vllm.pause_at = survivor.vllm.pause_at = None
    await scene.settles_on(scene.stage(2, 100))
    await victim.vllm.kill()
    assert await answer == old


def test_the_series_by_revision_are_bounded_and_a_canary_always_has_its_own():
    for number in range(1000):
        revision_metrics.count(f"a{number}", "0" * 64, 0.1, error=False, matters=False)
    revision_metrics.count("canary", "1" * 64, 0.1, error=True, matters=True)
    samples = (sample for family in REGISTRY.collect() for sample in family.samples if "adapter" in sample.labels)
    names = {sample.labels["adapter"] for sample in samples}
    assert "canary" in names
    assert len(names) <= revision_metrics.MAX_REVISIONS


A, B, C, D = DIGESTS = [letter * 64 for letter in "abcd"]


def published(last, digest, share=100):
    return transitions.publish(last, digest, "0-0", Lineage(), share)


def test_many_errors_at_one_moment_or_few_among_many_requests_are_no_verdict():
    traffic, last = Traffic(B), published(published(NOTHING, A), B)
    traffic.follow(last.state, busy=False)
    now = last.time.timestamp()
    assert not any(traffic.count(B, now, 0, error=True) for _ in range(50))
    for tick in range(1, 100):
        assert not any(traffic.count(B, now, tick, error=request == 99 and tick > 2) for request in range(100))
    assert not any(traffic.count(B, now + 25 * 3600, tick, error=True) for tick in range(100, 200))
    assert any(traffic.count(B, now, tick, error=True) for tick in range(200, 230))


def test_where_publishes_outrun_loads_traffic_still_moves_on():
    traffic, last = Traffic(A), NOTHING
    for digest in DIGESTS:
        traffic.follow((last := published(last, digest)).state, busy=True)
    serving = [traffic.main]
    for digest in (C, B, D):
        traffic.loaded(digest)
        serving.append(traffic.main)
    assert serving == [A, C, C, D]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from("ppcrl"), st.sampled_from(DIGESTS), st.booleans()), max_size=15))
def test_whichever_changes_a_router_misses_it_never_serves_what_was_rolled_back(steps):
    traffic, last, loading = Traffic(A), published(NOTHING, A), []
    for action, digest, is_seen in steps:
        try:
            if action == "l" and loading:
                traffic.loaded(loading.pop(0))
            elif action != "l":
                last = (
                    transitions.rollback("a", last, None)
                    if action == "r"
                    else published(last, digest, 10 if action == "c" else 100)
                )
        except AdapterError:
            continue
        if is_seen:
            loading += traffic.follow(last.state, busy=True)
            assert {*traffic.choose(0), *traffic.choose(0.99)} <= {*last.state.serving, *last.state.earlier}
            assert last.action != "rollback" or last.state.promoted_at or traffic.main == last.state.current
    for digest in loading + traffic.follow(last.state, busy=True):
        traffic.loaded(digest)
    assert (traffic.choose(0.99)[0], traffic.choose(0)[0]) == (last.state.serving[0], last.state.serving[-1])
