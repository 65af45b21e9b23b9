"""The widths of a base model's layers, from the headers of its safetensors files. No weights are downloaded."""

from __future__ import annotations

from oarlock_workers.models import hub_errors

_FLOATS = ("F32", "F16", "BF16")
_WEIGHTS = ("weight", "qweight", "weight_packed")
_TIMEOUT_SECONDS = 20


def layer_widths(repository: str, token: str | None) -> dict[str, tuple[int, int] | None]:
    """Quantized layers are packed, so their shapes say nothing. A mixture's many experts are left out."""
    from huggingface_hub import HfApi

    with hub_errors(f"hf://{repository}"):
        files = HfApi(token=token).get_safetensors_metadata(repository, timeout=_TIMEOUT_SECONDS).files_metadata
    widths: dict[str, tuple[int, int] | None] = {}
    for file in files.values():
        for name, tensor in file.tensors.items():
            module, _, kind = name.rpartition(".")
            if kind in _WEIGHTS and len(tensor.shape) == 2 and ".experts." not in name:
                widths[module] = (tensor.shape[0], tensor.shape[1]) if tensor.dtype in _FLOATS else None
    return widths
