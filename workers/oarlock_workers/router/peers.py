"""The other routers' requests on one engine, counted as if they were ours. See `engine.ledger`."""

from __future__ import annotations

import base64
import time
from array import array

import orjson

from oarlock_workers.engine import ledger
from oarlock_workers.router.routing import Demand, Replica, Work


def note(demand: Demand, *, computes: bool) -> str:
    prefix = base64.b64encode(array("I", demand.prefix)).decode()
    sizes = demand.prompt_tokens, demand.max_tokens, round(demand.block_tokens, 1)
    return orjson.dumps((computes, demand.streamed, demand.adapter, *sizes, prefix)).decode()


class Peers:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._works: dict[int, Work] = {}

    def apply(self, line: bytes) -> None:
        now = time.monotonic()
        match orjson.loads(line):
            case [ledger.PAST, _, text]:
                self._replica.remember(_read(text)[0])
            case [ledger.BEGUN, number, text]:
                demand, computes = _read(text)
                self._works[number] = self._replica.begin(demand, now, computes=computes)
            case [ledger.FIRST_TOKEN, number] if work := self._works.get(number):
                # It may have begun before we listened, so its time says nothing about the engine's speed.
                self._replica.first_token(work, now, measured=False)
            case [ledger.ENDED, number] if work := self._works.pop(number, None):
                self._replica.finish(work, now)

    def forget(self) -> None:
        while self._works:
            self._replica.finish(self._works.popitem()[1], time.monotonic())


def _read(text: str) -> tuple[Demand, bool]:
    computes, streamed, adapter, tokens, max_tokens, block_tokens, prefix, *_ = orjson.loads(text)
    blocks = array("I", base64.b64decode(prefix))
    return Demand(tokens, max_tokens, blocks, block_tokens, adapter, streamed=streamed), computes
