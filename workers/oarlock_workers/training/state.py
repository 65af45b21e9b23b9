"""Reads the user's model, optimizers and other objects into a `Holding`, and writes one back."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.optim import Optimizer

from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.layouts import Layout
from oarlock_workers.training.order import Order, Position
from oarlock_workers.training.shards import Box, Holding, Shard, Spec
from oarlock_workers.training.splitting import Slot, Splitter

# The names that torch's own get_state_dict gives, so that other tools can read a checkpoint.
_MODEL, _OPTIMIZER = "model.", "optimizer.state."
_NUMBER = ":number"  # marks optimizer state that is a Python number

# A schedule computed with numpy leaves its scalars in the learning rate.
torch.serialization.add_safe_globals(
    [np.float64(0).__reduce__()[0], np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]  # type: ignore[list-item]
)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def name_of(key: str) -> str:
    """The weight or buffer that a key belongs to."""
    return key.removeprefix(_MODEL) if key.startswith(_MODEL) else key.removeprefix(_OPTIMIZER).rpartition(".")[0]


class State:
    """`position` is None while the user's objects hold no committed state: before the first restore, and during one."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        others: Mapping[str, Stateful],
        order: Order,
        layout: Layout | None,
        device: torch.device,
        *,
        save_frozen: bool,
    ) -> None:
        if any(isinstance(weight, DTensor) or weight.is_meta for weight in model.parameters()):
            raise ValueError("pass the whole model with its first weights; to shard it, pass a layout")
        if layout is None:
            model.to(device)
        self.model, self.optimizers, self._others, self._order, self._device = model, optimizers, others, order, device
        self.position: Position | None = None
        self.sharded = layout is not None
        slots, self._buffers = _find_slots(model)
        self.weights = {name: getattr(*places[0]) for name, places in slots.items()}
        self._groups = _name_groups(optimizers, self.weights)
        self._fixed = {
            name: Shard.whole(weight.detach())
            for name, weight in self.weights.items()
            if not save_frozen and not weight.requires_grad
        }
        self._names = (self.weights.keys() | self._buffers.keys()) - self._fixed.keys()
        self._note_boxes()
        self.initial: Holding | None = self._capture(Position())
        _check_loadable(self.initial.extras)
        self._splitter = Splitter(model, slots, layout) if layout else None

    def capture(self) -> Holding:
        """Views of the live tensors, good until the next step."""
        assert self.position is not None
        return self._capture(self.position)

    def _capture(self, position: Position) -> Holding:
        shards = {_MODEL + name: self._shard(name, tensor) for name, tensor in self._tensors().items()}
        for name, (optimizer, _) in self._groups.items():
            weight: Any = self.weights.get(name)
            for field, value in optimizer.state.get(weight, {}).items():
                key = f"{_OPTIMIZER}{name}.{field}"
                if isinstance(value, torch.Tensor) and (not isinstance(value, DTensor) or value.shape == weight.shape):
                    shards[key] = self._shard(name, value)
                elif isinstance(value, int | float):
                    shards[key + _NUMBER] = Shard.whole(torch.from_numpy(np.array(value)))
                elif value is not None:
                    raise TrainingError("UnsupportedState", f"{type(optimizer).__name__}'s {field} can't be resharded")
        extras = {
            "position": asdict(position),
            "data": self._data_identity(),
            "groups": [
                {field: value for field, value in group.items() if field not in ("params", "param_names")}
                for optimizer in self.optimizers
                for group in optimizer.param_groups
            ],
            "others": {name: other.state_dict() for name, other in self._others.items()},
        }
        torch.save(extras, encoded := io.BytesIO())
        return Holding(position.step, shards, encoded.getvalue())

    def release(self) -> None:
        """Lets go of sharded tensors and of everything that refers to their process groups."""
        self.position = None
        if self._splitter:
            self._splitter.release()
            self._adopt(self._splitter.weights())

    def split(self, mesh: DeviceMesh) -> None:
        assert self._splitter is not None
        self._splitter.split(mesh, self._device)
        self._adopt(self._splitter.weights())
        with torch.no_grad():
            for name, source in self._fixed.items():
                if name in self.weights:
                    _fill(self.weights[name], source.part(self.boxes[name]))

    def needs(self, specs: Mapping[str, Spec], origin: str) -> dict[str, Box] | None:
        """The boxes that this rank takes from a state with these tensors; None if it lacks some weight."""
        tensors = self._tensors()
        if any(_MODEL + name not in specs for name in tensors):
            return None
        needs = {}
        for key, spec in specs.items():
            name = name_of(key)
            if name not in self._names:
                raise TrainingError("StateMismatch", f"{origin} has {name}, which this model doesn't train")
            if name not in tensors:
                continue
            shape = tuple(tensors[name].shape)
            if key.startswith(_MODEL) and spec.shape != shape:
                raise TrainingError("StateMismatch", f"{origin} has {name} as {spec.shape}, but this model as {shape}")
            follows_weight = name in self.boxes and spec.shape == shape
            needs[key] = self.boxes[name] if follows_weight else Box.whole(spec.shape)
        return needs

    def lacking(self, specs: Mapping[str, Spec]) -> list[str]:
        return sorted(name for name in self._names if _MODEL + name not in specs)

    @torch.no_grad()
    def install(self, holding: Holding) -> None:
        """Takes a holding that has exactly this rank's needs."""
        extras = _decode(holding.extras)
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if extras["data"] != self._data_identity():
            raise TrainingError("StateMismatch", f"the state is for {extras['data']}, not {self._data_identity()}")
        if len(extras["groups"]) != len(groups) or extras["others"].keys() != self._others.keys():
            raise TrainingError("StateMismatch", "the state is for other parameter groups, schedulers or objects")
        self.position = None
        for optimizer in self.optimizers:
            optimizer.state.clear()
        tensors = self._tensors()
        for key, shard in holding.shards.items():
            name = name_of(key)
            if key.startswith(_MODEL):
                _fill(tensors[name], shard.tensor)
            elif name in self._groups:
                field = key.rpartition(".")[2]
                optimizer, index = self._groups[name]
                value = self._optimizer_value(field, shard, self.weights[name], optimizer.param_groups[index])
                optimizer.state[self.weights[name]][field.removesuffix(_NUMBER)] = value
        for group, saved in zip(groups, extras["groups"], strict=True):
            group.update({field: value for field, value in saved.items() if field not in _IMPLEMENTATION})
        for name, other in self._others.items():
            other.load_state_dict(extras["others"][name])
        self.position = Position(**extras["position"])

    def _optimizer_value(self, field: str, shard: Shard, weight: nn.Parameter, group: dict[str, Any]) -> Any:
        if field.endswith(_NUMBER):
            return shard.tensor.item()
        if field == "step":
            on_device = group.get("fused") or group.get("capturable")
            return shard.tensor.to(weight.device if on_device else "cpu", copy=True)
        if shard.shape != tuple(weight.shape):
            return shard.tensor.to(weight.device, copy=True)
        value = torch.empty_like(weight, dtype=shard.tensor.dtype)
        _fill(value, shard.tensor)
        return value

    def _data_identity(self) -> str:
        order = self._order
        return f"{order.samples} samples {f'shuffled with seed {order.seed}' if order.shuffle else 'in order'}"

    def _tensors(self) -> dict[str, torch.Tensor]:
        present = set(self.model.modules()) if self._buffers else set()
        return {name: weight for name, weight in self.weights.items() if name not in self._fixed} | {
            name: getattr(module, attribute) for name, (module, attribute) in self._buffers.items() if module in present
        }

    def _shard(self, name: str, tensor: torch.Tensor) -> Shard:
        if isinstance(tensor, DTensor):
            return Shard(tuple(tensor.shape), self.boxes[name], local(tensor).detach())
        return Shard.whole(tensor.detach())

    def _adopt(self, weights: dict[str, nn.Parameter]) -> None:
        self.weights = weights
        self._note_boxes()
        for optimizer in self.optimizers:
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["params"].clear()
        for name, (optimizer, index) in self._groups.items():
            if name in weights:
                optimizer.param_groups[index]["params"].append(weights[name])

    def _note_boxes(self) -> None:
        self.boxes = {name: _box(weight) for name, weight in self.weights.items()}


