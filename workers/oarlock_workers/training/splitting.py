"""Splits a model for one mesh, and makes it whole again for the next.

torch can shard a module only once. So what a layout changes in each module is recorded and later undone, and the
user's model and optimizer stay the same objects through any number of generations.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _redistribute, debug

from oarlock_workers.training.layouts import Layout

Slot = tuple[nn.Module, str]


@dataclass(frozen=True)
class _Change:
    module: nn.Module
    kind: type[nn.Module]
    members: dict[str, dict[str, Any]]
    added: set[str]
    replaced: dict[str, Any]
    hooks: dict[str, set[int]]

    def undo(self) -> None:
        fields = vars(self.module)
        self.module.__class__ = self.kind
        for name in self.added:
            fields.pop(name, None)
        fields.update(self.replaced)
        for name, members in self.members.items():
            fields[name].clear()
            fields[name].update(members)
        for name, identifiers in self.hooks.items():
            for identifier, hook in list(fields[name].items()):
                # FSDP adds more of its hooks in the first forward pass.
                if identifier in identifiers or str(getattr(hook, "__module__", "")).startswith(
                    "torch.distributed.fsdp"
                ):
                    del fields[name][identifier]
        _composable_state._module_state_mapping.pop(self.module, None)


class _Before:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._kind, self._fields = module, type(module), dict(vars(module))
        self._members = {name: dict(self._fields[name]) for name in ("_modules", "_parameters")}
        self._hooks = {
            name: set(table) for name, table in self._fields.items() if "_hooks" in name and isinstance(table, dict)
        }

    def change(self) -> _Change:
        now = vars(self._module)
        return _Change(
            self._module,
            self._kind,
            self._members,
            added=now.keys() - self._fields.keys(),
            replaced={name: value for name, value in self._fields.items() if name not in now or now[name] is not value},
            hooks={name: now[name].keys() - known for name, known in self._hooks.items()},
        )


class Splitter:
    def __init__(self, model: nn.Module, slots: dict[str, list[Slot]], layout: Layout) -> None:
        self._model = model
        self._slots = slots
        self._layout = layout
        self._changes: list[_Change] = []

    def release(self) -> None:
        """Leaves the model whole, with its weights on the meta device."""
        trainable = {name: weight.requires_grad for name, weight in self.weights().items()}
        for change in self._changes:
            change.undo()
        self._changes = []
        for name, slots in self._slots.items():
            old = getattr(*slots[0])
            blank = torch.empty(old.shape, dtype=old.dtype, device="meta")
            _fill(slots, nn.Parameter(blank, requires_grad=trainable.get(name, old.requires_grad)))
        # These hold meshes that compare equal to later ones, in which this process has another rank.
        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()

    def split(self, mesh: DeviceMesh, device: torch.device) -> None:
        """Leaves this rank's part of the model on the device, with weights that are yet to be filled."""
        before = [_Before(module) for module in self._model.modules()]
        try:
            self._layout.parallelize(self._model, mesh)
        finally:
            self._changes = [each.change() for each in before]
        self._model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.to(device)
        for name, weight in self.weights().items():  # Leaving the meta device unties plain weights.
            _fill([slot for slot in self._slots[name] if slot[0]._parameters.get(slot[1]) is not None], weight)

    def weights(self) -> dict[str, nn.Parameter]:
        """By their first names. A pipeline stage has only some."""
        present = set(self._model.modules())
        found: dict[str, nn.Parameter] = {}
        for name, slots in self._slots.items():
            for module, attribute in slots:
                if module in present and (weight := module._parameters.get(attribute)) is not None:
                    found.setdefault(name, weight)
        return found


def _fill(slots: list[Slot], weight: nn.Parameter) -> None:
    for module, attribute in slots:
        module._parameters[attribute] = weight
