"""Training that recovers inside the process and changes its world size between two steps.

Names load on first use, because the operator imports the recipes' settings from this package and has no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock_workers.training.errors import TrainingError
    from oarlock_workers.training.layouts import Layout, fsdp, hsdp
    from oarlock_workers.training.run import Run
    from oarlock_workers.training.step import Step

__all__ = ["Layout", "Run", "Step", "TrainingError", "fsdp", "hsdp"]

_HOMES = {
    "Layout": "layouts",
    "Run": "run",
    "Step": "step",
    "TrainingError": "errors",
    "fsdp": "layouts",
    "hsdp": "layouts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
