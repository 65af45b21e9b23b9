"""Which samples each step takes, and how they fall into micro-batches. Nothing here knows the world size.

An epoch's order is a keyed Feistel permutation. It costs no memory for each sample, a newcomer can enter it anywhere,
and it doesn't change with the version of a library's random generator.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
_BLOCK = 16_384


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Position:
    """What has been committed: `step` steps, `epoch` whole epochs and `offset` samples of the next."""

    step: int = 0
    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]
    seed: int
    padding: bool = False


@dataclass(frozen=True)
class Order:
    samples: int
    batch_size: int
    micro_batch_size: int
    seed: int = 0
    shuffle: bool = True

    def after(self, position: Position) -> Position:
        offset = position.offset + self.batch_size
        if offset < self.samples:
            return Position(position.step + 1, position.epoch, offset)
        return Position(position.step + 1, position.epoch + 1, 0)

    def batches(self, position: Position) -> Iterator[tuple[Position, list[int]]]:
        """Every global batch from `position` on. An epoch's last batch is short, so each sample comes exactly once."""
        ahead: list[int] = []
        while True:
            if not ahead:
                stop = min(self.samples, position.offset + self.batch_size * max(1, _BLOCK // self.batch_size))
                places = np.arange(position.offset, stop, dtype=np.uint64)
                ahead = (self._permute(places, position.epoch) if self.shuffle else places).tolist()
            yield position, ahead[: self.batch_size]
            del ahead[: self.batch_size]
            position = self.after(position)

    def share(self, step: int, batch: list[int], rank: int, ranks: int, *, pad: bool) -> list[MicroBatch]:
        """A rank's micro-batches. With `pad`, all ranks get as many, for models whose passes are collective."""
        size = self.micro_batch_size
        count = -(-len(batch) // size)
        slots = -(-count // ranks) * ranks if pad else count
        return [
            MicroBatch(
                batch[slot % count * size : (slot % count + 1) * size],
                derive_seed(self.seed, step, slot % count),
                padding=slot >= count,
            )
            for slot in range(rank, slots, ranks)
        ]

    def _permute(self, places: NDArray[np.uint64], epoch: int) -> NDArray[np.uint64]:
        half = np.uint64(max(2, -(-(self.samples - 1).bit_length() // 2)))
        mask = (np.uint64(1) << half) - np.uint64(1)
        keys = [np.uint64(derive_seed(self.seed, "order", epoch, index)) for index in range(_ROUNDS)]
        result = places.copy()
        outside = np.ones(len(places), dtype=bool)
        while outside.any():  # The network permutes a power of four, so walk on until a value is a sample's index.
            left, right = result[outside] >> half, result[outside] & mask
            for key in keys:
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
                left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
            result[outside] = (left << half) | right
            outside = result >= self.samples
        return result
