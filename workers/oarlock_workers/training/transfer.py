"""Moves state from memory to memory: each rank asks for the boxes that it needs from whoever holds them.

What arrives is kept aside until all of it is there, so a second failure in the middle of a transfer tears nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import orjson
import torch

from oarlock_workers.training.group import Channel
from oarlock_workers.training.shards import Box, Holding, Shard, Spec, cover, read_table

Needs = Callable[[dict[str, Spec]], dict[str, Box] | None]
_Source = tuple[int, int]  # a rank, and the index of one of its holdings


@dataclass(frozen=True)
class _Need:
    spec: Spec
    box: Box
    pieces: list[tuple[_Source, Box]]


def fetch_newest(channel: Channel, holdings: list[Holding], needs: Needs) -> Holding | None:
    """This rank's part of the newest step of which the ranks together hold everything. All ranks must call it."""
    offers = [orjson.loads(offer) for offer in channel.gather(orjson.dumps([each.step for each in holdings]))]
    for step in sorted({step for offer in offers for step in offer}, reverse=True):
        tables = [(index, each.table().decode()) for index, each in enumerate(holdings) if each.step == step]
        plan = _plan(channel.rank, channel.gather(orjson.dumps(tables)), needs)
        if channel.all(plan is not None):
            assert plan is not None
            shards = _move(channel, holdings, plan)
            extras = next((each.extras for each in holdings if each.step == step), b"")
            speaker = next(rank for rank, offer in enumerate(offers) if step in offer)
            return Holding(step, shards, channel.announce(extras, speaker))
    return None


def copy_from(channel: Channel, holding: Holding, source: int) -> Holding:
    """Gives every rank all of the source's holding, along a tree rather than from the source to each."""
    table = read_table(channel.announce(holding.table(), source))
    shards = {}
    for key, (spec, box) in table.items():
        shards[key] = shard = Shard.allocate(spec, box)
        if channel.rank == source:
            shard.tensor.copy_(holding.shards[key].tensor)
        channel.broadcast(shard.tensor.view(-1).view(torch.uint8), source)
    return Holding(holding.step, shards, channel.announce(holding.extras, source))


def _plan(me: int, offers: list[bytes], needs: Needs) -> dict[str, _Need] | None:
    holders: dict[str, list[_Source]] = defaultdict(list)  # Replicas offer the same table, which is read only once.
    for rank in (*range(me, len(offers)), *range(me)):
        for index, table in orjson.loads(offers[rank]):
            holders[table].append((rank, index))
    specs: dict[str, Spec] = {}
    places: dict[str, list[tuple[_Source, Box]]] = defaultdict(list)
    for table, sources in holders.items():
        for number, (key, (spec, box)) in enumerate(read_table(table.encode()).items()):
            specs[key] = spec
            source = sources[0] if sources[0][0] == me else sources[(number + me) % len(sources)]
            places[key].append((source, box))
    boxes = needs(specs)
    if boxes is None:
        return None
    plan = {}
    for key, box in boxes.items():
        pieces = cover(box, places[key])
        if pieces is None:
            return None
        plan[key] = _Need(specs[key], box, pieces)
    return plan


def _move(channel: Channel, holdings: list[Holding], plan: dict[str, _Need]) -> dict[str, Shard]:
    shards: dict[str, Shard] = {}
    requests: list[list[tuple[int, str, tuple[int, ...], tuple[int, ...]]]] = [[] for _ in range(channel.size)]
    targets: list[list[torch.Tensor]] = [[] for _ in range(channel.size)]
    for key, need in plan.items():
        if len(need.pieces) == 1 and need.pieces[0][0][0] == channel.rank:
            held = holdings[need.pieces[0][0][1]].shards[key]
            shards[key] = Shard(need.spec.shape, need.box, held.part(need.box))
            continue
        shards[key] = shard = Shard.allocate(need.spec, need.box)
        for (rank, index), box in need.pieces:
            if rank == channel.rank:
                shard.part(box).copy_(holdings[index].shards[key].part(box))
            else:
                requests[rank].append((index, key, *box))
                targets[rank].append(shard.part(box))
    asked = channel.exchange([orjson.dumps(each) for each in requests])

    landings = {rank: [part.contiguous() for part in parts] for rank, parts in enumerate(targets) if parts}
    outgoing = {
        rank: [
            holdings[index].shards[key].part(Box(tuple(start), tuple(size))).cpu().contiguous()
            for index, key, start, size in request
        ]
        for rank, request in enumerate(map(orjson.loads, asked))
        if request
    }
    channel.swap(outgoing, landings)
    for rank, landed in landings.items():
        for part, landing in zip(targets[rank], landed, strict=True):
            if landing is not part:
                part.copy_(landing)
    return shards
