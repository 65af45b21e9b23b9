"""Trains twice, with the library and with a plain loop that takes each global batch in one pass, and compares."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from oarlock_workers.training import Run

IGNORED = -100


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        # Wide enough for several buckets, of two dtypes.
        self.body = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))
        self.rare, self.never = nn.Linear(4, 3, dtype=torch.float64), nn.Linear(2, 2)

    def forward(self, x, rare):
        logits = self.body(x)
        return logits + rare[:, None, None] * self.rare(x.double()).float() if rare.any() else logits


def loss_of(model, x, rare, y):
    return cross_entropy(model(x, rare).flatten(0, 1), y.flatten())


def optimize(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


seeded = torch.Generator().manual_seed(0)
targets = torch.randint(3, (17, 5), generator=seeded)
targets[torch.arange(5) >= torch.arange(17)[:, None] % 6] = IGNORED  # Some samples have no token at all.
data = TensorDataset(torch.randn(17, 5, 4, generator=seeded), torch.arange(17) == 4, targets)

model = Model()  # Each rank draws other weights.
model.body[0].requires_grad_(False)
run = Run(model, optimize(model), data, batch_size=3, micro_batch_size=1, seed=3)
for step in run.steps(epochs=2):
    if step.number == 1:
        plain = copy.deepcopy(model)
        plain_optimizer = optimize(plain)
    with step:
        for x, rare, y in step:
            step.backward(loss_of(model, x, rare, y), weight=(y != IGNORED).sum())
        step.commit()
    plain_optimizer.zero_grad()
    loss = loss_of(plain, *data[step.indices])
    loss.backward()
    plain_optimizer.step()
    assert abs(step.loss - loss.item()) < 1e-5, (step.number, step.loss, loss)
    if step.number == 4:
        for each in (model, plain):
            each.body[0].requires_grad_(True)
assert run.step == 12
torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
print("same weights")
