"""Agents with no processes behind them, and a job of them in virtual time."""

import itertools
from collections import deque
from dataclasses import dataclass, field, replace

from oarlock.api.training_status import TrainingJobStatus
from oarlock.coordinator.job import Job
from oarlock.coordinator.member import Contact
from oarlock.coordinator.policy import Departure, Policy, Seat, Timing
from oarlock.coordinator.steering import decide
from oarlock_workers.agent.protocol import Failure, Phase, Progress, Trouble, WorkerState

_ports = itertools.cycle(range(1024, 65536))


@dataclass
class SimulatedAgent:
    """One process, which leaves its generation as soon as it has notice."""

    library: bool
    state: WorkerState = field(default_factory=lambda: WorkerState(port=next(_ports)))
    orders: int = 0
    failures: int = 0
    exited: bool = False
    deaf: bool = False

    def obey(self, kind, fields):
        self.orders += 1
        if kind == "launch":
            generation = fields["generation"] or self.state.generation
            self.state = WorkerState(generation, alive=1, port=next(_ports), library=self.state.library)
        elif kind == "generation":
            self.state = replace(self.state, generation=fields["number"], joined=0, stepping=self.state.alive)
            if fields["worker"] >= fields["workers"]:
                self.join()
        elif kind == "notice" and self.state.stepping and not self.deaf:
            self.join()
        elif kind in ("stop", "exit"):
            self.state = replace(self.state, alive=0, joined=0, stepping=0)
            self.exited, self.deaf = self.exited or kind == "exit", False

    def warm_up(self):
        if self.library and self.state.alive and not self.state.stepping and not self.state.joined:
            self.join()

    def join(self):
        self.state = replace(self.state, library=True, joined=self.state.alive, stepping=0, port=next(_ports))

    def crash(self, code, message="", trouble=Trouble.EXIT):
        if self.state.alive:
            self.failures += 1
            failure = Failure(trouble, 0, message, code, serial=self.failures)
            self.state = replace(self.state, alive=0, joined=0, stepping=0, failure=failure)

    def progress(self, step, phase=Phase.WAIT, busy=0.5, seconds=1.0):
        excused = phase in (Phase.START, Phase.PAUSE)
        return Progress(step, 0, phase, excused, 0.5, seconds, 8, busy, busy, 0)


class SimulatedJob:
    def __init__(self, low, high=None, *, library=False, **policy):
        self.policy, self.library, self.size = Policy(low, high or low, **policy), library, high or low
        self.now, self.step = 1e9, 0
        self.agents, self.seats, self.inboxes = {}, {}, {}
        self.dead, self.cut_off = set(), set()
        self.reports = {}  # what a worker's heartbeat says, where it differs from the others'
        self.stepping = True
        self.announced = []
        self._names = (f"worker-{serial}" for serial in itertools.count())
        self._stored = TrainingJobStatus()
        self.restart_operator()

    @property
    def trainers(self):
        return [] if self.job.ending else [*self.job.trainers]

    @property
    def failures(self):
        return [(each.cause, each.reason, each.rank) for each in self.job.ledger.history]

    def restart_operator(self):
        self.job, self.inboxes = Job(self.policy, Timing(), self._stored, self.now), {}

    def give_notice(self, name):
        self.seats[name] = self.seats[name]._replace(departure=Departure("Preempted", "Its GPUs are needed"))

    def drop_connection(self, name):
        self.inboxes.pop(name, None)
        self.job.disconnect(name)

    def kill(self, name):
        self.dead.add(name)
        self.drop_connection(name)

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.step += self.stepping
            for _ in range(4):
                self.turn()
            for name in self.inboxes:
                agent = self.agents[name]
                progress = agent.progress(**{"step": self.step} | self.reports.get(name, {}))
                self.job.hear_beat(name, progress if agent.state.stepping else None, self.now)
            self._stored = TrainingJobStatus(**self.job.record())
        return self

    def turn(self):
        """One exchange of messages. Orders arrive in the next."""
        self._tend_pods()
        for name, agent in self.agents.items():
            if name in self.job.members and name not in self.dead | self.cut_off:
                self._exchange(name, agent)
        generation = self.job.generation
        orders = decide(self.job, self.now)
        if self.job.generation != generation:
            self._stored = TrainingJobStatus(**self.job.record())
            self._check_announcement()
        for order in orders:
            if order.worker in self.inboxes:
                self.inboxes[order.worker].append(order)

    def _tend_pods(self):
        for name in self.job.fenced & self.seats.keys():
            del self.seats[name], self.agents[name]
            self.inboxes.pop(name, None)
        for _ in range(self.size - sum(not seat.departure for seat in self.seats.values())):
            name = next(self._names)
            self.seats[name], self.agents[name] = Seat(name, f"node-{name}"), SimulatedAgent(self.library)
        self.job.seat([*self.seats.values()], self.now)

    def _exchange(self, name, agent):
        if name not in self.inboxes:
            self.inboxes[name], agent.orders = deque(), 0
            self.job.connect(name, Contact(name, 1, 1), self.now)
        agent.warm_up()
        while self.inboxes[name]:
            _, kind, fields = self.inboxes[name].popleft()
            if kind == "probe":
                self.job.hear_probe(name, fields["worker"], fields["worker"] not in self.dead, self.now)
            else:
                agent.obey(kind, fields)
        self.job.hear_state(name, agent.state, agent.orders, self.now)

    def _check_announcement(self):
        assert self.job.generation > max(self.announced, default=0), "a number was used twice"
        self.announced.append(self.job.generation)
        assert self.policy.size_for(len(self.job.trainers)) == len(self.job.trainers)
        for name in self.job.members.keys() - self.dead:
            state = self.agents[name].state
            assert not (state.stepping if self.library else state.alive), f"{name} is still in an older generation"
