"""Saves in the background. The loop blocks only while this rank copies its share of the state into a reused buffer.

Replicas split the work between them. Ranks meet only in the storage, where rank 0 waits for every part and commits.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from oarlock_workers.storage import StorageError
from oarlock_workers.training.checkpoints.shelf import EXTRAS, Shelf, folder_name, step_of
from oarlock_workers.training.group import Group, as_tensor
from oarlock_workers.training.membership import Membership
from oarlock_workers.training.pacing import Pace
from oarlock_workers.training.shards import Holding, Shard
from oarlock_workers.training.state import State, name_of

_PATIENCE_SECONDS = 120  # for other ranks' parts, beyond ten times what this rank's took
_POLL_SECONDS = 0.02


@dataclass
class _Save:
    folder: str
    rank: int
    ranks: int
    blocking: float
    began: float = field(default_factory=time.monotonic)
    abandoned: threading.Event = field(default_factory=threading.Event)
    written: Future[None] = field(init=False)
    ended: Future[None] = field(init=False)


class Saver:
    def __init__(self, shelf: Shelf, state: State, member: Membership, every: int | None, keep: int) -> None:
        self._shelf, self._state = shelf, state
        self.pace = Pace(assumed_gap=3600, first_after=30)
        self.every = every
        self._member, self._keep = member, keep
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="oarlock-checkpoints")
        self._save: _Save | None = None
        self._buffer: torch.Tensor | None = None
        self._group: Group | None = None  # for which the next two were agreed
        self._token = ""
        self._owned: set[str] = set()
        self._attempts = 0

    @property
    def due(self) -> bool:
        return self.every is None and self.pace.due

    @property
    def busy(self) -> bool:
        return self._save is not None and not self._save.ended.done()

    @property
    def failed(self) -> bool:
        return self._save is not None and self._save.written.done() and self._save.written.exception() is not None

    def abandon(self) -> None:
        """Some part may never come: commit if all are there, and else stop waiting."""
        if self._save is not None:
            self._save.abandoned.set()

    def start(self, group: Group) -> None:
        """All ranks call it after the same step, when none is busy."""
        self.pace.began()
        if group is not self._group:
            self._agree(self._state.capture(), group)
        began = time.monotonic()
        live = self._state.capture()
        generation = group.generation
        share = {key: shard for key, shard in live.shards.items() if name_of(key) in self._owned}
        staged, self._buffer = Holding(live.step, share, live.extras).staged(self._buffer)
        shards = {key: shard for key, shard in staged.shards.items() if not shard.box.empty or 0 in shard.shape}
        if generation.rank == 0:
            shards[EXTRAS] = Shard.whole(as_tensor(live.extras))
        self._attempts += 1
        folder = folder_name(live.step, self._token, self._attempts)
        save = self._save = _Save(folder, generation.rank, generation.world_size, time.monotonic() - began)
        save.written = self._writer.submit(self._write, save, shards)
        save.ended = self._writer.submit(self._conclude, save)

    def finish(self, group: Group) -> str | None:
        """Waits for the last save on all ranks, which all must call it. Returns why it failed, if it did."""
        cause = self._wait(self._save.written if self._save else None, group)
        if cause:
            self.abandon()
        return cause or self._wait(self._save.ended if self._save else None, group)

    def drain(self) -> None:
        if self._save is not None:
            wait([self._save.ended])

    def _wait(self, work: Future[None] | None, group: Group) -> str | None:
        while work is not None and wait([work], _POLL_SECONDS).not_done:
            group.check()
        error = work.exception() if work else None
        return next(filter(None, _gather(error and str(error))), None)

    def _agree(self, live: Holding, group: Group) -> None:
        """Gives each weight's box to the least loaded of the ranks that have it."""
        mine = {
            name_of(key): (shard.box, shard.tensor.nbytes)
            for key, shard in live.shards.items()
            if key == f"model.{name_of(key)}"
        }
        rank, ranks = group.generation.rank, group.generation.world_size
        offers = _gather((secrets.token_hex(4), mine if group.mesh is not None else None))
        # Ranks that have one box in common may not have the next, so each such set of ranks balances on its own.
        loads: dict[tuple[int, ...], dict[int, int]] = {}
        self._owned = set()
        everyone = tuple(range(ranks))
        for name in sorted(mine, key=lambda name: (-mine[name][1], name)):
            replicas = everyone
            if group.mesh is not None:
                replicas = tuple(other for other in everyone if offers[other][1].get(name) == mine[name])
            load = loads.setdefault(replicas, dict.fromkeys(replicas, 0))
            # Buffers such as running means differ between replicas, so they all come from one.
            owner = min(load, key=load.__getitem__) if name in self._state.weights else replicas[0]
            load[owner] += mine[name][1]
            if owner == rank:
                self._owned.add(name)
        self._token, self._group, self._attempts = offers[0][0], group, 0

    def _write(self, save: _Save, shards: dict[str, Shard]) -> None:
        with self._reporting(save):
            self._shelf.write_part(save.folder, save.rank, shards)

    def _conclude(self, save: _Save) -> None:
        try:
            save.written.result()
            if save.rank == 0:
                with self._reporting(save):
                    self._commit(save)
        except Exception:
            if save.rank == 0:
                self._tidy(lambda: self._shelf.sweep(save.folder))
            raise
        self.pace.ended(save.blocking)
        if save.rank == 0:
            if self._member.link:
                self._member.link.saved(step_of(save.folder))
            self._tidy(lambda: self._shelf.prune(save.folder, self._keep))

    @contextmanager
    def _reporting(self, save: _Save) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not save.abandoned.is_set():  # Or else this only follows from a failure that was reported.
                self._member.warn("CheckpointFailed", f"step {step_of(save.folder)} was not saved: {error}")
            raise

    def _commit(self, save: _Save) -> None:
        waiting_since = time.monotonic()
        deadline = waiting_since + _PATIENCE_SECONDS + 10 * (waiting_since - save.began)
        while True:
            last_try = save.abandoned.is_set() or time.monotonic() > deadline
            if self._shelf.commit(save.folder, save.ranks):
                return
            if last_try:
                raise StorageError(f"some ranks' files never appeared in {self._shelf.location.uri}: do all share it?")
            save.abandoned.wait(_POLL_SECONDS + (time.monotonic() - waiting_since) / 10)

    def _tidy(self, delete: Callable[[], None]) -> None:
        try:
            delete()
        except StorageError as error:
            self._member.warn("CheckpointNotPruned", f"old checkpoints were not deleted: {error}")


def _gather(mine: Any) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, mine)
    return found
