"""Decides whether a folder saved by PEFT is an adapter that the catalog's engines can serve.

Only the safetensors header is read, so checking needs neither torch nor memory for the weights.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock_workers.adapters.records import CONFIG_FILE, WEIGHTS_FILE, AdapterError, CatalogInfo

MAX_WEIGHTS_BYTES = 16 << 30
_MAX_JSON_BYTES = 32 << 20
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_WRAPPER = re.compile(r"_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|^module\b|^base_model\.model\b")
_HUB_CACHE_PATH = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class CheckedAdapter:
    config: bytes
    """In canonical form, so that the same adapter gets the same digest wherever it was saved."""
    weights: Path


def check_folder(folder: Path, info: CatalogInfo, base_model: str | None = None) -> CheckedAdapter:
    """`base_model` stands in for the name in the folder's configuration."""
    folder = _find_adapter(folder)
    weights = folder / WEIGHTS_FILE
    if not weights.is_file():
        if (folder / "adapter_model.bin").exists():
            raise AdapterError("adapter_model.bin is a pickle, which can run code: save the adapter as safetensors")
        raise AdapterError(f"{folder} has no {WEIGHTS_FILE}")
    with (folder / CONFIG_FILE).open("rb") as file:
        config = _parse_object(file.read(_MAX_JSON_BYTES), CONFIG_FILE)
    _check_base_model(base_model or config.get("base_model_name_or_path"), info)
    rank = _check_config(config, info)
    _check_tensors(_read_shapes(weights), rank, info)

    config["base_model_name_or_path"] = info.base_model
    if isinstance(config["target_modules"], list):
        config["target_modules"] = sorted(map(str, config["target_modules"]))  # PEFT writes them from a set.
    return CheckedAdapter(json.dumps(config, sort_keys=True, indent=2).encode(), weights)


def _find_adapter(folder: Path) -> Path:
    if (folder / CONFIG_FILE).is_file():
        return folder
    if not folder.is_dir():
        raise AdapterError(f"{folder} is not a folder")
    # PEFT saves an adapter with a name of its own in a subfolder.
    inner = sorted(path.parent for path in folder.glob(f"*/{CONFIG_FILE}"))
    if len(inner) == 1:
        return inner[0]
    choice = f"; choose one of {', '.join(path.name for path in inner[:10])}" if inner else ""
    raise AdapterError(f"{folder} has no {CONFIG_FILE}{choice}")


def _parse_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise AdapterError(f"{what} is not a JSON object")
    return value


def _check_base_model(named: object, info: CatalogInfo) -> None:
    if not isinstance(named, str):
        return
    named = named.removeprefix("hf://")
    if cached := _HUB_CACHE_PATH.search(named):
        named = "/".join(cached.groups())
    # Any other path says nothing about the model in it; the tensor shapes still have to fit.
    if _HUB_ID.fullmatch(named) and named.lower() != info.base_model.lower():
        raise AdapterError(f"the adapter was trained on {named}, but the catalog is for {info.base_model}")


def _check_config(config: dict[str, Any], info: CatalogInfo) -> int:
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise AdapterError(f"peft_type is {config['peft_type']}; only LORA adapters can be served")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if type(rank) is not int or rank < 1:
        raise AdapterError(f"r in {CONFIG_FILE} must be a positive integer, not {rank!r}")
    if rank > info.max_rank:
        raise AdapterError(f"the adapter's rank is {rank}, above the catalog's maxRank of {info.max_rank}")
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise AdapterError(f"lora_alpha in {CONFIG_FILE} must be a number, not {alpha!r}")
    if not isinstance(config.get("target_modules"), str | list):
        raise AdapterError(f"{CONFIG_FILE} has no target_modules")
    # vLLM refuses some of these and ignores the others, which would give answers unlike those in training.
    unservable = "use_dora modules_to_save lora_bias rank_pattern alpha_pattern alora_invocation_tokens"
    for option in [*unservable.split(), "trainable_token_indices", "layer_replication"]:
        if config.get(option):
            raise AdapterError(f"the adapter sets {option}, which vLLM can't serve")
    if config.get("bias", "none") != "none":
        raise AdapterError("the adapter trains biases, which vLLM can't serve")
    return rank


