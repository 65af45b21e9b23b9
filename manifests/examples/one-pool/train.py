"""Fits a small network for as long as it is left to, on however many workers it has."""

import time

import torch

from oarlock_workers.training import Run

torch.manual_seed(0)
inputs = torch.randn(4096, 8)
dataset = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

run = Run(model, optimizer, dataset, batch_size=64, micro_batch_size=16)
for step in run.steps(100_000):
    with step:
        for features, targets in step:
            step.backward(torch.nn.functional.mse_loss(model(features.to(run.device)), targets.to(run.device)))
        step.commit()
        print(f"step {step.number} workers {run.world_size} loss {step.loss:.4f}", flush=True)
    time.sleep(0.5)  # On a laptop, vLLM needs the same cores.
