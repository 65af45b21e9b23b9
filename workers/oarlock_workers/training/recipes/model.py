"""Loads the base model and makes it ready to train. Code that comes with a model is never run."""

import os
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoModelForCausalLM, AutoTokenizer

from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.layouts import Layout, fsdp, hsdp
from oarlock_workers.training.recipes.config import LoraSettings, RecipeSettings

_FINGERPRINT_BYTES = 1 << 20


def computes_in_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def load_tokenizer(folder: Path, name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise TrainingError("InvalidModel", f"can't load the tokenizer of {name}: {error}") from None
    if not tokenizer("a")["input_ids"]:  # Without its files, transformers makes one that has no vocabulary.
        raise TrainingError("InvalidModel", f"{name} has no tokenizer files")
    return tokenizer


def load_model(folder: Path, name: str, settings: RecipeSettings) -> Any:
    """Weights that train stay in float32, since small updates vanish in bfloat16."""
    torch.manual_seed(settings.seed)
    dtype = torch.bfloat16 if settings.method == "lora" and computes_in_bfloat16() else torch.float32
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise TrainingError("InvalidModel", f"can't load {name} as a causal language model: {error}") from None
    if report["missing_keys"]:
        raise TrainingError("InvalidModel", f"{name} has no weights for {min(report['missing_keys'])}")
    if settings.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if settings.method == "lora":
        model = _add_adapter(model, name, settings.lora or LoraSettings())
    return model.train()


def _add_adapter(model: Any, name: str, lora: LoraSettings) -> Any:
    from peft import LoraConfig, get_peft_model

    layers = [path for path, _ in model.named_modules()]
    for target in lora.target_modules or ():
        if not any(path == target or path.endswith(f".{target}") for path in layers):
            raise TrainingError("InvalidRecipe", f"lora.targetModules names {target}, but {name} has no such layer")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise TrainingError("InvalidRecipe", f"can't add an adapter to {name}: {error}") from None


def choose_layout(model: Any, settings: RecipeSettings) -> Layout | None:
    if settings.layout == "ddp":
        return None
    blocks = {type(module) for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())}
    precision = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32) if computes_in_bfloat16() else MixedPrecisionPolicy()
    )
    if settings.layout == "fsdp":
        return fsdp(*blocks, mp_policy=precision)
    return hsdp(*blocks, shards=int(os.environ.get("LOCAL_WORLD_SIZE", "1")), mp_policy=precision)


def fingerprint(folder: Path) -> int:
    """Tells one revision of a model from another without reading all of it."""
    checksum = 0
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in (size // 2, max(0, size - _FINGERPRINT_BYTES)):
                checksum = zlib.crc32(os.pread(file.fileno(), _FINGERPRINT_BYTES, start), checksum)
    return checksum
