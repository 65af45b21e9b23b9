"""One step as a transaction: its passes change nothing that lasts, so a failure before `commit` undoes it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch

from oarlock_workers.training.activity import Activity
from oarlock_workers.training.feed import Feed, seed_everything
from oarlock_workers.training.gradients import Gradients
from oarlock_workers.training.group import Group
from oarlock_workers.training.order import MicroBatch, Position, derive_seed
from oarlock_workers.training.state import State, local


class Signals(NamedTuple):
    """Each is true on every rank if it was on any, so that all do the same thing between two steps."""

    change: bool = False
    stop: bool = False
    snapshot_due: bool = False
    snapshot_busy: bool = False
    save_due: bool = False
    save_busy: bool = False
    save_failed: bool = False


TALLY_SIZE = 2 + len(Signals._fields)


@dataclass
class Session:
    """What the steps of one generation share."""

    state: State
    group: Group
    feed: Feed
    gradients: Gradients
    activity: Activity
    device: torch.device
    seed: int
    signals: Callable[[], Signals]
    commit: Callable[["Step", Callable[[], object] | None], None]
    survives: Callable[[BaseException], bool]
    pipelined: bool
    tensor_parallel: bool
    counts: bool  # false where another rank reports the same samples

    def close(self) -> None:
        self.gradients.close()
        self.activity.close()


class Step:
    """Enter it, iterate over it for this rank's micro-batches, call `backward` for each, and then `commit`."""

    def __init__(self, session: Session, position: Position, *, last: bool) -> None:
        self.number = position.step + 1
        """Counts from 1."""
        self.epoch = position.epoch
        """Counts from 0."""
        self.last = last
        self.indices, self._share = session.feed.next_step()
        """The data set's indices in the global batch."""
        self.padding = False
        """The micro-batch in hand repeats another and counts for nothing: a sharded model needs all ranks to pass."""
        self.loss = math.nan
        """The weighted mean over the global batch, known once the micro-batches are done."""
        self.committed = False
        self.signals = Signals()
        self._session = session
        self._entered = self._started = self._reduced = False
        self._current: MicroBatch | None = None
        self._weighed = False
        self._witness: torch.Tensor | None = None
        self._loss_sum: torch.Tensor | float = 0.0
        self._weight_sum: torch.Tensor | float = 0.0

    @property
    def full_share(self) -> float:
        """What this rank's time must be multiplied by to compare with that of a rank with the most micro-batches."""
        return self._session.feed.most(len(self.indices)) / len(self._share) if self._share else 0.0

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._entered = False
        return error is not None and self._session.survives(error)

    def __iter__(self) -> Iterator[Any]:
        if not self._entered or self._started:
            raise RuntimeError("iterate over a step once, inside `with step:`")
        self._started = True
        session = self._session
        session.gradients.begin()
        for micro_batch in self._share:
            session.group.check()
            session.activity.compute()
            data = session.feed.load(micro_batch)
            if session.pipelined or session.tensor_parallel:
                session.activity.wait()
            self._current, self.padding, self._weighed = micro_batch, micro_batch.padding, False
            yield data
            if not self._weighed and not session.pipelined:
                raise RuntimeError("call step.backward(loss), not loss.backward(), once for each micro-batch")
        self._current, self.padding = None, False
        self._reduce()
        # Whatever is random in the update must be so alike on all ranks.
        seed_everything(derive_seed(session.seed, self.number, "update"), session.device)

    def weigh(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> torch.Tensor:
        """Counts a loss and scales it for a backward pass that something else runs, such as a pipeline's schedule."""
        if self._current is None:
            raise RuntimeError("a loss belongs inside `for batch in step:`")
        if loss.dim() != 0:
            raise ValueError(f"the loss must be a mean, not a tensor of shape {tuple(loss.shape)}")
        if weight is None:
            weight = len(self._current.indices)
        if self.padding:
            weight = 0
        value = local(loss.detach()).float()
        # A mean over no tokens is not a number, but it weighs nothing. Neither branch waits for the GPU.
        if isinstance(weight, torch.Tensor):
            weight = weight.detach().to(loss.device, torch.float32)
            weighted: torch.Tensor | float = torch.where(weight > 0, value * weight, 0.0)
        else:
            weighted = value * weight if weight else 0.0
        self._weighed = True
        if self._session.counts:
            self._loss_sum, self._weight_sum = self._loss_sum + weighted, self._weight_sum + weight
        return loss * (weight / len(self.indices))

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """`loss` is the micro-batch's mean over `weight` things: by default its samples, or else, say, its tokens."""
        session = self._session
        if self._weighed and self._current is not None:
            raise RuntimeError("call step.backward once for each micro-batch; add up several losses first")
        if self._witness is not None and self._witness.grad is None:
            raise RuntimeError("don't call zero_grad between micro-batches: each step starts without gradients")
        scaled = self.weigh(loss, weight)
        last = self._current is self._share[-1]
        session.gradients.before_backward(last=last)
        if session.state.sharded:
            session.activity.wait()
        scaled.backward()
        if not last and self._witness is None:
            self._witness = next((each for each in session.state.weights.values() if each.grad is not None), None)

    def commit(self, update: Callable[[], object] | None = None) -> None:
        """Steps the optimizers and schedulers, or calls `update` in their place, which must use no collective."""
        if not self._entered or not self._reduced or self.committed:
            raise RuntimeError("call step.commit() once, inside `with step:`, after the last micro-batch")
        self._session.commit(self, update)

    def _reduce(self) -> None:
        session = self._session
        session.activity.wait()
        tally = torch.tensor([0.0, 0.0, *session.signals()], dtype=torch.float32).to(session.device)
        tally[0], tally[1] = self._loss_sum, self._weight_sum
        loss_sum, weight_sum, *signals = session.gradients.reduce(tally)
        session.group.settle()
        self.signals = Signals(*map(bool, signals))
        if weight_sum > 0:
            self.loss = loss_sum / weight_sum
            weights = session.state.weights.values()
            scale = len(self.indices) / weight_sum
            if scale != 1 and (gradients := [local(weight.grad) for weight in weights if weight.grad is not None]):
                torch._foreach_mul_(gradients, scale)
        self._reduced = True
        if not session.state.sharded:  # Clipping a sharded model's gradients is a collective.
            session.activity.compute()
