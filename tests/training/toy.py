"""A tiny language model with what makes runs differ: dropout, augmentation, tied weights and uneven token counts."""

import random

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, gelu

from oarlock_workers.training import Layout, fsdp, hsdp

WORDS, WIDTH, LENGTH, SAMPLES = 23, 10, 6, 50
IGNORED = -100


class Sentences:
    def __init__(self, samples=SAMPLES):
        self.words = torch.randint(WORDS, (samples, LENGTH), generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        words = self.words[index].clone()
        words[random.randrange(LENGTH)] = np.random.randint(WORDS)
        targets = (self.words[index] * 3 + 1) % WORDS
        targets[1 + index % LENGTH :] = IGNORED
        return index, words, targets


class Block(nn.Module):
    def __init__(self, dropout, hidden):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH), nn.Dropout(dropout)
        self.register_buffer("gain", torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return x + self.gain * self.dropout(self.down(gelu(self.up(x))))


class Model(nn.Module):
    """`plain` leaves out what a pipeline's stages can't share."""

    def __init__(self, plain=False, hidden=24):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({name: Block(0 if plain else 0.2, hidden) for name in "ab"})
        self.head = nn.Linear(WIDTH, WORDS)
        self.temperature = nn.Parameter(torch.full((1,), 0.3))  # too short for most ranks to have a shard of
        if not plain:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) * self.temperature if self.head else x


def loss_and_tokens(logits, targets):
    return cross_entropy(logits.flatten(0, 1), targets.flatten()), (targets != IGNORED).sum()


def optimize(model):
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    rest = [weight for weight in model.parameters() if weight.dim() <= 1]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0}], lr=0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.exp(-step / 40))


def _parallelize(model, mesh):
    names = mesh.mesh_dim_names
    if "pp" in names and mesh.get_local_rank("pp") == 0:
        del model.blocks["b"]
        model.head = model.temperature = None
    elif "pp" in names:
        del model.blocks["a"]
        model.embed = None
    if "tp" in names:
        for block in model.blocks.values():
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if "fsdp" in names:
        for module in (*model.blocks.values(), model):
            fully_shard(module, mesh=mesh["fsdp"])


def layout(name):
    """ddp, fsdp, hsdp, or a mesh such as {"fsdp": 2, "tp": 2}."""
    if isinstance(name, dict):
        return Layout(_parallelize, lambda _: name)
    return {"ddp": None, "fsdp": fsdp(Block), "hsdp": hsdp(Block, shards=2)}[name]
