"""Copies of sharded state in host memory: each rank's own, and one of it on another node.

The loop blocks only for the local copy. A snapshot replaces the one before once every rank has said, in a step's
tally, that its transfers have ended; so at any moment one whole snapshot outlives the loss of any one node.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from oarlock_workers.training.group import Channel, Group, as_bytes, as_tensor
from oarlock_workers.training.pacing import Pace
from oarlock_workers.training.shards import Holding, lay_out, read_table


def keepers(nodes: Sequence[int]) -> list[int]:
    """For each rank, the rank that keeps its copy: one on the next node, where there is another node."""
    by_node: dict[int, list[int]] = defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    ring = list(by_node.values()) if len(by_node) > 1 else [[rank] for rank in range(len(nodes))]
    chosen = {
        rank: following[place % len(following)]
        for ranks, following in zip(ring, ring[1:] + ring[:1], strict=True)
        for place, rank in enumerate(ranks)
    }
    return [chosen[rank] for rank in range(len(nodes))]


class Snapshots:
    def __init__(self) -> None:
        self.pace = Pace(assumed_gap=600, first_after=0)
        self.holdings: list[Holding] = []
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="oarlock-snapshots")
        self._transfer: Future[None] | None = None
        self._newest: list[Holding] = []
        # Buffers by the rank whose state they hold: the newest snapshot's, the one before, and those free for reuse.
        self._filling: dict[int, torch.Tensor] = {}
        self._full: dict[int, torch.Tensor] = {}
        self._spare: dict[int, torch.Tensor] = {}

    @property
    def busy(self) -> bool:
        """Raises what a transfer raised."""
        if self._transfer is None:
            return False
        if self._transfer.done():
            self._transfer.result()
            return False
        return True

    def take(self, live: Holding, group: Group) -> None:
        self.pace.began()
        began = time.monotonic()
        generation = group.generation
        own, self._filling[generation.rank] = live.staged(self._spare.pop(generation.rank, None))
        self._newest = [own]
        self.holdings.append(own)
        chosen = keepers(generation.nodes[: generation.world_size])
        self._transfer = self._sender.submit(self._swap, own, group.channel, chosen, time.monotonic() - began)

    def confirm(self) -> bool:
        """Call it when no rank is busy. Tells whether a snapshot has just replaced everything older."""
        if self._transfer is None:
            return False
        self._transfer = None
        self.holdings = list(self._newest)
        self._spare, self._full, self._filling = self._full, self._filling, {}
        return True

    def wait(self) -> None:
        if self._transfer is not None:
            wait([self._transfer])

    def end_generation(self) -> None:
        """Call it once the group is aborted. What was received stays, and may be part of a whole snapshot."""
        self.wait()
        self._transfer, self._newest = None, []
        self._filling, self._full, self._spare = {}, {}, {}

    def _swap(self, own: Holding, channel: Channel, chosen: list[int], blocking: float) -> None:
        table, keeper = as_tensor(own.table()), chosen[channel.rank]
        wards = [rank for rank, its_keeper in enumerate(chosen) if its_keeper == channel.rank]
        lengths = {ward: [torch.empty(1, dtype=torch.int64)] for ward in wards}
        channel.swap({keeper: [torch.tensor([len(table)])]}, lengths)
        tables = {ward: [torch.empty(int(length), dtype=torch.uint8)] for ward, (length,) in lengths.items()}
        channel.swap({keeper: [table]}, tables)
        kept = []
        for ward, (encoded,) in tables.items():
            shards, self._filling[ward] = lay_out(read_table(as_bytes(encoded)), self._spare.pop(ward, None))
            kept.append(Holding(own.step, shards, own.extras))
        channel.swap({keeper: [self._filling[channel.rank]]}, {ward: [self._filling[ward]] for ward in wards})
        self._newest += kept
        self.holdings += kept
        if own.step:  # Before the first step the optimizer has no state, so the cost is not yet the real one.
            self.pace.ended(blocking)
