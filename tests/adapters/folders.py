"""PEFT folders made without torch."""

import json
import random

import numpy as np
from safetensors.numpy import save_file

BASE = "example/tiny"
MODULES = {f"model.layers.{layer}.self_attn.{name}": (8, 16) for layer in range(2) for name in ("q_proj", "v_proj")}


def peft_folder(path, seed=0, *, rank=2, modules=MODULES, tensors=None, **config):
    path.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(seed)
    if tensors is None:
        tensors = {}
        for module, (outputs, inputs) in modules.items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = values.normal(0, 0.1, (rank, inputs))
            tensors[f"base_model.model.{module}.lora_B.weight"] = values.normal(0, 0.1, (outputs, rank))
    save_file({name: value.astype("float32") for name, value in tensors.items()}, path / "adapter_model.safetensors")
    targets = sorted({module.rpartition(".")[2] for module in modules})
    random.Random(str(path)).shuffle(targets)
    defaults = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "bias": "none", "target_modules": targets}
    (path / "adapter_config.json").write_text(json.dumps(defaults | {"base_model_name_or_path": BASE} | config))
    return path


def adapter_for(info, path, seed):
    """One that a real base model loads, with weights large enough to change its answers."""
    modules = {name: widths for name, widths in info.modules.items() if name.endswith(("q_proj", "v_proj"))}
    return peft_folder(path, seed, rank=8, modules=modules, base_model_name_or_path=info.base_model)
