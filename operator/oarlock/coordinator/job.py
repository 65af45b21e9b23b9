"""One job's workers, generation and failures. Time is passed in, and orders come out of `steering.decide`."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from oarlock.api.training_status import Cause, Failure, Membership, Publication, TrainingJobStatus
from oarlock.coordinator import liveness
from oarlock.coordinator.failures import FailureLedger, Outcome, classify, nodes_to_avoid
from oarlock.coordinator.member import Contact, Member, Order
from oarlock.coordinator.policy import Departure, Policy, Seat, Timing
from oarlock.coordinator.progress import Tracker
from oarlock_workers.agent import protocol
from oarlock_workers.agent.protocol import MAX_MESSAGE_CHARACTERS, Notice, Trouble, WorkerState


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


class Job:
    def __init__(self, policy: Policy, timing: Timing, known: TrainingJobStatus, now: float) -> None:
        membership = known.membership or Membership()
        self.policy = policy
        self.timing = timing
        self.members: dict[str, Member] = {}  # in the order in which they should be ranked
        self.fenced = set(membership.fenced)  # their pods are to be deleted
        self.lost: set[str] = set()  # those of the fenced that stopped answering
        self.generation = membership.generation
        self.trainers = {name: position for position, name in enumerate(membership.pods)}
        self.done: set[str] = set()  # trainers that finished and then went
        self.ending: Notice | None = Notice.ABORT if membership.ended else None
        self.began_at = self.ending_since = now
        self.library, self.saves = membership.library, membership.saves
        self.ledger = FailureLedger(known.failures, known.restarts)
        self.tracker = Tracker(known.progress, now)
        self.unexplained: tuple[Failure, float] | None = None
        self.gathering_since: float | None = None
        self.slow_worker = known.slow_worker
        self.published: Publication | None = known.published
        self.outcome: Outcome | None = None
        self.orders: list[Order] = []
        self.events: list[Event] = []
        self.secret = secrets.token_hex(32)  # for workers that are launched together to know each other by

    @property
    def workers(self) -> int:
        return 0 if self.ending is Notice.ABORT or self.outcome else len(self.trainers)

    def record(self) -> dict[str, Any]:
        """The fields of the status that are the coordinator's."""
        membership = Membership(
            generation=self.generation,
            pods=[*self.trainers],
            ended=self.ending is Notice.ABORT,
            library=self.library,
            saves=self.saves,
            fenced=sorted(self.fenced),
        )
        return {
            "membership": membership,
            "workers": self.workers,
            "restarts": self.ledger.restarts,
            "failures": self.ledger.history,
            "progress": self.tracker.summary(),
            "published": self.published,
            "slow_worker": self.slow_worker,
        }

    def seat(self, seats: Sequence[Seat], now: float) -> None:
        """Sets the workers. One that is missing is taken to have been deleted."""
        names = {seat.name for seat in seats}
        for name in sorted((self.members.keys() | self.trainers.keys()) - names - self.fenced - self.done):
            self.lose(name, "Preemption", "Deleted", "The pod was deleted", now)
        # A new operator has no members yet, although the trainers are still there.
        if not self.members and self.ending is Notice.ABORT and names.isdisjoint(self.trainers.keys() - self.fenced):
            self.trainers, self.library, self.saves = {}, False, False
        self.fenced &= names | self.trainers.keys()
        self.lost &= names
        before, self.members = self.members, {}
        for seat in seats:
            if seat.name in self.fenced:
                continue
            member = before.get(seat.name)
            if member is None:
                member = Member(seat.name, seat.node, now, blamable=not (seat.name in self.trainers and self.ending))
            member.node, member.node_ready = seat.node, seat.node_ready
            if seat.departure:
                self.dismiss(member, seat.departure, now)
            self.members[seat.name] = member

    def dismiss(self, member: Member, departure: Departure, now: float) -> None:
        """Gives a worker notice. It goes once it has handed over or saved its state, or at the deadline."""
        deadline = departure.deadline or now + self.policy.notice_seconds
        first = member.departure or departure
        member.departure = first._replace(deadline=min(deadline, first.deadline or deadline))

    def connect(self, name: str, contact: Contact, now: float) -> None:
        member = self.members[name]
        member.contact, member.connected, member.heard = contact, True, now
        member.orders, member.notice = 0, None
        member.current = member.stopping = member.exiting = False
        member.probers, member.probe_at = set(), 0

    def disconnect(self, name: str) -> None:
        if member := self.members.get(name):
            member.connected = member.current = False

    def hear_state(self, name: str, state: WorkerState, orders: int, now: float) -> None:
        member = self.members.get(name)
        if member is None or orders < member.orders:
            return
        involved = bool(member.state.stepping) or self.trains(member)
        member.state, member.current, member.heard = state, True, now
        if state.library:
            self.library, self.saves = True, state.saves
        if state.terminating:
            self.dismiss(member, Departure("Deleted", "The pod is being deleted"), now)
        if name in self.trainers and state.generation < self.generation:
            self.end(Notice.ABORT, now)  # the announcement was lost with a connection
        if state.failure and state.failure.serial != member.judged:
            member.judged = state.failure.serial
            self._judge(member, state.failure, now, involved=involved)
        elif (
            self.trains(member)
            and not (state.failure or self.ending)
            and state.alive + state.finished < member.processes
        ):
            self.end(Notice.ABORT, now)  # an earlier operator had them stopped

    def trains(self, member: Member) -> bool:
        return member.name in self.trainers and not member.newcomer

    def hear_beat(self, name: str, progress: protocol.Progress | None, now: float) -> None:
        if member := self.members.get(name):
            member.heard = now
            if progress and name in self.trainers and self.tracker.hear(member, progress, now):
                self.ledger.streak = 0

    def hear_probe(self, prober: str, name: str, alive: bool, now: float) -> None:
        member = self.members.get(name)
        if member and liveness.is_dead(member, prober, alive, self.timing, now):
            self.lose(name, "Infrastructure", "WorkerLost", "Neither the operator nor other workers can reach it", now)

    def lose(self, name: str, cause: Cause, reason: str, message: str, now: float, code: int | None = None) -> None:
        """The worker is gone, or to be treated so."""
        member = self.members.get(name)
        if member and member.departure:
            cause, reason, message = "Preemption", member.departure.reason, member.departure.message
        failure = self.describe(member, 0, cause, reason, message, now).model_copy(
            update={"pod": name, "exit_code": code}
        )
        if name in self.fenced:
            self.outcome = self.outcome or self.ledger.amend(failure, self.policy, now)
            return
        self.fence(name)
        if cause == "Infrastructure":
            self.lost.add(name)
        training = name in self.trainers and not (member and member.newcomer)
        if training and member and member.finished and self.ending is not Notice.ABORT:
            self.done.add(name)
        elif training or (member and member.state.stepping):
            if member and member.departure and not member.departure.disruptive:
                self.excuse_all()
            elif member.blamable if member else self.ending is not Notice.ABORT:
                self.blame(failure, now)
            self.end(Notice.ABORT, now)
        elif member and member.blamable and cause != "Preemption":
            self.blame(failure, now, among_newcomers=True)

    def fence(self, name: str) -> None:
        member = self.members.pop(name, None)
        self.fenced.add(name)
        if member and member.connected:
            code = 0 if member.departure else 1
            self.order(member, "exit", code=code, grace=0, why="This worker is no longer part of the job")

    def _judge(self, member: Member, reported: protocol.Failure, now: float, *, involved: bool) -> None:
        cause, reason = classify(reported)
        failure = self.describe(member, reported.local_rank, cause, reason, reported.message, now)
        failure = failure.model_copy(update={"exit_code": reported.exit_code})
        in_company = involved and len(self.trainers) * member.processes > 1
        if reported.trouble is Trouble.FATAL:
            self.blame(failure, now, fatal=True)
        elif reason == "CommunicationError" and in_company:
            if member.blamable and not self.unexplained:
                self.unexplained = failure, now
            if self.library:
                self.end(Notice.ABORT, now)
            return
        elif member.departure and not self.library:
            return  # it was told to stop
        elif member.blamable:
            self.blame(failure, now, among_newcomers=not involved)
            self._retire_bad_node(member, failure)
        if involved:
            self.end(Notice.ABORT, now)

    def _retire_bad_node(self, member: Member, failure: Failure) -> None:
        # A lone worker's other processes may hold the only copy of the state.
        alone = self.library and len(self.trainers) == 1
        if failure.cause == "Infrastructure" and member.node in nodes_to_avoid(self.ledger.history) and not alone:
            self.events.append(Event("NodeAvoided", f"Node {member.node} keeps failing: replacing {member.name}", True))
            self.fence(member.name)

    def describe(
        self, member: Member | None, local_rank: int, cause: Cause, reason: str, message: str, now: float
    ) -> Failure:
        return Failure(
            time=datetime.fromtimestamp(int(now), UTC),
            cause=cause,
            reason=reason,
            rank=self.rank_of(member, local_rank) if member else None,
            pod=member.name if member else None,
            node=member.node if member else None,
            message=message[-MAX_MESSAGE_CHARACTERS:],
        )

    def rank_of(self, member: Member, local_rank: int) -> int | None:
        position = self.trainers.get(member.name)
        return None if position is None or member.newcomer else position * member.processes + local_rank

    def blame(self, failure: Failure, now: float, *, fatal: bool = False, among_newcomers: bool = False) -> None:
        """Records the first failure of an incident. Until they start afresh, the others' are its consequences."""
        if self.outcome:
            return
        if among_newcomers:
            for member in self.members.values():
                member.blamable &= self.trains(member)
        else:
            self.excuse_all()
        self.outcome = self.ledger.charge(failure, self.policy, now, fatal=fatal)
        if not self.outcome:
            self.events.append(Event(failure.reason, failure.summary(), failure.cause != "Preemption"))

    def excuse_all(self) -> None:
        self.unexplained = None
        for member in self.members.values():
            member.blamable &= not (self.trains(member) or member.state.stepping)

    def end(self, notice: Notice, now: float) -> None:
        """A notice only ever gives way to a graver one."""
        gravity = [None, *Notice]
        if gravity.index(notice) > gravity.index(self.ending):
            self.ending, self.ending_since, self.gathering_since = notice, now, None

    def begin(self, trainers: Sequence[Member], leavers: Sequence[Member], now: float) -> None:
        if self.trainers and len(trainers) != len(self.trainers):
            self.events.append(Event("Resized", f"From {len(self.trainers)} to {len(trainers)} workers"))
        self.generation += 1
        self.trainers = {member.name: position for position, member in enumerate(trainers)}
        self.ending = self.gathering_since = self.slow_worker = None
        self.done = set()
        self.began_at = now
        self.tracker.begin(now)
        for member in (*trainers, *leavers):
            member.newcomer = member.stopping = False
            member.blamable, member.notice, member.progress = True, None, None

    def order(self, member: Member, kind: str, **fields: Any) -> None:
        member.orders += 1
        member.current = False
        self.orders.append(Order(member.name, kind, fields))
