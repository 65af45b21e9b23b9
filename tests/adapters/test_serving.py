import asyncio
import threading

import pytest

from oarlock_workers.adapters import changes
from oarlock_workers.engine.popularity import Popularity
from oarlock_workers.engine.shelf import Limits as ShelfLimits
from oarlock_workers.router.names import MAX_LISTED, Limits
from oarlock_workers.router.routing import Balancer, Demand, Replica
from oarlock_workers.storage import StorageError
from tests.adapters.catalogs import collect
from tests.adapters.folders import peft_folder
from tests.router.rig import expected, until


def fetches(rig):
    return sum(key.endswith(".safetensors") for key in rig.storage.reads)


async def has_status(rig, model, status):
    return (await rig.ask(model=model)).status == status


async def test_unknown_names_are_404_and_reach_no_engine(rig):
    pod = await rig.engine()
    digest, _ = rig.publish("billing", 1)
    other, _ = rig.publish("other", 2)
    await rig.start()
    for model in ("nope", "", "../billing", "billing@", "billing@123", f"billing@{other}", digest, "x" * 10**6, "a\0"):
        reply = await rig.ask(model=model)
        assert (reply.status, reply.error["code"]) == (404, "model_not_found")
        assert len(reply.error["message"]) < 300
    assert pod.vllm.requests == []


async def test_repeats_of_an_unknown_name_cost_the_storage_one_read(rig):
    await rig.start(limits=Limits(unknown_seconds=600))
    for _ in range(2):
        assert {reply.status for reply in await asyncio.gather(*(rig.ask(model="nope") for _ in range(30)))} == {404}
    assert sum("nope" in key for key in rig.storage.reads) == 1


async def test_a_key_that_asks_for_many_unknown_names_is_cut_off_and_other_keys_are_not(rig):
    await rig.engine()
    rig.publish("billing", 1)
    (rig.folder / "keys" / "second").write_text("another-key")
    await rig.start(limits=Limits(misses_per_second=0.001, miss_burst=10, threads=1))
    statuses = [reply.status for reply in await asyncio.gather(*(rig.ask(model=f"nope-{n}") for n in range(100)))]
    assert (statuses.count(404), statuses.count(429)) == (11, 89)
    assert sum("nope" in key for key in rig.storage.reads) == 11
    assert (await rig.ask(model="billing", headers={"Authorization": "Bearer another-key"})).status == 200


async def test_a_flood_of_unknown_names_is_cut_off_and_holds_up_no_known_one(rig):
    await rig.engine()
    _, weights = rig.publish("billing", 1)
    await rig.start(limits=Limits(fresh_seconds=0, patience_seconds=600, waiting_lookups=4, threads=2, cached=2))
    await rig.ask(model="billing")
    gate = threading.Event()
    rig.storage.before_read = lambda key: "nope" in key and gate.wait(120)
    flood = [asyncio.create_task(rig.ask(model=f"nope-{index}")) for index in range(20)]
    await until(lambda: sum(task.done() for task in flood) == 16)
    assert (await rig.ask(model="billing")).text == expected(weights)
    gate.set()
    assert sorted(reply.status for reply in await asyncio.gather(*flood)) == [404] * 4 + [429] * 16


async def test_a_cold_adapter_is_fetched_once_however_many_wait_and_whoever_leaves(rig):
    pod = await rig.engine()
    _, weights = rig.publish("billing", 1)
    await rig.start()
    gate = threading.Event()
    rig.storage.before_read = lambda key: key.endswith(".safetensors") and gate.wait(120)
    first = asyncio.create_task(rig.ask(model="billing"))
    await until(lambda: any(key.endswith(".safetensors") for key in rig.storage.reads))
    others = asyncio.gather(*(rig.ask(model="billing") for _ in range(30)))
    await until(lambda: rig.fleet.ready[pod.address].load >= 31)
    first.cancel()
    assert (await rig.ask()).text == expected()  # the base model doesn't wait
    gate.set()
    assert {reply.text for reply in await others} == {expected(weights)}
    assert (fetches(rig), len(pod.vllm.loads)) == (1, 1)


async def test_an_adapter_stays_on_one_engine_while_that_keeps_up(rig):
    pods = [await rig.engine() for _ in range(3)]
    rig.publish("billing", 1)
    await rig.start()
    for _ in range(9):
        await rig.ask(model="billing")
    assert sorted(len(pod.vllm.loads) for pod in pods) == [0, 0, 1]


async def test_adapters_are_loaded_again_after_vllm_restarts_unnoticed(rig):
    pods = [await rig.engine("prefill"), await rig.engine()]
    _, weights = rig.publish("billing", 1)
    await rig.start()
    await rig.ask(model="billing")
    await until(lambda: all(engine.adapters for engine in rig.fleet.ready.values()))
    for pod in pods:
        pod.vllm.adapters.clear()
    assert (await rig.ask(model="billing")).text == expected(weights)
    assert ([len(pod.vllm.loads) for pod in pods], fetches(rig)) == ([2, 2], 2)


