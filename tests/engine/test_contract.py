import asyncio

import httpx
import pytest

from oarlock.simulator.serving.timing import LLAMA_8B_H200
from tests.adapters.folders import peft_folder
from tests.engine.contract import CLAUSES, Pair
from tests.engine.stand_in import MODEL, StandIn


@pytest.mark.parametrize("clause", CLAUSES, ids=lambda clause: clause.__name__)
async def test_the_stand_in_keeps_the_contract(clause, tmp_path):
    fabric = {}
    engines = [await StandIn(fabric, LLAMA_8B_H200, speed=10).start() for _ in range(2)]
    engines[1].pause_at = 100
    clients = [
        httpx.Client(base_url=f"http://127.0.0.1:{each.port}", trust_env=False, verify=False) for each in engines
    ]
    try:
        await asyncio.to_thread(clause, Pair(*clients, MODEL, str(peft_folder(tmp_path))))
    finally:
        for client, engine in zip(clients, engines, strict=True):
            client.close()
            await engine.kill()
