"""Decides whether a folder saved by PEFT is an adapter that the catalog's engines can serve.

vLLM skips tensors whose names it doesn't know, and then answers like the base model. So a doubtful name is refused.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock_workers.adapters.records import CONFIG_FILE, WEIGHTS_FILE, AdapterError, CatalogInfo
from oarlock_workers.adapters.revisions import digest_of
from oarlock_workers.adapters.weights import checked_shapes, parse_object

MAX_CONFIG_BYTES = 4 << 20
_LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_WRAPPER = re.compile(r"_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|^module\b|^base_model\.model\b")
_HUB_CACHE_PATH = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_TOWERS = re.compile(r"language_model|vision|visual|audio")
_UNSERVABLE = (
    *("use_dora", "use_bdlora", "use_qalora", "lora_bias", "modules_to_save", "alora_invocation_tokens"),
    *("trainable_token_indices", "layer_replication"),
)
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")


@dataclass(frozen=True)
class CheckedAdapter:
    revision: str
    config: bytes
    """In canonical form, so that the same adapter gets the same digest wherever it was saved."""
    weights: Path


def check_folder(folder: Path, info: CatalogInfo, base_model: str | None = None) -> CheckedAdapter:
    """`base_model` stands in for the name in the folder's configuration."""
    try:
        return _check(_find_adapter(folder), info, base_model)
    except OSError as error:
        raise AdapterError(f"can't read {error.filename or folder}: {error.strerror}") from None
    except RecursionError:
        raise AdapterError(f"{CONFIG_FILE} is nested too deeply") from None


