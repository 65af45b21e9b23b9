"""What heartbeats say about a job on the library: how far it is, and who holds it up."""

from collections.abc import Sequence
from statistics import median_low

from oarlock.api.training_status import Progress
from oarlock.coordinator.member import Member
from oarlock_workers.agent import protocol
from oarlock_workers.agent.protocol import Phase

_HUNG_AFTER_STEPS = 10
_SLOW_FOR_STEPS = 10
_SLOW_RATIO = 1.5
_SLOW_SHARE_OF_STEP = 0.2


class Tracker:
    def __init__(self, known: Progress | None, now: float) -> None:
        known = known or Progress()
        self.step = known.step
        self.checkpoint_step = known.checkpoint_step
        self.step_seconds = 0.0
        self.moved_at = now
        self._loss = known.loss
        self._samples_per_second = known.samples_per_second
        self._running_seconds = known.running_seconds
        self._useful_seconds = known.running_seconds * known.goodput
        self._furthest: int | None = None
        self._may_go_back = False
        self._clock = now
        self._slowest: tuple[Member, int, float, int] | None = None  # with its local rank, since when and which step

    def begin(self, now: float) -> None:
        """A new generation may resume from an older state."""
        self.moved_at, self._may_go_back, self._slowest = now, True, None

    def tick(self, now: float, *, running: bool) -> None:
        if running:
            self._running_seconds += now - self._clock
        self._clock = now

    def hear(self, member: Member, beat: protocol.Progress, now: float) -> bool:
        """Returns whether the job got further than ever."""
        moved = member.progress is None or member.progress.step != beat.step
        member.progress = beat
        if moved or beat.excused:
            self.moved_at = now
        stepped_here = beat.phase is not Phase.START
        if beat.step_seconds <= 0 or (beat.step < self.step and not (self._may_go_back and stepped_here)):
            return False
        self._may_go_back &= not stepped_here
        self.step, self._loss, self.step_seconds = beat.step, beat.loss, beat.step_seconds
        self._samples_per_second = beat.step_samples / beat.step_seconds
        # Steps from before the first heartbeat, as in a checkpoint, took no time that was counted here.
        new_steps = 1 if self._furthest is None else beat.step - self._furthest
        if new_steps <= 0:
            return False
        self._furthest = beat.step
        self._useful_seconds += new_steps * beat.step_seconds
        return True

    def summary(self) -> Progress | None:
        if not self.step:
            return None
        return Progress(
            step=self.step,
            loss=None if self._loss is None else float(f"{self._loss:.6g}"),
            samples_per_second=float(f"{self._samples_per_second:.4g}"),
            goodput=round(min(self._useful_seconds / max(self._running_seconds, 1e-3), 1), 4),
            running_seconds=round(self._running_seconds, 1),
            checkpoint_step=self.checkpoint_step,
        )

    def is_hung(self, limit: float, now: float) -> bool:
        return now - self.moved_at > max(limit, _HUNG_AFTER_STEPS * self.step_seconds)

    def straggler(self, trainers: Sequence[Member], limit: float, now: float) -> tuple[Member, int, float] | None:
        """The worker and local rank that have long been much slower than most, and by what factor."""
        beats = [(member, member.progress) for member in trainers if member.progress and member.progress.busy_seconds]
        if not beats:
            return None
        usual = median_low(beat.usual_busy_seconds for _, beat in beats)
        member, beat = max(beats, key=lambda pair: pair[1].busy_seconds)
        costly = beat.busy_seconds - usual > _SLOW_SHARE_OF_STEP * beat.step_seconds
        if not (costly and beat.busy_seconds > _SLOW_RATIO * usual > 0):
            self._slowest = None
            return None
        if not self._slowest or self._slowest[:2] != (member, beat.busiest_rank):
            self._slowest = member, beat.busiest_rank, now, beat.step
        _, local_rank, since, since_step = self._slowest
        lasting = now - since >= limit and beat.step - since_step >= _SLOW_FOR_STEPS
        return (member, local_rank, beat.busy_seconds / usual) if lasting else None


def laggard(trainers: Sequence[Member]) -> tuple[Member, int] | None:
    """The worker and local rank that the others wait for. None if all are waiting."""
    beats = [(member, member.progress) for member in trainers if member.progress]
    if not beats:
        return None
    member, beat = min(beats, key=lambda pair: (pair[1].phase is Phase.WAIT, pair[1].step))
    return None if beat.phase is Phase.WAIT else (member, beat.local_rank)
