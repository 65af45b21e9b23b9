"""A recipe's settings. A TrainingJob's `spec.recipe` is these plus the places of the model, the data and the export.

The operator imports this module, so it must not import torch. Docstrings are the fields' descriptions in the CRD.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel

ModuleName = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class _Settings(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, frozen=True, use_attribute_docstrings=True
    )


class LoraSettings(_Settings):
    """The adapter's shape."""

    rank: Annotated[int, Field(ge=1, le=512)] = 16
    """At most the catalog's maxRank."""
    alpha: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The adapter is scaled by alpha / rank. Defaults to twice the rank."""
    dropout: Annotated[float, Field(ge=0, le=0.9)] = 0
    """Dropout on the adapter's input."""
    target_modules: Annotated[list[ModuleName], Field(min_length=1, max_length=64)] | None = None
    """The layers to adapt, such as q_proj. Defaults to every linear layer but the output head."""


class RecipeSettings(_Settings):
    """How to fine-tune a causal language model on chats or texts."""

    method: Literal["lora", "full"] = "lora"
    """Train an adapter, or every weight."""
    lora: LoraSettings | None = None
    """For method lora."""
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 1
    """Passes over the data."""
    batch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 32
    """Rows in each step, over all workers."""
    micro_batch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 4
    """Rows in each forward pass. Up to batchSize / microBatchSize GPUs have work to do."""
    learning_rate: Annotated[float, Field(ge=1e-10, le=1)] | None = None
    """AdamW's peak rate, which then falls in a line to zero. Defaults to 2e-4 for lora and 2e-5 for full."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The share of steps over which the rate rises to its peak."""
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0
    """AdamW's weight decay, for matrices only."""
    max_length: Annotated[int, Field(ge=8, le=10_000_000)] = 2048
    """Rows are cut to this many tokens, or to the model's context if that is less."""
    layout: Literal["ddp", "fsdp", "hsdp"] = "ddp"
    """A whole model on each GPU, one model sharded over all GPUs, or one sharded over the GPUs of each worker."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    seed: Annotated[int, Field(ge=0, le=2**31 - 1)] = 0
    """Decides the order of rows, the adapter's first weights and dropout."""
