"""The recipes' loop. It is also the library's fullest example."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.recipes.config import RecipeSettings
from oarlock_workers.training.recipes.model import choose_layout, computes_in_bfloat16
from oarlock_workers.training.recipes.outputs import Outputs
from oarlock_workers.training.recipes.tokens import Batch, Examples, collate
from oarlock_workers.training.run import Run

_LEARNING_RATES = {"lora": 2e-4, "full": 2e-5}
_LARGEST_GRADIENT_NORM = 1.0
_PRINTED_STEPS = 200


class _Notes:
    """What a newcomer must know beyond the trained weights, such as which base weights they belong to."""

    def __init__(self, fingerprint: int) -> None:
        self.fingerprint, self.loss = fingerprint, math.nan

    def state_dict(self) -> dict[str, Any]:
        return vars(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["fingerprint"] != self.fingerprint:
            raise TrainingError(
                "StateMismatch", "training began on other base weights; pin them: hf://ORG/REPO@REVISION"
            )
        self.loss = state_dict["loss"]


def train(
    settings: RecipeSettings, model: Any, tokenizer: Any, fingerprint: int, examples: Examples, outputs: Outputs
) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight for weight in trained if weight.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in trained if weight.dim() <= 1], "weight_decay": 0.0},
        ],
        lr=settings.learning_rate or _LEARNING_RATES[settings.method],
    )
    total = settings.epochs * math.ceil(len(examples) / settings.batch_size)
    warmup = math.ceil(settings.warmup_ratio * total)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: (done + 1) / warmup if done < warmup else max(0, total - done) / max(1, total - warmup)
    )
    notes = _Notes(fingerprint)
    run = Run(
        model,
        optimizer,
        examples,
        batch_size=settings.batch_size,
        micro_batch_size=settings.micro_batch_size,
        scheduler=scheduler,
        state={"notes": notes},
        layout=choose_layout(model, settings),
        collate=collate,
        seed=settings.seed,
        save_frozen=False,
    )
    half = computes_in_bfloat16()
    for step in run.steps(epochs=settings.epochs, finish=lambda: outputs.finish(run, model, tokenizer, notes.loss)):
        with step:
            for batch in step:
                with torch.autocast(run.device.type, torch.bfloat16, enabled=half):
                    loss, tokens = _loss(model, batch)
                step.backward(loss, weight=tokens)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), _LARGEST_GRADIENT_NORM)
            if not math.isfinite(norm.full_tensor() if isinstance(norm, DTensor) else norm):
                raise TrainingError(
                    "Diverged", f"step {step.number} has gradients that aren't finite; lower learningRate"
                )
            step.commit()
            notes.loss = step.loss
            if run.rank == 0 and (step.last or step.number % math.ceil(total / _PRINTED_STEPS) == 0):
                print(f"step {step.number}/{total}  loss {step.loss:.4f}  workers {run.world_size}", flush=True)
            if not step.last:
                outputs.after_step(run, model, step.loss)


def _loss(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean over the tokens to learn, and their number."""
    logits = model(input_ids=batch.tokens, attention_mask=batch.attended, use_cache=False).logits
    learned = batch.learned[:, 1:]
    total = cross_entropy(logits[:, :-1][learned].float(), batch.tokens[:, 1:][learned], reduction="sum")
    return total / learned.sum().clamp(min=1), learned.sum()
