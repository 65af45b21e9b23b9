"""A Ray Train script that fits a line. It resumes from its own checkpoints when the job restarts or is resized."""

import os
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch


def train_loop(config):
    model = torch.nn.Linear(1, 1)
    first_epoch = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        first_epoch = saved["epoch"] + 1
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    context = ray.train.get_context()
    for epoch in range(first_epoch, config["epochs"]):
        inputs = torch.randn(64, 1, device=ray.train.torch.get_device())
        loss = torch.nn.functional.mse_loss(wrapped(inputs), 3 * inputs + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if context.get_world_rank() == 0:
                torch.save({"model": model.state_dict(), "epoch": epoch}, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
                print(f"epoch {epoch} with {context.get_world_size()} workers: loss {loss.item():.4f}")
            ray.train.report({"loss": loss.item()}, checkpoint=checkpoint)


ray.train.torch.TorchTrainer(
    train_loop,
    train_loop_config={"epochs": int(os.environ.get("EPOCHS", "20"))},
    scaling_config=ray.train.ScalingConfig(
        num_workers=int(os.environ["OARLOCK_WORKERS"]),
        use_gpu=torch.cuda.is_available(),
        placement_strategy="SPREAD",
    ),
    run_config=ray.train.RunConfig(
        name=os.environ["OARLOCK_JOB"],
        storage_path=os.environ["OARLOCK_CHECKPOINT_URI"],
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    ),
).fit()
