"""Sums gradients over the ranks, and with them the step's tally: its loss, its weight and the ranks' signals.

torch's DDP wrapper is bound to one process group and needs a backward pass on every rank. These buckets overlap with
the backward pass as DDP's do, but also take ranks that have no sample, and the tally rides in the last of them, so that
agreeing on a resize or a checkpoint costs no collective of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from oarlock_workers.training.layouts import data_dimensions
from oarlock_workers.training.state import local

_BUCKET_BYTES = 25 << 20
_LAST_BUCKET_BYTES = 1 << 20  # Nothing is left to overlap with it.


class Gradients(Protocol):
    def begin(self) -> None:
        """Starts a step."""

    def before_backward(self, *, last: bool) -> None: ...

    def reduce(self, tally: torch.Tensor) -> list[float]:
        """Leaves each weight with the sum of its gradients over the ranks, and returns the sum of the tallies."""

    def close(self) -> None: ...


class _Bucket:
    def __init__(self, weights: list[nn.Parameter], dtype: torch.dtype, device: torch.device, room: int = 0) -> None:
        self.weights = weights
        self.flat = torch.zeros(sum(weight.numel() for weight in weights) + room, dtype=dtype, device=device)
        *parts, self.room = self.flat.split([*(weight.numel() for weight in weights), room])
        self.views = [_view_like(weight, part) for weight, part in zip(weights, parts, strict=True)]
        self.filled = [False] * len(weights)
        self.awaited: set[int] = set()


def _view_like(weight: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """With the weight's strides, which fused optimizers require of a gradient."""
    return part.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())


def _cut(weights: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Runs of one dtype, in the order of the forward pass."""
    runs: list[list[nn.Parameter]] = []
    filling: dict[torch.dtype, tuple[list[nn.Parameter], int]] = {}
    for weight in weights:
        if weight.dtype not in filling:
            runs.append([])
            filling[weight.dtype] = (runs[-1], _BUCKET_BYTES if len(runs) > 1 else _LAST_BUCKET_BYTES)
        run, room = filling.pop(weight.dtype)
        run.append(weight)
        if room > weight.nbytes:
            filling[weight.dtype] = (run, room - weight.nbytes)
    return runs


class Buckets:
    """For a model that every rank has whole. They serve one generation after another, which saves page faults."""

    def __init__(
        self, weights: Sequence[nn.Parameter], device: torch.device, tally_size: int, check: Callable[[], None]
    ) -> None:
        self._all, self._device, self._tally_size, self._check = weights, device, tally_size, check
        self._trainable: list[bool] = []
        self._buckets: list[_Bucket] = []
        self._hooks: list[Any] = []
        self._sums: list[Any] = []
        self._overlapping = False

    def begin(self) -> None:
        trainable = [weight.requires_grad for weight in self._all]
        if trainable != self._trainable:
            self._trainable = trainable
            self._build([weight for weight in self._all if weight.requires_grad])
        self._hooks = self._hooks or [
            weight.register_post_accumulate_grad_hook(partial(self._accumulated, number, place))
            for number, bucket in enumerate(self._buckets)
            for place, weight in enumerate(bucket.weights)
        ]
        for bucket in self._buckets:
            bucket.filled = [False] * len(bucket.weights)
        for weight in self._all:
            weight.grad = None
        self._sums, self._overlapping = [], False

    def _build(self, weights: list[nn.Parameter]) -> None:
        self.close()
        self._buckets = []
        runs = _cut(weights)
        last = runs.pop(0) if runs and runs[0][0].dtype == torch.float32 else []
        self._buckets = [_Bucket(run, run[0].dtype, self._device) for run in reversed(runs)]
        self._buckets.append(_Bucket(last, torch.float32, self._device, room=self._tally_size + len(weights)))

    def before_backward(self, *, last: bool) -> None:
        self._overlapping = last
        if last:
            for bucket in self._buckets:
                bucket.awaited = set(range(len(bucket.weights)))

    def _accumulated(self, number: int, place: int, weight: torch.Tensor) -> None:
        self._check()  # After an abort the rest of the backward pass is wasted time.
        if number < len(self._sums):
            raise RuntimeError("a gradient changed while it was being summed: checkpoint with use_reentrant=False")
        bucket = self._buckets[number]
        if not bucket.filled[place]:
            assert weight.grad is not None
            weight.grad = bucket.views[place].copy_(weight.grad.to_dense())
            bucket.filled[place] = True
        if self._overlapping:
            bucket.awaited.discard(place)
            while len(self._sums) < len(self._buckets) - 1 and not self._buckets[len(self._sums)].awaited:
                self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[len(self._sums)]
        for view, filled in zip(bucket.views, bucket.filled, strict=True):
            if not filled:
                view.zero_()
        self._sums.append(dist.all_reduce(bucket.flat, async_op=True))

    def reduce(self, tally: torch.Tensor) -> list[float]:
        self._overlapping = False
        room = self._buckets[-1].room
        room[: self._tally_size] = tally
        room[self._tally_size :] = torch.tensor([filled for bucket in self._buckets for filled in bucket.filled])
        while len(self._sums) < len(self._buckets):
            self._start_next()
        for work in self._sums:
            work.wait()
        self._sums = []
        totals: list[float] = room.tolist()
        users = iter(totals[self._tally_size :])
        for bucket in self._buckets:
            for weight, view in zip(bucket.weights, bucket.views, strict=True):
                # As in a plain loop, the optimizer passes over a weight that no sample reached.
                weight.grad = view if next(users) else None
        return totals[: self._tally_size]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for weight in self._all:
            weight.grad = None
        self._hooks, self._sums = [], []


class InPlace:
    """For a split model, where FSDP sums the gradients that it manages, and for a process that is alone."""

    def __init__(self, model: nn.Module, weights: Sequence[nn.Parameter], mesh: DeviceMesh | None) -> None:
        self._weights = weights
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in self._units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        names = data_dimensions(mesh) if mesh else ()
        self._groups = [mesh.get_group(name) for name in names if mesh and mesh[name].size() > 1]
        self._unmanaged = [weight for weight in weights if self._groups and not _spans(weight, names)]
        self._replicated = len(names) > 1

    def begin(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def before_backward(self, *, last: bool) -> None:
        if self._replicated:
            for unit in self._units:
                unit.set_requires_all_reduce(last, recurse=False)

    def reduce(self, tally: torch.Tensor) -> list[float]:
        for weight in self._unmanaged:
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        gradients = [local(weight.grad) for weight in self._unmanaged if weight.grad is not None]
        for group in self._groups:
            for work in [dist.all_reduce(gradient, group=group, async_op=True) for gradient in gradients]:
                work.wait()
        if dist.get_world_size() > 1:
            dist.all_reduce(tally)
        totals: list[float] = tally.tolist()
        return totals

    def close(self) -> None:
        self._units, self._groups = [], []


def _spans(weight: nn.Parameter, dimensions: tuple[str, ...]) -> bool:
    return isinstance(weight, DTensor) and bool(set(dimensions) & set(weight.device_mesh.mesh_dim_names or ()))
