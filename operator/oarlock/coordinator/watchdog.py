"""Deadlines: finds workers that are dead, hung, slow or late, so that no wait lasts for ever."""

from oarlock.coordinator import liveness
from oarlock.coordinator.job import Event, Job
from oarlock.coordinator.member import Member, Order
from oarlock.coordinator.policy import Departure
from oarlock.coordinator.progress import laggard
from oarlock_workers.agent.protocol import Notice, Phase

_STEPS_TO_RECOVER = 3


def check(job: Job, now: float) -> None:
    for finding in [*liveness.suspect(job.members.values(), job.timing, now)]:
        if isinstance(finding, Order):
            job.orders.append(finding)
        else:
            job.lose(finding.name, "Infrastructure", "NodeLost", "Its node is not ready and it doesn't answer", now)
    for member in [*job.members.values()]:
        if member.departure and now >= (member.departure.deadline or now):
            job.lose(member.name, "Preemption", member.departure.reason, member.departure.message, now)
    if job.ending:
        _enforce_ending(job, now)
    elif now - job.began_at > job.timing.healthy:
        job.ledger.streak = 0
    trainers = [member for member in job.members.values() if member.name in job.trainers and member.state.stepping]
    if trainers and job.ending is not Notice.ABORT:
        _find_hang(job, trainers, now)
        _find_straggler(job, trainers, now)


def _enforce_ending(job: Job, now: float) -> None:
    """Behind recovery within the process stands a restart of the process, and behind that a new pod."""
    overdue = now - job.ending_since - job.policy.recovery_seconds - _STEPS_TO_RECOVER * job.tracker.step_seconds
    if overdue < 0:
        return
    for member in [*job.members.values()]:
        if member.name in job.trainers and now - member.heard > job.policy.recovery_seconds + job.timing.silence:
            job.lose(member.name, "Infrastructure", "WorkerLost", "It is out of reach and holds up the others", now)
        elif job.ending is Notice.ABORT and member.current and member.state.stepping and not member.stopping:
            if member.progress and member.progress.phase is Phase.PAUSE and overdue < job.policy.hang_seconds:
                continue
            message = f"It did not leave the aborted generation within {job.policy.recovery_seconds:g} s"
            failure = job.describe(
                member, member.progress.local_rank if member.progress else 0, "Infrastructure", "Hung", message, now
            )
            if member.blamable:
                job.blame(failure, now)
            else:
                job.events.append(Event("Hung", failure.summary(), True))
            member.stopping = True
            job.order(member, "stop", grace=0, which="stepping")


def _find_hang(job: Job, trainers: list[Member], now: float) -> None:
    silent = [member for member in trainers if liveness.is_silent(member, job.timing, now)]
    if len(silent) == len(trainers):
        job.tracker.moved_at = now  # nothing is known, and they may well be stepping
    if not job.tracker.is_hung(job.policy.hang_seconds, now):
        return
    stalled = f"No step has ended for {now - job.tracker.moved_at:.0f} s"
    if silent:
        job.lose(silent[0].name, "Infrastructure", "WorkerLost", f"{stalled}, and it doesn't answer", now)
    elif culprit := laggard(trainers):
        member, local_rank = culprit
        job.blame(
            job.describe(member, local_rank, "Infrastructure", "Hung", f"{stalled}; the others wait for it", now), now
        )
        job.order(member, "stop", grace=0, which=local_rank)
    else:
        # Whoever then fails to leave the generation is the one.
        job.unexplained = job.describe(None, 0, "Infrastructure", "Hung", f"{stalled}; all ranks wait", now), now
    job.end(Notice.ABORT, now)


def _find_straggler(job: Job, trainers: list[Member], now: float) -> None:
    found = job.tracker.straggler(trainers, job.timing.slow, now)
    if not found:
        job.slow_worker = None
        return
    member, local_rank, factor = found
    who = f"Rank {job.rank_of(member, local_rank)} (pod {member.name} on node {member.node})"
    if job.slow_worker != who:
        job.slow_worker = who
        message = f"takes {factor:.1f} times as long as the others for its share of a step"
        job.events.append(Event("SlowRank", f"{who} {message}", True))
        if job.policy.replace_slow and len(trainers) > 1:
            job.dismiss(member, Departure("Slow", f"It {message}"), now)