def _read_shapes(weights: Path) -> dict[str, list[int]]:
    size = weights.stat().st_size
    if size > MAX_WEIGHTS_BYTES:
        raise AdapterError(f"{WEIGHTS_FILE} has {size} bytes; the limit is {MAX_WEIGHTS_BYTES >> 30} GiB")
    with weights.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if length > min(size - 8, _MAX_JSON_BYTES):
            hint = ": it is a Git LFS pointer, so run git lfs pull" if start == b"version " else ""
            raise AdapterError(f"{WEIGHTS_FILE} is not a safetensors file{hint}")
        header = _parse_object(file.read(length), f"the header of {WEIGHTS_FILE}")
    header.pop("__metadata__", None)
    end = 0
    try:
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if tensor["dtype"] not in _ITEM_BYTES:
                raise AdapterError(f"{name} is {tensor['dtype']}; expected one of {', '.join(_ITEM_BYTES)}")
            if not all(type(width) is int and width > 0 for width in tensor["shape"]):
                raise AdapterError(f"{name} has the shape {tensor['shape']}: were the shards gathered before saving?")
            span = [end, end + math.prod(tensor["shape"]) * _ITEM_BYTES[tensor["dtype"]]]
            if tensor["data_offsets"] != span:
                raise AdapterError(f"{WEIGHTS_FILE} is damaged: the bytes of {name} don't match its shape")
            end = span[1]
    except (KeyError, TypeError):
        raise AdapterError(f"the header of {WEIGHTS_FILE} is damaged") from None
    if 8 + length + end != size:
        raise AdapterError(f"{WEIGHTS_FILE} is cut short or damaged: {size} bytes, not {8 + length + end}")
    return {name: tensor["shape"] for name, tensor in header.items()}


def _check_tensors(shapes: dict[str, list[int]], rank: int, info: CatalogInfo) -> None:
    modules: dict[str, dict[str, list[int]]] = {}
    for name, shape in shapes.items():
        if match := _LORA_TENSOR.fullmatch(name):
            modules.setdefault(match[1], {})[match[2]] = shape
        elif not name.endswith(".base_layer.weight"):  # PEFT adds the embeddings when it adapts them.
            raise AdapterError(f"{name} is not a LoRA tensor")
    if not modules:
        raise AdapterError(f"{WEIGHTS_FILE} holds no LoRA tensors")
    known_kinds = {_without_index(module) for module in info.modules}
    for module, pair in modules.items():
        if len(pair) != 2:
            raise AdapterError(f"{module} lacks its lora_{'B' if 'A' in pair else 'A'} tensor")
        down, up = pair["A"], pair["B"]
        if ".experts" in module:  # Fused experts stack their ranks.
            continue
        if len(down) != 2 or len(up) != 2 or down[0] != rank or up[1] != rank:
            raise AdapterError(f"{module} has tensors of shapes {down} and {up}, which don't have the rank {rank}")
        if wrapper := _WRAPPER.search(module):
            raise AdapterError(f"{module} was saved inside the wrapper {wrapper[0]}, so vLLM would ignore it")
        widths = info.modules.get(module)
        if widths is None and _without_index(module) in known_kinds:
            raise AdapterError(f"{info.base_model} has no layer {module}")
        # Embeddings and GPT-2's layers keep their weights transposed.
        if widths is not None and sorted(widths) != sorted((up[0], down[1])):
            raise AdapterError(
                f"{module} is {up[0]}x{down[1]} in the adapter, but {widths[0]}x{widths[1]} in {info.base_model}"
            )


def _without_index(module: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", module)
