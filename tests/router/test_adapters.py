import asyncio
import threading

from oarlock_workers.engine.shelf import Limits as ShelfLimits
from oarlock_workers.router.names import MAX_LISTED, Limits
from oarlock_workers.storage import StorageError
from tests.router.rig import expected, until


def fetches(rig):
    return sum(key.endswith("manifest.json") for key in rig.storage.reads) // 2  # once for its size, once to verify


async def test_a_name_follows_publishes_and_rollbacks_and_a_revision_stays_put(rig, stream):
    pod = await rig.engine()
    await rig.start()

    async def answer(model):
        reply = await rig.ask(model=model, stream=stream)
        digest = reply.headers["X-Oarlock-Revision"]
        assert {document["model"] for document in reply.documents} == {f"billing@{digest[:12]}"}
        return digest, reply.text

    first, first_weights = rig.publish("billing", 1)
    assert await answer("billing") == (first, expected(first_weights))
    second, second_weights = rig.publish("billing", 2)
    assert await answer("billing") == (second, expected(second_weights))
    assert await answer(f"billing@{first[:12]}") == await answer(f"billing@{first}") == (first, expected(first_weights))
    rig.catalog.rollback("billing")
    assert await answer("billing") == (first, expected(first_weights))
    assert pod.vllm.loads == [{"lora_name": each, "lora_path": str(pod.folder / each)} for each in (first, second)]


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
    await rig.start(limits=Limits(fresh_seconds=600))
    for _ in range(2):
        assert {reply.status for reply in await asyncio.gather(*(rig.ask(model="nope") for _ in range(30)))} == {404}
    assert len(rig.storage.reads) == 1


async def test_a_flood_of_unknown_names_is_cut_off_and_holds_up_no_known_one(rig):
    await rig.engine()
    _, weights = rig.publish("billing", 1)
    await rig.start(limits=Limits(fresh_seconds=0, patience_seconds=600, waiting_lookups=4, threads=2, cached=2))
    await rig.ask(model="billing")
    gate = threading.Event()
    rig.storage.obstacle = lambda key: "nope" in key and gate.wait(120)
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
    rig.storage.obstacle = lambda key: key.endswith("manifest.json") and gate.wait(120)
    first = asyncio.create_task(rig.ask(model="billing"))
    await until(lambda: any(key.endswith("manifest.json") for key in rig.storage.reads))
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
    await until(lambda: all(engine.state.adapters for engine in rig.fleet.ready.values()))
    for pod in pods:
        pod.vllm.adapters.clear()
    assert (await rig.ask(model="billing")).text == expected(weights)
    assert ([len(pod.vllm.loads) for pod in pods], fetches(rig)) == ([2, 2], 2)


async def test_a_corrupt_revision_fails_with_the_cause_once_and_the_old_one_still_serves(rig):
    pod = await rig.engine()
    good, weights = rig.publish("billing", 1)
    bad, _ = rig.publish("billing", 2)
    (path,) = rig.folder.glob(f"catalog/revisions/*/{bad}/adapter_model.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    await rig.start()
    for _ in range(3):
        reply = await rig.ask(model="billing")
        assert (reply.status, "doesn't match its digest" in reply.error["message"]) == (502, True)
    assert (fetches(rig), pod.vllm.loads, list(pod.folder.iterdir())) == (1, [], [])
    assert (await rig.ask(model=f"billing@{good}")).text == expected(weights)


async def test_vllms_reason_for_refusing_an_adapter_reaches_the_client(rig):
    prefill, pod = await rig.engine("prefill"), await rig.engine()
    prefill.vllm.refuse_adapters = pod.vllm.refuse_adapters = True
    rig.publish("billing", 1)
    await rig.start()
    for _ in range(2):
        assert "the rank is too high" in (await rig.ask(model="billing")).error["message"]
    assert len(pod.vllm.loads) == 1


async def test_warm_adapters_serve_through_a_storage_outage(rig):
    await rig.engine()
    _, weights = rig.publish("billing", 1)
    rig.publish("cold", 2)
    await rig.start(limits=Limits(fresh_seconds=0, patience_seconds=0.05))
    await rig.ask(model="billing")

    def refuse(_):
        raise StorageError("down")

    rig.storage.obstacle = refuse
    assert (await rig.ask(model="billing")).text == expected(weights)
    assert (await rig.ask(model="cold")).error["code"] == "catalog_unavailable"
    gate = threading.Event()
    rig.storage.obstacle = lambda _: gate.wait(120)
    assert (await rig.ask(model="billing")).text == expected(weights)
    gate.set()
    assert (await rig.ask(model="cold")).status == 200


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


async def test_churn_on_a_small_disk_gives_no_wrong_answer(rig):
    published = {f"a{seed}": rig.publish(f"a{seed}", seed) for seed in range(8)}
    limits = ShelfLimits(disk_bytes=rig.catalog.size(published["a0"][0]) * 5, settle_seconds=0)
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
    for index in range(MAX_LISTED + 5):
        rig.publish(f"a{index}", 1)
    await rig.start()
    async with rig.http.get("/v1/models") as response:
        assert len((await response.json())["data"]) == 1 + MAX_LISTED