def _check(folder: Path, info: CatalogInfo, base_model: str | None) -> CheckedAdapter:
    weights = folder / WEIGHTS_FILE
    if not weights.is_file():
        if (folder / "adapter_model.bin").exists():
            raise AdapterError("adapter_model.bin is a pickle, which can run code: save the adapter as safetensors")
        raise AdapterError(f"{folder} has no {WEIGHTS_FILE}")
    if (folder / CONFIG_FILE).stat().st_size > MAX_CONFIG_BYTES:
        raise AdapterError(f"{CONFIG_FILE} is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    config = parse_object((folder / CONFIG_FILE).read_bytes(), CONFIG_FILE)
    _check_base_model(base_model or config.get("base_model_name_or_path"), info)
    _check_features(config)
    ranks = _ranks(config, info)
    for module, (down, up) in _pairs(checked_shapes(weights)).items():
        if ".experts" in module:  # Fused experts stack their ranks.
            continue
        if len(down) != 2 or len(up) != 2 or down[0] != up[1] or down[0] not in ranks:
            raise AdapterError(f"{module} has tensors of shapes {down} and {up}, which don't have the rank {ranks[0]}")
        # Embeddings and GPT-2's layers keep their weights transposed.
        _check_layer(module, (up[0], down[1]), info, transposed="embed" in module or bool(config.get("fan_in_fan_out")))

    config["base_model_name_or_path"] = info.base_model
    if isinstance(config["target_modules"], list):
        config["target_modules"] = sorted(map(str, config["target_modules"]))  # PEFT writes them from a set.
    # Of the keys in a pattern the first match wins, so only the top level may be sorted.
    canonical = json.dumps(dict(sorted(config.items()))).encode()
    return CheckedAdapter(digest_of(canonical, weights), canonical, weights)


def _find_adapter(folder: Path) -> Path:
    if (folder / CONFIG_FILE).is_file():
        return folder
    if not folder.is_dir():
        hint = f"; for the Hugging Face repository, write hf://{folder}" if _HUB_ID.fullmatch(str(folder)) else ""
        raise AdapterError(f"{folder} is not a folder{hint}")
    # PEFT saves an adapter with a name of its own in a subfolder.
    inner = sorted(path.parent for path in folder.glob(f"*/{CONFIG_FILE}"))
    if len(inner) == 1:
        return inner[0]
    choice = f"; choose one of {', '.join(path.name for path in inner[:10])}" if inner else ""
    raise AdapterError(f"{folder} has no {CONFIG_FILE}{choice}")


def _check_base_model(named: object, info: CatalogInfo) -> None:
    if not isinstance(named, str):
        return
    named = named.removeprefix("hf://")
    if cached := _HUB_CACHE_PATH.search(named):
        named = "/".join(cached.groups())
    # Any other path says nothing about the model in it; the tensor shapes still have to fit.
    if _HUB_ID.fullmatch(named) and named.lower() != info.base_model.lower():
        raise AdapterError(
            f"the adapter was trained on {named}, but the catalog is for {info.base_model}; "
            "if that is a copy of the same model, give the catalog's as the base model"
        )


def _check_features(config: dict[str, Any]) -> None:
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise AdapterError(f"peft_type is {config['peft_type']}; only LORA adapters can be served")
    if not isinstance(config.get("target_modules"), str | list):
        raise AdapterError(f"{CONFIG_FILE} has no target_modules")
    for option in _UNSERVABLE:
        if config.get(option):
            raise AdapterError(f"the adapter sets {option}, which vLLM can't serve")
    if config.get("bias", "none") != "none":
        raise AdapterError("the adapter trains biases, which vLLM can't serve")
    if isinstance(start := config.get("init_lora_weights"), str) and start.lower() not in _PLAIN_STARTS:
        raise AdapterError(
            f"init_lora_weights is {start}, which changes the base model too: "
            "save the adapter with PEFT's path_initial_model_for_weight_conversion"
        )


def _ranks(config: dict[str, Any], info: CatalogInfo) -> list[int]:
    for alpha in _with_pattern(config, "lora_alpha", "alpha_pattern"):
        if not (type(alpha) is int or (type(alpha) is float and math.isfinite(alpha))):
            raise AdapterError(f"lora_alpha in {CONFIG_FILE} must be a number, not {alpha!r}")
    ranks = _with_pattern(config, "r", "rank_pattern")
    for rank in ranks:
        if type(rank) is not int or rank < 1:
            raise AdapterError(f"r in {CONFIG_FILE} must be a positive integer, not {rank!r}")
        if rank > info.max_rank:
            raise AdapterError(f"the adapter's rank is {rank}, above the catalog's maxRank of {info.max_rank}")
    return ranks


def _with_pattern(config: dict[str, Any], key: str, pattern_key: str) -> list[Any]:
    pattern = config.get(pattern_key) or {}
    if not isinstance(pattern, dict):
        raise AdapterError(f"{pattern_key} in {CONFIG_FILE} must be an object")
    return [config.get(key), *pattern.values()]


def _pairs(shapes: dict[str, list[int]]) -> dict[str, tuple[list[int], list[int]]]:
    modules: dict[str, dict[str, list[int]]] = {}
    for name, shape in shapes.items():
        if match := _LORA_TENSOR.fullmatch(name):
            modules.setdefault(match[1], {})[match[2]] = shape
        elif not name.endswith(".base_layer.weight"):  # PEFT adds the embeddings when it adapts them.
            raise AdapterError(f"{name} is not a LoRA tensor")
    if not modules:
        raise AdapterError(f"{WEIGHTS_FILE} holds no LoRA tensors")
    for module, pair in modules.items():
        if wrapper := _WRAPPER.search(module):
            raise AdapterError(f"{module} was saved inside the wrapper {wrapper[0]}, so vLLM would ignore it")
        if len(pair) != 2:
            raise AdapterError(f"{module} lacks its lora_{'B' if 'A' in pair else 'A'} tensor")
    return {module: (pair["A"], pair["B"]) for module, pair in modules.items()}


def _check_layer(module: str, widths: tuple[int, int], info: CatalogInfo, *, transposed: bool) -> None:
    # Some checkpoints leave out the outermost name, as GPT-2's does with `transformer`.
    stored = next((name for name in (module, module.partition(".")[2]) if name in info.modules), None)
    if stored is None:
        # A tied head isn't stored, and transformers renames the towers of multimodal models as it loads them.
        if info.modules and not module.endswith("lm_head") and not any(map(_TOWERS.search, info.modules)):
            raise AdapterError(f"{info.base_model} has no layer {module}")
        return
    theirs = info.modules[stored]
    if theirs and theirs != widths and not (transposed and theirs == widths[::-1]):
        raise AdapterError(
            f"{module} is {widths[0]}x{widths[1]} in the adapter, but {theirs[0]}x{theirs[1]} in {info.base_model}"
        )
