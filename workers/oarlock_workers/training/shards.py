"""Training state as boxes cut from named tensors: the one form for live state, snapshots and checkpoints."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import orjson
import torch

Shape = tuple[int, ...]
_Source = TypeVar("_Source")
_ALIGNMENT = 64


class Box(NamedTuple):
    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Iterable[int]) -> "Box":
        size = tuple(shape)
        return cls((0,) * len(size), size)

    @property
    def empty(self) -> bool:
        return 0 in self.size

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self
        start = tuple(map(max, self.start, other.start))
        ends = (min(a + b, c + d) for a, b, c, d in zip(*self, *other, strict=True))
        size = tuple(end - first for end, first in zip(ends, start, strict=True))
        return Box(start, size) if all(length > 0 for length in size) else None

    def without(self, inner: "Box") -> list["Box"]:
        """What remains around a box that lies within this one."""
        remains = []
        for axis, (first, length, inner_first, inner_length) in enumerate(zip(*self, *inner, strict=True)):
            for low, high in ((first, inner_first), (inner_first + inner_length, first + length)):
                if low < high:
                    start = (*inner.start[:axis], low, *self.start[axis + 1 :])
                    remains.append(Box(start, (*inner.size[:axis], high - low, *self.size[axis + 1 :])))
        return remains


def cover(need: Box, sources: Iterable[tuple[_Source, Box]]) -> list[tuple[_Source, Box]] | None:
    """Pieces that tile `need`, each from the first source that has it; None if some part is nowhere."""
    pieces = []
    missing = [] if need.empty else [need]
    for source, box in sources:
        if not missing:
            break
        remains = []
        for part in missing:
            if found := part.overlap(box):
                pieces.append((source, found))
                remains += part.without(found)
            else:
                remains.append(part)
        missing = remains
    return None if missing else pieces


class Spec(NamedTuple):
    """A whole tensor."""

    shape: Shape
    dtype: torch.dtype

    def to_json(self) -> tuple[Shape, str]:
        return self.shape, str(self.dtype).removeprefix("torch.")

    @classmethod
    def from_json(cls, shape: list[int], name: str) -> "Spec":
        dtype = getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{name!r} is not a dtype")
        return cls(tuple(shape), dtype)


class Shard(NamedTuple):
    """The `box` of a tensor of `shape`."""

    shape: Shape
    box: Box
    tensor: torch.Tensor

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Shard":
        return cls(tuple(tensor.shape), Box.whole(tensor.shape), tensor)

    @classmethod
    def allocate(cls, spec: Spec, box: Box) -> "Shard":
        return cls(spec.shape, box, torch.empty(box.size, dtype=spec.dtype))

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.tensor.dtype)

    def part(self, box: Box) -> torch.Tensor:
        if box == self.box:
            return self.tensor
        corner = (first - origin for first, origin in zip(box.start, self.box.start, strict=True))
        return self.tensor[tuple(slice(first, first + length) for first, length in zip(corner, box.size, strict=True))]


Table = dict[str, tuple[Spec, Box]]


@dataclass(frozen=True)
class Holding:
    """Part or all of the state after `step` steps. `extras` is the rest, such as the schedule, alike on all ranks."""

    step: int
    shards: dict[str, Shard]
    extras: bytes

    def table(self) -> bytes:
        return orjson.dumps({key: (*shard.spec.to_json(), *shard.box) for key, shard in self.shards.items()})

    def on_host(self) -> "Holding":
        shards = {key: shard._replace(tensor=shard.tensor.cpu()) for key, shard in self.shards.items()}
        return Holding(self.step, shards, self.extras)

    def staged(self, spare: torch.Tensor | None) -> tuple["Holding", torch.Tensor]:
        """A copy that lies in one buffer in host memory. Reusing `spare` saves the page faults, which cost the most."""
        table = {key: (shard.spec, shard.box) for key, shard in self.shards.items()}
        on_gpu = any(shard.tensor.is_cuda for shard in self.shards.values())
        shards, buffer = lay_out(table, spare, pinned=on_gpu)
        for key, shard in shards.items():
            shard.tensor.copy_(self.shards[key].tensor, non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return Holding(self.step, shards, self.extras), buffer


def read_table(encoded: bytes) -> Table:
    return {
        key: (Spec.from_json(shape, dtype), Box(tuple(start), tuple(size)))
        for key, (shape, dtype, start, size) in orjson.loads(encoded).items()
    }


def lay_out(table: Table, spare: torch.Tensor | None, *, pinned: bool = False) -> tuple[dict[str, Shard], torch.Tensor]:
    """Empty shards as views of one buffer. The same table gives the same places on every rank."""
    lengths = [math.prod(box.size) * spec.dtype.itemsize for spec, box in table.values()]
    padded = [-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths]
    if spare is None or len(spare) != sum(padded):
        spare = torch.empty(sum(padded), dtype=torch.uint8, pin_memory=pinned)
    shards, at = {}, 0
    for (key, (spec, box)), length, stride in zip(table.items(), lengths, padded, strict=True):
        shards[key] = Shard(spec.shape, box, spare[at : at + length].view(spec.dtype).view(box.size))
        at += stride
    return shards, spare