async def test_vllms_reason_for_refusing_an_adapter_reaches_the_client(rig):
    limits = ShelfLimits(retry_seconds=600)
    prefill, pod = await rig.engine("prefill", limits), await rig.engine(limits=limits)
    prefill.vllm.refuse_adapters = pod.vllm.refuse_adapters = True
    rig.publish("billing", 1)
    await rig.start()
    for _ in range(2):
        assert "the rank is too high" in (await rig.ask(model="billing")).error["message"]
    assert len(pod.vllm.loads) == 1
    await until(lambda: rig.catalog.current("billing").state.failure)


@pytest.mark.parametrize("outage", ["refuses", "hangs", "vanishes"])
async def test_warm_adapters_serve_through_a_storage_outage(rig, outage):
    await rig.engine()
    digest, weights = rig.publish("billing", 1)
    rig.publish("cold", 2)
    await rig.start(limits=Limits(poll_seconds=0.01, fresh_seconds=0, unknown_seconds=0, patience_seconds=0.05))
    models = ("billing", f"billing@{digest}")
    for model in models:
        await rig.ask(model=model)
    gate, folder = threading.Event(), rig.folder / "catalog"

    def obstacle(_):
        if outage == "refuses" and not gate.is_set():
            raise StorageError("down")
        gate.wait(120 * (outage == "hangs"))

    rig.storage.before_read = obstacle
    away = folder.rename(rig.folder / ("away" if outage == "vanishes" else "catalog"))
    try:
        for model in models * 3:
            assert (await rig.ask(model=model)).text == expected(weights)
        if outage == "refuses":
            assert (await rig.ask(model="cold")).error["code"] == "catalog_unavailable"
    finally:
        away.rename(folder)
        gate.set()
    assert (await rig.ask(model="cold")).status == 200


async def test_steady_traffic_reads_only_the_beacon_and_a_change_only_its_own_name(rig):
    await rig.engine()
    names = [f"a{index}" for index in range(20)]
    for name in [*names, "billing"]:
        rig.publish(name, 1)
    await rig.start(limits=Limits(poll_seconds=0.01, fresh_seconds=600, patience_seconds=600))
    await until(lambda: "pins.json" in rig.storage.reads)
    for name in [*names, "billing"]:
        await rig.ask(model=name)
    rig.storage.reads.clear()
    assert {reply.status for reply in await asyncio.gather(*(rig.ask(model=name) for name in names * 3))} == {200}
    assert set(rig.storage.reads) <= {"changed"}
    rig.catalog.delete("billing")
    await until(lambda: has_status(rig, "billing", 404))
    assert {key.rpartition("/")[2] for key in rig.storage.reads if key.startswith("heads")} == {"billing.json"}


async def test_a_change_whose_writer_died_before_the_beacon_is_found_all_the_same(rig, monkeypatch):
    await rig.engine()
    rig.publish("billing", 1)
    await rig.start(limits=Limits(fresh_seconds=0.2))
    await rig.ask(model="billing")
    monkeypatch.setattr(changes, "announce", lambda *_: None)
    rig.catalog.delete("billing")
    await until(lambda: has_status(rig, "billing", 404))


async def test_a_revision_that_requests_name_is_safe_from_gc(rig):
    await rig.engine()
    (used, weights), (unused, _), _ = (rig.publish("billing", seed) for seed in range(3))
    await rig.start()
    await rig.ask(model=f"billing@{used[:12]}")
    assert collect(rig.catalog).revisions == (unused,)
    assert (await rig.ask(model=f"billing@{used[:12]}")).text == expected(weights)
    assert (await rig.ask(model=f"billing@{unused[:12]}")).status == 404


async def test_pinned_adapters_are_on_every_engine_before_any_request_and_outlast_others(rig):
    first = await rig.engine(limits=ShelfLimits(adapters=2, settle_seconds=0))
    pinned, _ = rig.publish("billing", 0)
    rig.catalog.set_pins(["billing", "not-yet-published"])
    await rig.start()
    await until(lambda: pinned in first.vllm.adapters)
    for seed in (1, 2, 3):
        rig.publish(f"a{seed}", seed)
        for _ in range(3):
            assert (await rig.ask(model=f"a{seed}")).status == 200
    assert [load["lora_name"] for load in first.vllm.loads].count(pinned) == 1
    assert pinned in first.vllm.adapters

    newcomer = await rig.engine("prefill")
    await until(lambda: pinned in newcomer.vllm.adapters)
    newer, _ = rig.publish("billing", 4)
    await until(lambda: newer in newcomer.vllm.adapters and newer in first.vllm.adapters)
    assert newcomer.vllm.requests == []


async def test_strangers_do_not_push_a_regular_off_the_disk(rig):
    pod = await rig.engine(limits=ShelfLimits(adapters=2, settle_seconds=0))
    digests = [rig.publish(f"a{seed}", seed)[0] for seed in range(5)]
    await rig.start()
    for seed in (0, 0, 0, 1, 2, 3, 4, 0):
        await rig.ask(model=f"a{seed}")
    assert [load["lora_name"] for load in pod.vllm.loads] == digests


