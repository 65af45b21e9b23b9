"""How a model is split over the ranks. Without a layout, every rank has all of it, as under DDP."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from oarlock_workers.training.errors import TrainingError

TENSOR, PIPELINE = "tp", "pp"


@dataclass(frozen=True)
class Layout:
    """`parallelize(model, mesh)` splits the model in place, once for each generation, while its weights are on the
    meta device. `mesh(world_size)` names the mesh's dimensions and gives their sizes. Ranks that differ only along
    "tp" or "pp" get the same data.
    """

    parallelize: Callable[[nn.Module, DeviceMesh], object]
    mesh: Callable[[int], dict[str, int]] = lambda world_size: {"dp": world_size}

    def dimensions(self, world_size: int) -> dict[str, int]:
        dimensions = self.mesh(world_size)
        if math.prod(dimensions.values()) != world_size:
            raise TrainingError(
                "InvalidLayout",
                f"the mesh {dimensions} doesn't fit {world_size} processes; set workers.multipleOf so that it does",
            )
        return dimensions


def fsdp(*blocks: type[nn.Module], **options: Any) -> Layout:
    """FSDP2 over all ranks. Each module of one of the `blocks` types is a unit; `options` go to `fully_shard`."""

    def parallelize(model: nn.Module, mesh: DeviceMesh) -> None:
        for module in reversed(list(model.modules())):
            if module is model or isinstance(module, blocks):
                fully_shard(module, mesh=mesh, **options)

    return Layout(parallelize)


def hsdp(*blocks: type[nn.Module], shards: int, **options: Any) -> Layout:
    """Replicas of a model that is sharded over `shards` ranks, or over the next count that divides the world size."""

    def mesh(world_size: int) -> dict[str, int]:
        across = next(count for count in range(min(shards, world_size), world_size + 1) if world_size % count == 0)
        return {"replicate": world_size // across, "shard": across}

    if shards < 1:
        raise ValueError(f"shards is {shards}, but must be at least 1")
    return Layout(fsdp(*blocks, **options).parallelize, mesh)


def data_dimensions(mesh: DeviceMesh) -> tuple[str, ...]:
    return tuple(name for name in mesh.mesh_dim_names or () if name not in (TENSOR, PIPELINE))


def data_place(mesh: DeviceMesh) -> tuple[int, int]:
    """This rank's place among those that get different data, and their number."""
    rank, ranks = 0, 1
    for name in data_dimensions(mesh):
        size = mesh[name].size()
        rank, ranks = rank * size + mesh.get_local_rank(name), ranks * size
    return rank, ranks
