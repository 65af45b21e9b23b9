"""A run beside the plain loop that it replaces, and what happens to a loop that misuses it."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from oarlock_workers.training import Run
from tests.training.rig import run_ranks

DATA = TensorDataset(torch.arange(20.0).view(10, 2))


@pytest.fixture
def make_run():
    runs = []

    def make(dataset=DATA, **options):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        runs.append(Run(model, optimizer, dataset, **{"batch_size": 4, "micro_batch_size": 2} | options))
        return runs[-1], model, optimizer

    yield make
    for run in runs:
        run.close()


@pytest.mark.parametrize("ranks", [1, 4])
def test_weights_match_a_plain_loop_over_whole_batches_with_uneven_tokens_idle_ranks_and_unused_weights(python, ranks):
    for code, output in run_ranks([*python, str(Path(__file__).with_name("beside_plain_loop.py"))], ranks):
        assert code == 0 and "same weights" in output, output


MISUSES = {
    "once for each micro-batch; add up": lambda step, loss, _: (step.backward(loss), step.backward(loss)),
    "not loss.backward": lambda step, loss, _: loss.backward(),
    "don't call zero_grad": lambda step, loss, optimizer: (optimizer.zero_grad(), step.backward(loss)),
    r"step.commit\(\) steps the optimizer": lambda step, loss, optimizer: (step.backward(loss), optimizer.step()),
    "after the last micro-batch": lambda step, loss, _: (step.backward(loss), step.commit()),
    "every step must reach": lambda step, loss, _: step.backward(loss),
    "must be a mean": lambda step, loss, _: step.backward(loss.expand(2)),
}


@pytest.mark.parametrize("complaint", MISUSES)
def test_a_loop_that_would_train_wrongly_is_stopped_before_any_update(make_run, complaint):
    run, model, optimizer = make_run()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=complaint):
        for step in run.steps(2):
            with step:
                for (x,) in step:
                    MISUSES[complaint](step, model(x).mean(), optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Unsafe:
    def state_dict(self):
        return {"stream": Path(sys.executable)}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dataset": DataLoader(DATA)}, "not a DataLoader"),
        ({"dataset": iter(DATA)}, "needs a length"),
        ({"dataset": []}, "is empty"),
        ({"micro_batch_size": 0}, "micro_batch_size is 0"),
        ({"keep_checkpoints": 0}, "keep_checkpoints is 0"),
        ({"state": {"unsafe": Unsafe()}}, "holds pathlib.PosixPath"),
    ],
)
def test_wrong_arguments_are_refused_with_the_cause(make_run, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make_run(**options)
