"""A replica of several nodes, apart from vLLM itself, which e2e/test_serving_nodes.py runs."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

from oarlock_workers.engine import launcher
from oarlock_workers.engine.followers import Follower, SpreadVllm
from oarlock_workers.engine.web import KeyRing, Refusal, listening
from tests.router.rig import expected, rig_in, until
from tests.support.sealed import sealed


async def start_follower(stack, rig, leader, tokens="tokens"):
    follower = Follower(leader.address, rig.catalog, rig.folder / "follower", KeyRing(rig.folder / tokens))
    stack.push_async_callback(follower.close)
    return follower, f"127.0.0.1:{await stack.enter_async_context(listening(follower.app(), '127.0.0.1', 0))}"


async def test_every_node_has_an_adapter_before_vllm_loads_it_and_loses_it_after(tmp_path):
    async with rig_in(tmp_path) as rig, AsyncExitStack() as stack:
        leader = await rig.engine()
        digest, weights = rig.publish("billing", 1)
        rig.catalog.download(digest, tmp_path / digest)
        (tmp_path / "none").mkdir()
        (_, willing), (_, deaf) = [await start_follower(stack, rig, leader, each) for each in ("tokens", "none")]
        url, tokens = f"http://127.0.0.1:{leader.vllm.port}", KeyRing(tmp_path / "tokens")
        whole, broken = SpreadVllm(url, [willing], tokens), SpreadVllm(url, [deaf], tokens)
        for vllm in (whole, broken):
            stack.push_async_callback(vllm.close)

        with pytest.raises(Refusal, match="a node of the engine"):
            await broken.load(digest, tmp_path / digest)
        assert leader.vllm.loads == []
        await whole.load(digest, tmp_path / digest)
        assert (tmp_path / "follower" / digest / "adapter_model.safetensors").read_bytes() == weights
        await whole.unload(digest)
        assert (list((tmp_path / "follower").iterdir()), leader.vllm.adapters) == ([], {})


async def test_a_follower_outlives_its_leaders_last_request(tmp_path):
    async with rig_in(tmp_path) as rig, AsyncExitStack() as stack:
        leader = await rig.engine()
        leader.vllm.pause_at = 0
        await rig.start()
        follower, address = await start_follower(stack, rig, leader)
        assert (await rig.http.get(f"http://{address}/health")).status == 200
        asking = asyncio.create_task(rig.ask())
        await until(lambda: leader.vllm.paused)
        drains = [asyncio.create_task(each) for each in (follower.drain(600), leader.sidecar.drain(600, 0))]
        await until(lambda: not rig.fleet.ready)
        assert not any(each.done() for each in drains)
        leader.vllm.resume.set()
        assert (await asking).text == expected()
        await asyncio.gather(*drains)


def node(rank, **more):
    place = {launcher.NODES_VARIABLE: "127.0.0.2 127.0.0.3", launcher.RANK_VARIABLE: str(rank)}
    return place | {"VLLM_HOST_IP": f"127.0.0.{2 + rank}"} | more


def test_with_vllms_own_launcher_each_node_is_told_its_place():
    assert launcher.joined(["vllm"], {}) == ["vllm"]
    assert launcher.joined(["vllm"], node(0))[1:] == ["--nnodes=2", "--node-rank=0", "--master-addr=127.0.0.2"]
    assert launcher.joined(["vllm"], node(1))[2:] == ["--node-rank=1", "--master-addr=127.0.0.2", "--headless"]


@sealed
def test_on_ray_the_leaders_command_starts_once_every_nodes_gpus_have_joined(tmp_path):
    script = "import ray; ray.init(); print('gpus:', ray.cluster_resources()['GPU'], flush=True)"
    start = (
        "import os, sys, runpy; c = runpy.run_path(sys.argv[1])['joined'](sys.argv[2:], os.environ); os.execvp(c[0], c)"
    )
    small = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20), "RAY_prestart_worker_first_driver": "0"}
    small |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "oar-a-token"}
    nodes = [
        subprocess.Popen(
            [sys.executable, "-c", start, launcher.__file__, sys.executable, "-c", script],
            env=os.environ | small | node(rank, **{launcher.RAY_GPUS_VARIABLE: "2"}),
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for rank in (0, 1)
    ]
    try:
        assert next(line for line in nodes[0].stdout if line.startswith("gpus:")) == "gpus: 4.0\n"
    finally:
        for process in nodes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