def test_a_new_favourite_displaces_one_whose_day_is_over():
    popularity = Popularity()
    for adapter in ["old"] * 1000 + ["new", "other"] * 100:
        popularity.use(adapter, held=2)
    assert popularity.least(["old", "new"]) == "old"


async def test_cold_loads_are_bounded_and_hold_up_no_warm_adapter(rig):
    pod = await rig.engine(limits=ShelfLimits(concurrent_fetches=2))
    published = [rig.publish(f"a{seed}", seed) for seed in range(7)]
    await rig.start()
    await rig.ask(model="a0")
    gate = threading.Event()
    rig.storage.before_read = lambda key: key.endswith(".safetensors") and gate.wait(120)
    cold = [asyncio.create_task(rig.ask(model=f"a{seed}")) for seed in range(1, 7)]
    try:
        await until(lambda: fetches(rig) == 3 and rig.fleet.ready[pod.address].load == 6)
        pod.vllm.adapters.clear()  # Not even loading it into vLLM again waits for the storage.
        assert ((await rig.ask(model="a0")).text, fetches(rig)) == (expected(published[0][1]), 3)
    finally:
        gate.set()
    assert [reply.text for reply in await asyncio.gather(*cold)] == [expected(weights) for _, weights in published[1:]]


async def test_disk_and_registrations_are_bounded_and_an_adapter_in_use_is_never_evicted(rig):
    pod = await rig.engine(limits=ShelfLimits(adapters=2, settle_seconds=0))
    published = {f"a{seed}": rig.publish(f"a{seed}", seed) for seed in range(5)}
    await rig.start()
    pod.vllm.pause_at = 5
    held = asyncio.create_task(rig.ask(model="a0", max_tokens=8))
    await until(lambda: pod.vllm.paused)
    for name in ("a1", "a2", "a3", "a1"):
        assert (await rig.ask(model=name)).text == expected(published[name][1])
        assert {path.name for path in pod.folder.iterdir()} == {published["a0"][0], published[name][0]}
        assert pod.vllm.adapters.keys() == {published["a0"][0], published[name][0]}
    also_held = asyncio.create_task(rig.ask(model="a1", max_tokens=8))
    await until(lambda: pod.vllm.paused == 2)
    assert (await rig.ask(model="a4")).error["code"] == "adapters_full"
    pod.vllm.resume.set()
    assert (await held).status == (await also_held).status == (await rig.ask(model="a4")).status == 200


async def test_a_router_knows_what_an_engine_holds_whenever_it_joins(rig):
    pod = await rig.engine(limits=ShelfLimits(adapters=2, settle_seconds=0))
    digests = [rig.publish(f"a{seed}", seed)[0] for seed in range(3)]
    await rig.start()
    for seed in (0, 1):
        await rig.ask(model=f"a{seed}")
    other = await rig.another_router()
    assert other.fleet.ready[pod.address].adapters == {*digests[:2]}
    await rig.ask(model="a2")
    await until(lambda: all(each.fleet.ready[pod.address].adapters == {*digests[1:]} for each in (rig, other)))


async def test_churn_on_a_small_disk_gives_no_wrong_answer(rig):
    published = {f"a{seed}": rig.publish(f"a{seed}", seed) for seed in range(8)}
    limits = ShelfLimits(disk_bytes=len(published["a0"][1]) * 5, settle_seconds=0)
    pod = await rig.engine(limits=limits)
    await rig.start()

    async def client(step):
        for turn in range(16):
            name = f"a{turn * step % 8}"
            assert (await rig.ask(model=name)).text == expected(published[name][1])

    await asyncio.gather(*(client(step) for step in (1, 3, 5)))
    assert len(list(pod.folder.iterdir())) == 5


async def test_adapters_go_only_to_engines_of_the_routers_catalog(rig):
    without, with_catalog = await rig.engine(catalog=None), await rig.engine(revision="r2")
    rig.publish("billing", 1)
    await rig.start()
    await asyncio.gather(*(rig.ask(model="billing") for _ in range(20)))
    assert (len(without.vllm.requests), len(with_catalog.vllm.requests)) == (0, 20)


async def test_the_list_of_models_stays_small(rig):
    folder = peft_folder(rig.folder / "peft")
    list(rig.catalog.publish_many((f"a{index}", folder) for index in range(MAX_LISTED + 5)))
    await rig.start()
    async with rig.http.get("/v1/models") as response:
        assert len((await response.json())["data"]) == 1 + MAX_LISTED


def test_a_rare_adapter_waits_for_the_replica_that_has_it_and_a_popular_one_spreads():
    balancer, home, other = Balancer(), Replica("home", adapter_slots=4, adapters={"rare", "hot"}), Replica("other")
    for replica in (home, other):
        balancer.add(replica)

    def route(adapter, now):
        balancer.submit(Demand(100, adapter=adapter), now)
        (chosen,) = balancer.assign(now)
        balancer.finished(chosen, now)
        return chosen.decode

    for busy in "xyz":
        home.first_token(home.begin(Demand(100, adapter=busy), 0), 0, measured=False)
    assert {route("rare", now) for now in range(100, 2000, 100)} == {home}
    assert [route("hot", 2000 + number / 10) for number in range(100)][::99] == [home, other]
