"""What a process checks and prepares before it asks to join, while the others are still stepping."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}, but must be a whole number of at least 1")


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise TypeError("pass the data set itself, not a DataLoader: the run does the sampling and batching")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError("the data set needs a length and indices, so that any rank can read any sample")
    if len(dataset) == 0:
        raise ValueError("the data set is empty")
    return len(dataset)


def choose_device(*, supervised: bool) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if supervised:
        # NCCL's watchdog would end the process on an error that the process is about to recover from.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    torch.cuda.synchronize()  # Makes the context now.
    return device


def warm_up_sharding() -> None:
    """The first sharded step in a process imports and registers a great deal. A newcomer must not make others wait."""
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    layer = nn.Linear(2, 2, device="meta")
    fully_shard(layer, mesh=mesh)
    layer.to_empty(device="cpu")
    with torch.no_grad():
        for weight in layer.parameters():
            weight.zero_()
    layer(torch.zeros(2, 2)).sum().backward()
    torch.optim.AdamW(layer.parameters()).step()
    mesh._pg_registry.clear()
    dist.destroy_process_group()
