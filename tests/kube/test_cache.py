"""The watch cache against a real API server."""

import asyncio

import pytest

from oarlock.kube.cache import Cache, whole
from oarlock.kube.client import PAGE_SIZE, Api, ApiError
from oarlock.kube.kinds import CONFIG_MAP


@pytest.fixture
async def api(namespace):
    async with Api(namespace.connection) as client:
        yield client


def config_map(namespace, name):
    return {"metadata": {"namespace": namespace.namespace, "name": name, "labels": {"test": namespace.namespace}}}


def watched(api, namespace):
    cache = Cache(api, CONFIG_MAP, whole, {"labelSelector": f"test={namespace.namespace}"})
    changes = asyncio.Queue()
    cache.listen(
        lambda before, after: changes.put_nowait(("put" if after else "gone", (after or before)["metadata"]["name"]))
    )
    return cache, changes


async def test_what_was_deleted_or_made_again_during_a_gap_is_reported(api, namespace):
    for name in ("kept", "deleted", "remade"):
        await api.create(CONFIG_MAP, config_map(namespace, name))
    cache, changes = watched(api, namespace)
    await cache.sync()
    assert {changes.get_nowait() for _ in range(3)} == {("put", "kept"), ("put", "deleted"), ("put", "remade")}

    for name in ("deleted", "remade"):
        await api.delete(CONFIG_MAP, namespace.namespace, name)
    await api.create(CONFIG_MAP, config_map(namespace, "remade"))
    await cache.sync()
    told = [changes.get_nowait() for _ in range(changes.qsize())]
    assert told == [("gone", "remade"), ("put", "remade"), ("gone", "deleted")]


async def test_a_late_reply_does_not_bring_back_what_the_watch_saw_go(api, namespace):
    cache, changes = watched(api, namespace)
    watching = asyncio.create_task(cache.run())
    await cache.synced.wait()
    reply = await api.create(CONFIG_MAP, config_map(namespace, "brief"))
    await api.delete(CONFIG_MAP, namespace.namespace, "brief")
    assert [await changes.get(), await changes.get()] == [("put", "brief"), ("gone", "brief")]
    cache.wrote(reply)
    assert len(cache) == 0
    watching.cancel()


async def test_an_older_event_does_not_undo_our_own_write(api, namespace):
    cache, _ = watched(api, namespace)
    first = await api.create(CONFIG_MAP, config_map(namespace, "one"))
    cache.wrote(await api.patch(CONFIG_MAP, namespace.namespace, "one", {"data": {"key": "new"}}))
    cache.apply("ADDED", first)
    assert cache.get(namespace.namespace, "one")["data"] == {"key": "new"}


async def test_a_list_longer_than_a_page_is_read_whole(api, namespace):
    await asyncio.gather(*(api.create(CONFIG_MAP, config_map(namespace, f"n{each}")) for each in range(PAGE_SIZE + 1)))
    cache, _ = watched(api, namespace)
    await cache.sync()
    assert len(cache) == PAGE_SIZE + 1


async def test_a_name_stays_one_segment_of_the_path(api, namespace):
    await api.create(CONFIG_MAP, config_map(namespace, "real"))
    assert await api.get(CONFIG_MAP, namespace.namespace, "real?x=1") is None


async def test_a_client_that_lost_the_lease_reads_but_does_not_write(api, namespace):
    api.may_write = lambda: False
    with pytest.raises(ApiError, match="lease"):
        await api.create(CONFIG_MAP, config_map(namespace, "late"))
    assert await api.get(CONFIG_MAP, namespace.namespace, "late") is None