# These choose kernels for the hardware at hand, which may not be the hardware that saved the state.
_IMPLEMENTATION = ("fused", "foreach", "capturable")


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.numel():
        local(target).copy_(source)


def _box(weight: torch.Tensor) -> Box:
    if not isinstance(weight, DTensor):
        return Box.whole(weight.shape)
    size, start = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
    return Box(tuple(start), tuple(size))


def _find_slots(model: nn.Module) -> tuple[dict[str, list[Slot]], dict[str, Slot]]:
    """Where each weight is used, under its first name, and where each persistent buffer is."""
    names = {weight: name for name, weight in model.named_parameters()}
    weights: dict[str, list[Slot]] = {name: [] for name in names.values()}
    buffers: dict[str, Slot] = {}
    for path, module in model.named_modules():
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            weights[names[weight]].append((module, attribute))
        for attribute, _ in module.named_buffers(recurse=False):
            if attribute not in module._non_persistent_buffers_set:
                buffers[f"{path}.{attribute}".lstrip(".")] = (module, attribute)
    return weights, buffers


def _name_groups(optimizers: Sequence[Optimizer], weights: dict[str, nn.Parameter]) -> dict[str, tuple[Optimizer, int]]:
    names = {weight: name for name, weight in weights.items()}
    groups = {}
    for optimizer in optimizers:
        for index, group in enumerate(optimizer.param_groups):
            for weight in group["params"]:
                if weight not in names or names[weight] in groups:
                    raise ValueError("every optimized tensor must be a parameter of the model, in one optimizer")
                groups[names[weight]] = (optimizer, index)
    return groups


def _decode(extras: bytes) -> Any:
    return torch.load(io.BytesIO(extras), weights_only=True, map_location="cpu")


def _check_loadable(extras: bytes) -> None:
    """Better at the start than in the first recovery."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(extras)):
        raise ValueError(
            f"a state_dict holds {', '.join(sorted(unsafe))}, which is not loaded: keep to tensors and plain values, "
            "or allow it with torch.serialization.add_safe_globals"
        )
