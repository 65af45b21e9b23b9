"""What happens between two steps: snapshots, checkpoints, and leaving for the next generation.

Each rank only says what it sees. The decisions follow from the step's tally, so all ranks take the same ones.
"""

from oarlock_workers.agent.protocol import Notice
from oarlock_workers.training.checkpoints.saver import Saver
from oarlock_workers.training.group import Group
from oarlock_workers.training.membership import Membership
from oarlock_workers.training.snapshots import Snapshots
from oarlock_workers.training.state import State
from oarlock_workers.training.step import Signals

_TERMINATED = 143


class Upkeep:
    def __init__(self, state: State, snapshots: Snapshots, saver: Saver | None, member: Membership) -> None:
        self._state, self._snapshots, self._saver, self._member = state, snapshots, saver, member
        self._saved_step = 0

    @property
    def _step(self) -> int:
        assert self._state.position is not None
        return self._state.position.step

    def begin(self, group: Group, *, saved: bool) -> None:
        """Older snapshots lay partly with ranks that are gone, so a generation starts with one."""
        self._saved_step = self._step if saved else 0
        self._take_snapshot(group)

    def signals(self) -> Signals:
        saver, notice = self._saver, self._member.notice
        return Signals(
            change=notice is Notice.CHANGE,
            stop=notice is Notice.STOP,
            snapshot_due=self._snapshots.pace.due,
            snapshot_busy=self._snapshots.busy,
            save_due=saver is not None and saver.due,
            save_busy=saver is not None and saver.busy,
            save_failed=saver is not None and saver.failed,
        )

    def between_steps(self, signals: Signals, group: Group) -> bool:
        """False if the generation ends here."""
        saver = self._saver
        if not signals.snapshot_busy and self._snapshots.confirm():
            self._state.initial = None
        if saver and signals.save_failed:
            saver.abandon()
        if signals.stop:
            self.save_now(group)
            if self._member.link is None:
                raise SystemExit(_TERMINATED)
        elif saver and saver.every and self._step % saver.every == 0:
            if signals.save_busy:
                saver.finish(group)
            saver.start(group)
        elif saver and signals.save_due and not signals.save_busy:
            saver.start(group)
        if signals.stop or signals.change:
            group.settle()  # The user's own collectives must be through before the group goes.
            return False
        if signals.snapshot_due and not signals.snapshot_busy:
            self._take_snapshot(group)
        return True

    def save_now(self, group: Group) -> str | None:
        """Returns why the save failed, if it did."""
        if self._saver is None or self._saved_step == self._step:
            return None
        self._saver.finish(group)
        self._saver.start(group)
        return self._saver.finish(group)

    def _take_snapshot(self, group: Group) -> None:
        if not self._state.sharded:
            return
        if self._member.link and group.generation.world_size > 1:
            self._snapshots.take(self._state.capture(), group)
        else:
            self._state.initial, self._snapshots.holdings = None, []
