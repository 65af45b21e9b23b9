"""The loop around the user's steps: it joins generations, restores state, and saves between steps.

A failure surfaces only as an error from a collective, never at an arbitrary line. `with step:` catches it, and the
loop then carries on from the last committed step in whatever generation comes next.
"""

import atexit
import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

from oarlock_workers.agent.protocol import Generation, Notice, Phase
from oarlock_workers.storage import Location
from oarlock_workers.training import startup
from oarlock_workers.training.activity import Activity
from oarlock_workers.training.checkpoints.saver import Saver
from oarlock_workers.training.checkpoints.shelf import Shelf
from oarlock_workers.training.errors import TrainingError, is_collective_failure
from oarlock_workers.training.feed import Feed, Source
from oarlock_workers.training.gradients import Buckets, InPlace
from oarlock_workers.training.group import Group
from oarlock_workers.training.layouts import PIPELINE, TENSOR, Layout, data_dimensions, data_place
from oarlock_workers.training.membership import log, membership
from oarlock_workers.training.order import Order, Position
from oarlock_workers.training.recovery import Origin, Recovery
from oarlock_workers.training.snapshots import Snapshots
from oarlock_workers.training.state import State
from oarlock_workers.training.step import TALLY_SIZE, Session, Step
from oarlock_workers.training.upkeep import Upkeep


