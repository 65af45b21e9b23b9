"""Loads a rank's micro-batches, each under a seed of its own, so that it comes out the same on whichever rank."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from oarlock_workers.training.order import MicroBatch, Order, Position, derive_seed

_CPU = torch.device("cpu")


def seed_everything(seed: int, device: torch.device) -> None:
    """Like torch.manual_seed, without its visit to every kind of accelerator, which is too slow for each pass."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@dataclass(frozen=True)
class Source(Dataset[Any]):
    """The user's data set, read a micro-batch at a time."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    order: Order
    workers: int

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        seed_everything(derive_seed(micro_batch.seed, "load"), _CPU)
        if read_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(read_many(micro_batch.indices))
        return self.collate([self.dataset[index] for index in micro_batch.indices])


class Feed:
    """One rank's data for one generation, from a position on."""

    def __init__(self, source: Source, start: Position, device: torch.device, rank: int, ranks: int, pad: bool) -> None:
        def plan() -> Iterator[tuple[list[int], list[MicroBatch]]]:
            for position, batch in source.order.batches(start):
                yield batch, source.order.share(position.step, batch, rank, ranks, pad=pad)

        self._source = source
        self._device = device
        self._ranks = ranks
        self._plan = plan()
        self._loaded: Iterator[Any] | None = None
        most_micro_batches = -(-min(source.order.batch_size, source.order.samples) // source.order.micro_batch_size)
        if source.workers and (pad or rank < most_micro_batches):
            loader = DataLoader(
                source,
                batch_size=None,
                sampler=(micro_batch for _, share in plan() for micro_batch in share),
                collate_fn=_unchanged,
                num_workers=source.workers,
                pin_memory=device.type == "cuda",
            )
            self._loaded = iter(loader)

    def next_step(self) -> tuple[list[int], list[MicroBatch]]:
        """The global batch, and this rank's share of it, which must then be loaded in order."""
        return next(self._plan)

    def most(self, samples: int) -> int:
        """The most micro-batches that any rank has of a global batch."""
        return -(-samples // (self._source.order.micro_batch_size * self._ranks))

    def load(self, micro_batch: MicroBatch) -> Any:
        data = self._source[micro_batch] if self._loaded is None else next(self._loaded)
        if self._device != _CPU:
            data = self._to_device(data)
        seed_everything(micro_batch.seed, self._device)
        return data

    def _to_device(self, data: Any) -> Any:
        if hasattr(data, "to"):  # A tensor, or a container that moves itself, as a tokenizer's output does.
            return data.to(self._device)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device, non_blocking=True), data)


def _unchanged(data: Any) -> Any:
    return data
