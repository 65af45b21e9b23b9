"""The widths of a base model's layers, from the headers of its safetensors files. No weights are downloaded."""

from __future__ import annotations

from oarlock_workers.models import hub_errors

_FLOATS = ("F32", "F16", "BF16")
_TIMEOUT_SECONDS = 20


def layer_widths(repository: str, token: str | None) -> dict[str, tuple[int, int]]:
    """Quantized layers are packed, so their shapes say nothing and they are left out, as are a mixture's experts."""
    from huggingface_hub import HfApi

    with hub_errors(f"hf://{repository}"):
        files = HfApi(token=token).get_safetensors_metadata(repository, timeout=_TIMEOUT_SECONDS).files_metadata
    return {
        name.removesuffix(".weight"): (tensor.shape[0], tensor.shape[1])
        for file in files.values()
        for name, tensor in file.tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in _FLOATS and ".experts." not in name
    }
