"""Gives a new generation its state: from live ranks, else a snapshot, else storage, and only ever once from scratch."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from oarlock_workers.training.checkpoints.manifest import Damaged
from oarlock_workers.training.checkpoints.shelf import Shelf
from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.group import Group
from oarlock_workers.training.membership import Membership
from oarlock_workers.training.shards import Box, Holding, Spec
from oarlock_workers.training.snapshots import Snapshots
from oarlock_workers.training.state import State
from oarlock_workers.training.transfer import copy_from, fetch_newest

Origin = Literal["start", "memory", "snapshot", "storage"]
_NO_STEP = -1


class Recovery:
    """`restore` may be interrupted anywhere and called again: nothing that a rank holds is dropped until replaced."""

    def __init__(self, state: State, snapshots: Snapshots, shelf: Shelf | None, member: Membership) -> None:
        self._state, self._snapshots, self._shelf, self._member = state, snapshots, shelf, member
        self.prepared: Callable[[], None] | None = None
        """Commits the step that this rank had ready when the ranks' agreement on it was cut short."""
        self._reached = 0

    def restore(self, group: Group) -> Origin:
        state, channel = self._state, group.channel
        steps = channel.gather_numbers(state.position.step if state.position else _NO_STEP)
        if self.prepared and max(steps) > steps[channel.rank]:
            self.prepared()
        self.prepared = None
        self._reached = max(self._reached, *steps)
        if not state.sharded and min(steps) == max(steps) != _NO_STEP:
            return self._conclude(group, "memory")
        if state.sharded:
            if state.position:
                self._snapshots.holdings.append(state.capture().on_host())
            state.release()
            if group.mesh is not None:
                state.split(group.mesh)
        holding, origin = self._find(group, max(steps))
        if not group.generation.leaving and not (state.position and state.position.step == holding.step):
            state.install(holding)
        # What lies beyond the restored step will be computed again, and must not mix with the new result.
        self._snapshots.holdings = [each for each in self._snapshots.holdings if each.step <= holding.step]
        if origin != "start" or not state.sharded:
            state.initial = None
        self._reached = holding.step
        return self._conclude(group, origin)

    def _conclude(self, group: Group, origin: Origin) -> Origin:
        generation = group.generation
        if generation.size > generation.world_size:
            group.channel.all(True)  # Those who leave may be ended as soon as they return.
        if generation.leaving:
            self._state.release()
            self._state.initial, self._snapshots.holdings, self._reached = None, [], 0
        return origin

    def _find(self, group: Group, newest: int) -> tuple[Holding, Origin]:
        state, channel = self._state, group.channel
        held = [state.capture()] if state.position else self._snapshots.holdings
        if found := fetch_newest(channel, held, partial(self._needs, group, "another rank")):
            if found.step < newest:
                self._tell(group, "RestoredFromSnapshot", f"went back from step {newest} to a snapshot of {found.step}")
            return found, "snapshot" if found.step < newest else "memory"
        reached = max(group.generation.trained_steps, *channel.gather_numbers(self._reached))
        if found := self._load(group):
            if found.step < reached:
                self._tell(group, "RestoredFromStorage", f"went back from step {reached} to checkpoint {found.step}")
            return found, "storage"
        starters = channel.gather_numbers(state.initial is not None)
        if reached or not any(starters):
            remedy = f"{self._shelf.location.uri} has no checkpoint" if self._shelf else "no checkpoint address is set"
            raise TrainingError("StateLost", f"the state after step {reached} is in no worker's memory, and {remedy}")
        return self._first_state(group, starters.index(1)), "start"

    def _first_state(self, group: Group, source: int) -> Holding:
        """One rank's first weights for all, since each process may have drawn its own."""
        state, channel = self._state, group.channel
        if state.sharded:
            mine = [state.initial] if state.initial and channel.rank == source else []
            found = fetch_newest(channel, mine, partial(self._needs, group, "another rank"))
            if found is None:
                raise TrainingError("StateMismatch", "the ranks have built different models")
            return found
        found = copy_from(channel, state.initial or Holding(0, {}, b""), source)
        self._all_needs(group, "another rank", {key: shard.spec for key, shard in found.shards.items()})
        return found

    def _load(self, group: Group) -> Holding | None:
        if self._shelf is None:
            return None
        channel, shelf = group.channel, self._shelf
        folders = channel.announce(" ".join(shelf.committed()).encode() if channel.rank == 0 else b"", 0).split()
        causes = []
        for folder in map(bytes.decode, folders):
            found, cause = None, ""
            try:
                found = shelf.load(folder, partial(self._all_needs, group, f"{shelf.location.uri}/{folder}"))
            except Damaged as damage:
                cause = str(damage)
                shelf.mark_damaged(folder, cause)
            if not (cause := max(channel.gather(cause.encode())).decode()):
                return found
            causes.append(f"{folder}: {cause}")
            self._tell(group, "CheckpointDamaged", f"{shelf.location.uri}/{causes[-1]}")
        if causes:
            raise TrainingError("StateLost", f"every checkpoint in {shelf.location.uri} is damaged; {causes[0]}")
        return None

    def _needs(self, group: Group, origin: str, specs: dict[str, Spec]) -> dict[str, Box] | None:
        return {} if group.generation.leaving else self._state.needs(specs, origin)

    def _all_needs(self, group: Group, origin: str, specs: dict[str, Spec]) -> dict[str, Box]:
        needs = self._needs(group, origin, specs)
        if needs is None:
            raise TrainingError("StateMismatch", f"{origin} lacks this model's {self._state.lacking(specs)[0]}")
        return needs

    def _tell(self, group: Group, reason: str, message: str) -> None:
        if group.generation.rank == 0:
            self._member.warn(reason, message)