class Run:
    """Trains `model` on `dataset` so that the result doesn't depend on how many processes there are, or which fail.

    Every process builds the whole model and its optimizer, and passes them here unwrapped.
    """

    _open: "Run | None" = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int,
        scheduler: LRScheduler | Sequence[LRScheduler] = (),
        state: Mapping[str, Stateful] | None = None,
        layout: Layout | None = None,
        collate: Callable[[list[Any]], Any] = default_collate,
        loader_workers: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 3,
        save_frozen: bool = True,
        timeout: timedelta = timedelta(hours=1),
    ) -> None:
        startup.check_counts(
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            checkpoint_every=1 if checkpoint_every is None else checkpoint_every,
            keep_checkpoints=keep_checkpoints,
        )
        self._order = Order(startup.count_samples(dataset), batch_size, micro_batch_size, seed, shuffle)
        self._source = Source(dataset, collate, self._order, loader_workers)
        self._layout, self._timeout = layout, timeout
        self._schedulers = list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
        location = Location.from_env("CHECKPOINT") or (Location(os.fspath(checkpoint)) if checkpoint else None)
        self._member = membership(saves=location is not None)
        self.device = startup.choose_device(supervised=self._member.link is not None)
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        others = {**(state or {}), **{f"scheduler {index}": each for index, each in enumerate(self._schedulers)}}
        self._state = State(model, optimizers, others, self._order, layout, self.device, save_frozen=save_frozen)
        shelf = Shelf(location) if location else None
        self._saver = Saver(shelf, self._state, self._member, checkpoint_every, keep_checkpoints) if shelf else None
        self._buckets = None if layout else Buckets(list(model.parameters()), self.device, TALLY_SIZE, self._check)
        self._snapshots = Snapshots()
        self._upkeep = Upkeep(self._state, self._snapshots, self._saver, self._member)
        self._recovery = Recovery(self._state, self._snapshots, shelf, self._member)
        self.origin: Origin = "start"
        """Where this generation's state came from."""
        self._group: Group | None = None
        self._session: Session | None = None
        self._began = 0.0
        self._started = self._updating = self._finished = False

    @property
    def generation(self) -> Generation:
        if self._group is None:
            raise RuntimeError("a run has ranks only once `steps` has begun")
        return self._group.generation

    @property
    def rank(self) -> int:
        """May change between any two steps, as may `world_size` and `mesh`."""
        return self.generation.rank

    @property
    def world_size(self) -> int:
        return self.generation.world_size

    @property
    def mesh(self) -> DeviceMesh | None:
        return self._group.mesh if self._group else None

    @property
    def step(self) -> int:
        """The number of committed steps."""
        return self._state.position.step if self._state.position else 0

    def steps(
        self, count: int | None = None, *, epochs: int | None = None, finish: Callable[[], object] | None = None
    ) -> Iterator[Step]:
        """Steps up to a total of `count`, or to the end of `epochs`, whichever comes first.

        `finish` runs on every rank after the last step, and again if any rank fails before all are through it.
        """
        if count is None and epochs is None:
            raise ValueError("give a count of steps, or epochs")
        if self._started:
            raise RuntimeError("a run has one loop: give `steps` all the epochs, and read step.epoch")
        self._started = True

        def ended(position: Position) -> bool:
            return (count is not None and position.step >= count) or (epochs is not None and position.epoch >= epochs)

        return self._supervise(self._loop(ended, finish))

    def close(self) -> None:
        """Ends the process groups, which outlast the loop so that the model can still be used. Runs at exit."""
        atexit.unregister(self.close)
        self._leave(abort=not self._finished)
        if Run._open is self:
            Run._open = None

    def _supervise(self, loop: Iterator[Step]) -> Iterator[Step]:
        if Run._open:
            Run._open.close()
        if dist.is_initialized():
            raise RuntimeError("remove init_process_group: a run forms its own group, anew for each generation")
        Run._open = self
        atexit.register(self.close)
        link = self._member.link
        if link and self._layout:
            startup.warm_up_sharding()
        hooks = [each.register_step_pre_hook(self._refuse_stray_update) for each in self._state.optimizers]
        restore_signal = self._member.stop_on_sigterm() if self._saver else None
        self._member.on_abort = self._abort
        # Each change of generation collects garbage, which takes far too long over all of torch's objects.
        gc.collect()
        gc.freeze()
        try:
            yield from loop
        finally:
            gc.unfreeze()
            for hook in hooks:
                hook.remove()
            if restore_signal:
                restore_signal()
            if link:
                link.close()

    def _loop(self, ended: Callable[[Position], bool], finish: Callable[[], object] | None) -> Iterator[Step]:
        step: Step | None = None
        while True:
            try:
                settled = self._session is not None and not self._session.group.aborted
                if settled and self._session and step and not step.last:
                    settled = self._upkeep.between_steps(step.signals, self._session.group)
                step = None
                if not settled:
                    self._regroup()
                    continue
                position = self._state.position
                assert position is not None and self._session is not None
                if ended(position):
                    self._finish(finish)
                    self._finished = True
                    return
            except Exception as error:
                if not self._survives(error):
                    raise
                continue
            self._began = time.monotonic()
            step = Step(self._session, position, last=ended(self._order.after(position)))
            yield step
            if not step.committed and not self._session.group.aborted:
                raise RuntimeError("every step must reach step.commit(); to skip an update, commit(lambda: None)")

    def _survives(self, error: BaseException) -> bool:
        link, group = self._member.link, self._group
        if self._saver:  # Whichever way this goes, some rank's part may never come.
            self._saver.abandon()
        if link and isinstance(error, TrainingError):
            link.fatal(error.reason, str(error))
        if link is None or group is None or isinstance(error, TrainingError) or not isinstance(error, Exception):
            return False
        if not group.aborted:
            if not is_collective_failure(error):
                return False
            link.failed(f"{type(error).__name__}: {error}")
        log.warning("generation %d ended after step %d: %s", group.generation.number, self.step, error)
        group.abort()
        return True

    def _check(self) -> None:
        if self._group:
            self._group.check()

    def _abort(self) -> None:
        if self._group:
            self._group.abort()

    def _regroup(self) -> None:
        if self._group and self._group.aborted:
            self._snapshots.pace.note_failure()
            if self._saver:
                self._saver.abandon()
            self._leave()  # Before joining, so that the agent's deadline covers a backend that can't be woken.
        elif self._group and self._group.generation.leaving and self._saver:
            self._saver.drain()
        # A sound group stays open until all have joined, because a slower rank may still be in its last collective.
        generation = self._member.join()
        self._leave()
        group = self._group = Group(generation, self.device, self._timeout)
        if self._member.notice is Notice.ABORT:
            group.abort()
        group.check()
        dimensions = self._layout.dimensions(generation.world_size) if self._layout else None
        group.form(lambda: self._member.connect(generation, self._timeout), dimensions)
        self.origin = self._recovery.restore(group)
        if not generation.leaving:
            self._upkeep.begin(group, saved=self.origin == "storage")
            self._session = self._open_session(group)
        gc.collect()

    def _leave(self, *, abort: bool = True) -> None:
        if self._group and abort:
            self._group.abort()
            self._snapshots.end_generation()
        if self._session:
            self._session.close()
            self._session = None
        if self._group:
            self._group.close()

    def _open_session(self, group: Group) -> Session:
        state, mesh, generation = self._state, group.mesh, group.generation
        assert state.position is not None
        rank, ranks = data_place(mesh) if mesh else (generation.rank, generation.world_size)
        useful = -(-self._order.batch_size // self._order.micro_batch_size)
        if ranks > useful and generation.rank == 0:
            self._member.warn("IdleRanks", f"a step's {useful} micro-batches leave some of {ranks} ranks without work")
        names = (mesh.mesh_dim_names or ()) if mesh else ()
        return Session(
            state=state,
            group=group,
            feed=Feed(self._source, state.position, self.device, rank, ranks, pad=mesh is not None),
            gradients=self._buckets
            if self._buckets and ranks > 1
            else InPlace(state.model, list(state.weights.values()), mesh),
            activity=Activity(self._member.link, state.model, self.device),
            device=self.device,
            seed=self._order.seed,
            signals=self._upkeep.signals,
            commit=self._commit,
            survives=self._survives,
            pipelined=PIPELINE in names,
            tensor_parallel=TENSOR in names,
            counts=not (mesh and TENSOR in names and mesh.get_local_rank(TENSOR)),
        )

    def _commit(self, step: Step, update: Callable[[], object] | None) -> None:
        session, link = self._session, self._member.link
        assert session is not None
        session.activity.wait()
        session.group.settle()
        if link and session.group.mesh is not None and len(data_dimensions(session.group.mesh)) > 1:
            # No replica is whole unless all its shards are at one step. So none commits until all are ready to, and
            # if a failure cuts this short, those who didn't hear of it catch up in the next generation.
            self._recovery.prepared = lambda: self._update(update)
            dist.all_reduce(torch.zeros(1, device=self.device))
            session.group.settle()
            self._recovery.prepared = None
        self._update(update)
        step.committed = True
        busy = session.activity.committed()
        if link:
            link.stepped(
                self.step,
                seconds=time.monotonic() - self._began,
                busy=busy * step.full_share,
                samples=len(step.indices),
                loss=step.loss,
            )

    def _update(self, update: Callable[[], object] | None) -> None:
        position, self._state.position = self._state.position, None  # Half an update is no state to hand on.
        assert position is not None
        self._updating = True
        try:
            if update:
                update()
            else:
                for optimizer in self._state.optimizers:
                    optimizer.step()
                for scheduler in self._schedulers:
                    scheduler.step()
        finally:
            self._updating = False
        self._state.position = self._order.after(position)

    def _refuse_stray_update(self, *_: object) -> None:
        if not self._updating:
            raise RuntimeError("step.commit() steps the optimizer; to do it yourself, pass it a function that does")

    def _finish(self, finish: Callable[[], object] | None) -> None:
        assert self._group is not None
        if self._member.link:
            self._member.link.phase = Phase.PAUSE
        cause = self._upkeep.save_now(self._group)
        if finish:
            finish()
        self._snapshots.wait()
        dist.all_reduce(torch.zeros(1))
        if cause:
            raise TrainingError("CheckpointFailed", f"training ended, but its last checkpoint was not saved: {cause}")
