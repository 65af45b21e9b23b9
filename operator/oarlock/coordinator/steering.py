"""From what is known of a job to orders for its workers.

A generation ends before the next begins, and the next is announced only once every worker of the old one has left it
or been fenced. So two are never live. An unchanged script leaves by being stopped, and one on the library by `join`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.coordinator import liveness, watchdog
from oarlock.coordinator.failures import DEADLINE_EXCEEDED, Outcome
from oarlock.coordinator.job import Job
from oarlock.coordinator.member import Member, Order
from oarlock_workers.agent.protocol import Notice

_STOP_GRACE_SECONDS = 10


def decide(job: Job, now: float) -> list[Order]:
    """Call it after each change, and regularly. A new generation or outcome must be stored before orders go out."""
    job.tracker.tick(now, running=bool(job.members) and job.generation > 0)
    if not job.outcome:
        watchdog.check(job, now)
        _check_success(job)
    if job.outcome:
        _wind_up(job, job.outcome)
    else:
        (_steer_library if job.library else _steer_unchanged)(job, now)
        _release_leavers(job)
    orders, job.orders = job.orders, []
    return orders


def _check_success(job: Job) -> None:
    deciding = [*job.trainers][:1] if job.policy.first_worker_decides else job.trainers
    finished = (name in job.done or (name in job.members and job.members[name].finished) for name in deciding)
    if job.ending is not Notice.ABORT and all(finished):
        job.outcome = Outcome(True, "Completed", f"Training ended with {len(job.trainers)} workers")


def _wind_up(job: Job, outcome: Outcome) -> None:
    """A job that only ran out of time gets notice, so that another can go on from its checkpoint."""
    in_order = outcome.reason == DEADLINE_EXCEEDED
    grace = job.policy.notice_seconds if in_order else _STOP_GRACE_SECONDS
    why = "The job succeeded" if outcome.succeeded else f"The job failed: {outcome.message}"
    for member in job.members.values():
        if in_order and member.state.stepping:
            _notify(job, member, Notice.STOP)
        elif member.current and not member.exiting:
            member.exiting = True
            job.order(member, "exit", code=0 if outcome.succeeded else 1, grace=grace, why=why)


def _notify(job: Job, member: Member, notice: Notice) -> None:
    if member.notice is not notice and member.connected:
        member.notice = notice
        job.order(member, "notice", notice=notice)


def _steer_unchanged(job: Job, now: float) -> None:
    if job.ending:
        job.unexplained = None
    all_gone = all(member.idle for member in job.members.values() if member.name in job.trainers)
    if job.unexplained and (all_gone or now - job.unexplained[1] >= job.timing.blame):
        job.blame(job.unexplained[0], now)
        job.end(Notice.ABORT, now)
    if not job.ending and _should_change(job, [m for m in _staying(job) if m.name in job.trainers or m.idle], now):
        _note_departures(job, now)
        job.end(Notice.STOP, now)
    if not job.ending or job.outcome:
        return
    grace = job.policy.notice_seconds
    if job.ending is Notice.ABORT:
        grace = min(grace, _STOP_GRACE_SECONDS)
    for member in job.members.values():
        if member.current and member.state.alive and not member.stopping:
            member.stopping, member.blamable = True, False
            job.order(member, "stop", grace=grace, which="all")
    if not all_gone:
        return
    job.end(Notice.ABORT, now)
    ready = [member for member in _staying(job) if member.idle]
    if now >= job.ledger.launch_after and (chosen := _choose(job, ready)) and _gathered(job, chosen, now):
        job.begin(chosen, (), now)
        for position, member in enumerate(chosen):
            _launch(job, member, job.generation, position, chosen)


def _steer_library(job: Job, now: float) -> None:
    staying = _staying(job)
    if not job.ending and _should_change(job, [m for m in staying if m.name in job.trainers or m.joined], now):
        carries_on = job.policy.size_for(sum(member.name in job.trainers or member.joined for member in staying))
        _note_departures(job, now)
        job.end(Notice.CHANGE if carries_on else Notice.STOP, now)
    if job.ending is Notice.CHANGE and not job.policy.size_for(len(staying)):
        job.end(Notice.STOP, now)
    for member in job.members.values():
        if job.ending and member.state.stepping:
            _notify(job, member, job.ending)
    in_old = any(
        member.state.stepping or (member.name in job.trainers and member.contact is None)
        for member in job.members.values()
    )
    if not in_old:
        _form(job, [member for member in staying if member.joined], now)
    _start_newcomers(job, staying, now)


def _form(job: Job, ready: Sequence[Member], now: float) -> None:
    old = [member for member in job.members.values() if member.name in job.trainers]
    # A worker that is out of touch may well come back, or else the watchdog gives up on it.
    if not all(member.current for member in old if not member.newcomer):
        return
    chosen = _choose(job, ready)
    if not job.ending and not all(member.joined or member.finished for member in old):
        return  # the first processes are still starting
    if not chosen:
        job.end(Notice.ABORT, now)
        return
    if not any(member.joined and not member.newcomer for member in old):
        # With no whole survivor, the state may live on in a worker that restarts only some of its processes.
        restarting = any(member.state.joined and not member.joined and not member.departure for member in old)
        if restarting or not _gathered(job, chosen, now):
            return
    if job.unexplained:
        job.blame(job.unexplained[0], now)
        if job.outcome:
            return
    names = {member.name for member in chosen}
    everyone = [*chosen, *(member for member in old if member.joined and member.name not in names)]
    job.begin(chosen, everyone[len(chosen) :], now)
    numbers: dict[str, int] = {}
    shared = {
        "number": job.generation,
        "workers": len(chosen),
        "nodes": [numbers.setdefault(member.node, len(numbers)) for member in everyone],
        "trained_steps": job.tracker.step,
    }
    host, port = _address(chosen[0])
    for position, member in enumerate(everyone):
        job.order(member, "generation", worker=position, store_host=host, store_port=port, **shared)
        member.state = replace(member.state, joined=0, stepping=member.processes)


def _start_newcomers(job: Job, staying: Sequence[Member], now: float) -> None:
    """They warm up outside any generation, with a provisional rank, while the others step."""
    over = job.ending is Notice.ABORT
    whole = sum(job.trains(member) and member.state.alive == member.processes for member in staying)
    if job.policy.size_for(whole) and now < max(job.ending_since, job.began_at) + job.timing.settle:
        return
    for position, member in enumerate(staying):
        gone = member.processes - member.state.alive - (0 if over else member.state.finished)
        if member.current and gone and not member.state.stepping and now >= job.ledger.launch_after:
            member.newcomer = member.blamable = True
            member.stopping = False
            _launch(job, member, 0, position, staying)


def _launch(job: Job, member: Member, generation: int, position: int, together: Sequence[Member]) -> None:
    host, port = _address(together[0] if generation else member)
    restarts = job.ledger.restarts
    fields: dict[str, Any] = {"generation": generation, "worker": position, "workers": len(together)}
    fields |= {"secret": job.secret, "restarts": restarts.user + restarts.infrastructure + restarts.preemption}
    job.order(member, "launch", host=host, port=port, max_restarts=job.policy.max_restarts, **fields)
    member.state = replace(member.state, finished=0, alive=member.processes)


def _address(member: Member) -> tuple[str, int]:
    assert member.contact
    return member.contact.host, member.state.port


def _staying(job: Job) -> list[Member]:
    return [member for member in job.members.values() if not member.departure]


def _choose(job: Job, ready: Sequence[Member]) -> list[Member]:
    """As many as are allowed, those that already train first."""
    by_merit = sorted(ready, key=lambda member: (member.name not in job.trainers, member.newcomer))
    chosen = set(by_merit[: job.policy.size_for(len(ready))])
    return [member for member in ready if member in chosen]


def _gathered(job: Job, chosen: Sequence[Member], now: float) -> bool:
    """Every change of size costs a pause, so workers that are on their way get some time to be included."""
    if len(chosen) >= job.policy.size_for(len(_staying(job))):
        return True
    if job.gathering_since is None:
        job.gathering_since = now
    return now - job.gathering_since >= job.timing.gather


def _should_change(job: Job, ready: Sequence[Member], now: float) -> bool:
    chosen = _choose(job, ready)
    kept = sum(member.name in job.trainers for member in chosen)
    if job.done or any(member.finished for member in job.members.values() if member.name in job.trainers):
        return False  # training is ending
    if not chosen and sum(member.name in job.trainers for member in ready) == len(job.trainers):
        return False  # the minimum was raised, and the workers to meet it are yet to come
    if kept < len(job.trainers):
        return True
    if len(chosen) == kept:
        job.gathering_since = None
        return False
    present = not any(liveness.is_silent(member, job.timing, now) for member in chosen)
    return present and _gathered(job, chosen, now)


def _note_departures(job: Job, now: float) -> None:
    """However many workers go, it is one preemption."""
    noted = False
    for member in job.members.values():
        if member.name in job.trainers and (departure := member.departure) and departure.disruptive:
            member.departure = departure._replace(disruptive=False)
            if not noted:
                noted = True
                failure = job.describe(member, 0, "Preemption", departure.reason, departure.message, now)
                job.blame(failure, now, among_newcomers=True)


def _release_leavers(job: Job) -> None:
    leavers = [member for member in job.members.values() if member.departure]
    if not leavers:
        return
    # In the library, a trainer's state is needed until it is handed over, unless no generation can form to take it.
    no_taker = job.ending is Notice.ABORT and not any(member.state.stepping for member in job.members.values())
    for member in leavers:
        if member.name not in job.trainers:
            free = not member.state.stepping
        else:
            free = member.current and (no_taker if job.library else bool(job.ending) and member.idle)
        if free:
            job.fence(member.name)
