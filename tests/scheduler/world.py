"""A small cluster that keeps its own books, carries out the scheduler's decisions and checks each one naively."""

import dataclasses
import math
from collections import Counter

from oarlock.scheduler import (
    Action,
    Cause,
    Gang,
    Node,
    Part,
    Place,
    Pod,
    Policy,
    Purpose,
    Queue,
    Shape,
    Snapshot,
    Vacate,
    cycle,
    explain,
    selects,
)
from oarlock.scheduler.model import Rules

GPU = "nvidia.com/gpu"
RACK, ZONE = "rack", "zone"
HOUR = 3600


def node(name, gpus=8, model="", taints=(), cpu=64, **labels):
    labels = {"kubernetes.io/hostname": name, **labels}
    return Node(name, {GPU: gpus, "cpu": cpu * 1000, "pods": 110}, labels, taints, model)


def requests(gpus, cpu=1):
    return tuple(entry for entry in (("cpu", cpu * 1000), (GPU, gpus), ("pods", 1)) if entry[1])


def part(pods=1, gpus=8, name="workers", up_to=0, step=1, cpu=1, rules=None, labels=None, **shape):
    return Part(name, Shape(requests(gpus, cpu), rules or Rules(), **shape), pods, up_to, step, labels or {})


def queue(name, guaranteed=0, borrow=None, **more):
    return Queue(name, {GPU: guaranteed} if guaranteed else {}, {} if borrow is None else {GPU: borrow}, **more)


def eligible(shape, node):
    barred = [taint for taint in node.taints if taint.effect != "PreferNoSchedule"]
    return all(any(term and selects(term, node.labels) for term in terms) for terms in shape.rules.required) and all(
        any(toleration.tolerates(taint) for toleration in shape.rules.tolerations) for taint in barred
    )


class World:
    def __init__(self, nodes=(), queues=(), **policy):
        self.policy = Policy(**policy)
        self.snapshot = Snapshot(self.policy)
        self.now, self.wake_at = 0.0, None
        self.nodes, self.pods, self.gangs, self.queues, self.budgets = {}, {}, {}, {}, {}
        self.started, self.reasons, self.log = {}, {}, []
        self.serial = 0
        for each in [node(f"n{number}") for number in range(nodes)] if isinstance(nodes, int) else nodes:
            self.put_node(each)
        for each in queues:
            self.put_queue(each)

    def put_node(self, node):
        self.nodes[node.name] = node
        self.snapshot.put_node(node)

    def remove_node(self, name):
        del self.nodes[name]
        self.snapshot.remove_node(name)

    def put_queue(self, queue):
        self.queues[queue.name] = queue
        self.snapshot.put_queue(queue)

    def remove_queue(self, name):
        del self.queues[name]
        self.snapshot.remove_queue(name)

    def put_budget(self, budget):
        self.budgets[budget.key] = budget
        self.snapshot.put_budget(budget)

    def submit(self, key, pods=1, gpus=8, *, parts=None, on=(), up_to=0, step=1, **more):
        """With `on`, the gang is found running on those nodes, and has been for an hour unless told otherwise."""
        parts = parts or (part(pods, gpus, up_to=up_to, step=step),)
        if on:
            self.started[key] = more.setdefault("started_at", self.now - HOUR)
        arrival = more.get("started_at", self.now) - more.get("service", 0)
        self.put_gang(Gang(key, tuple(parts), **{"arrival": arrival, **more}))
        for name in on:
            self.occupy(Pod(name, parts[0].shape.requests, key, parts[0].name))

    def put_gang(self, gang):
        self.gangs[gang.key] = gang
        self.snapshot.put_gang(gang)

    def foreign(self, name, gpus, cpu=1):
        return self.occupy(Pod(name, requests(gpus, cpu)))

    def occupy(self, pod, key=None):
        self.serial += 1
        key = key or f"pod-{self.serial}"
        self.pods[key] = pod
        self.snapshot.occupy(key, pod)
        return key

    def release(self, *keys):
        for key in keys:
            del self.pods[key]
            self.snapshot.release(key)

    def terminate(self, key, grace=30):
        self.occupy(self.pods[key]._replace(leaves_by=self.now + grace), key)

    def finish(self, gang, slowly=False):
        del self.gangs[gang]
        self.snapshot.remove_gang(gang)
        self.reasons.pop(gang, None)
        for key in self.members(gang):
            self.terminate(key) if slowly else self.release(key)

    def leaving(self):
        return [key for key, pod in self.pods.items() if pod.leaves_by is not None]

    def members(self, gang, part=None):
        pods = self.pods.items()
        return [key for key, pod in pods if pod.gang == gang and pod.leaves_by is None and part in (None, pod.part)]

    def where(self, gang, part=None):
        return [self.pods[key].node for key in self.members(gang, part)]

    def size(self, gang):
        return len(self.members(gang))

    def running(self):
        return {gang for gang in self.gangs if self.members(gang)}

    def vacated(self):
        return [(made.gang, made.action) for made in self.log if isinstance(made, Vacate)]

    def explain(self, gang):
        return explain(self.snapshot, gang, self.now)

    def restart(self):
        """A new snapshot from only what the operator stores, with pods seen before their nodes and gangs."""
        old, self.snapshot, self.reasons = self.snapshot, Snapshot(self.policy), {}
        for key, pod in self.pods.items():
            self.snapshot.occupy(key, pod)
        for key, gang in self.gangs.items():
            self.snapshot.put_gang(dataclasses.replace(gang, **old.progress(key)._asdict()))
        for name, each in self.queues.items():
            self.snapshot.put_queue(each, old.usage(name, self.now))
        for each in self.nodes.values():
            self.snapshot.put_node(each)
        for each in self.budgets.values():
            self.snapshot.put_budget(each)

    def run(self):
        """Cycles until there is nothing more to do at this moment, and returns the decisions."""
        made = []
        for _ in range(20):
            outcome = cycle(self.snapshot, self.now)
            for decision in outcome.decisions:
                self._place(decision) if isinstance(decision, Place) else self._vacate(decision)
            made += outcome.decisions
            self.log += outcome.decisions
            self.reasons.update(outcome.reasons)
            self.wake_at = outcome.wake_at
            if self.wake_at is None or self.wake_at > self.now:
                return made
        raise AssertionError("the scheduler never comes to rest")

    def settle(self):
        """As `run`, with every leaving pod going at once."""
        made = self.run()
        for _ in range(50):
            if not self.leaving():
                return made
            self.release(*self.leaving())
            made += self.run()
        raise AssertionError("gangs displace each other without end")

    def wait(self, seconds, exits=True):
        """Lets time pass, with a cycle only when the scheduler asked for one."""
        end, step = self.now + seconds, self.settle if exits else self.run
        made = step()
        while self.wake_at is not None and self.wake_at <= end:
            self.now = self.wake_at
            made += step()
        self.now = end
        return made

    def free(self, name, ignoring=()):
        free = Counter(self.nodes[name].allocatable)
        for key, pod in self.pods.items():
            if pod.node == name and key not in ignoring:
                free.subtract(dict(pod.requests))
        return free

    def gpus_of(self, queue, ignoring=()):
        gangs = {key for key in self.gangs if self.snapshot.queue_of(key) == queue}
        pods = [pod for key, pod in self.pods.items() if pod.gang in gangs and key not in ignoring]
        return sum(dict(pod.requests).get(GPU, 0) for pod in pods)

    def _place(self, decision):
        gang = self.gangs[decision.gang]
        parts = {part.name: part for part in gang.parts}
        assert (decision.purpose is Purpose.START) == (not self.members(gang.key))
        if decision.purpose is Purpose.START:
            self.started[gang.key] = self.now
        for seat in decision.seats:
            shape, target = parts[seat.part].shape, self.nodes[seat.node]
            assert eligible(shape, target) and seat.node not in gang.excluded_nodes
            assert all(self.free(seat.node)[name] >= amount for name, amount in shape.requests), "node overcommitted"
            assert not shape.apart or seat.node not in self.where(gang.key, seat.part)
            self.serial += 1
            self.pods[f"pod-{self.serial}"] = Pod(seat.node, shape.requests, gang.key, seat.part)
            self.snapshot.hand_over(seat.key, f"pod-{self.serial}")
        self.reasons.pop(gang.key, None)
        self._check_whole(gang, {seat.part for seat in decision.seats})
        self._check_together(gang)
        self._check_quota(gang, decision)

    def _check_whole(self, gang, changed):
        for part in gang.parts:
            size = len(self.members(gang.key, part.name))
            assert part.count <= size <= part.most, "partial gang"
            assert part.name not in changed or size % part.multiple_of == 0

    def _check_together(self, gang):
        pods = [self.pods[key] for key in self.members(gang.key) if self.pods[key].node in self.nodes]
        for key in gang.required_topology:
            assert len({self.nodes[pod.node].labels[key] for pod in pods}) == 1, "split across domains"
        for part in gang.parts:
            models = {self.nodes[pod.node].gpu_model for pod in pods if pod.part == part.name}
            if GPU in dict(part.shape.requests):
                assert len(models) <= 1 and models <= set(gang.gpu_models or models), "mixed GPU models"

    def _check_quota(self, gang, decision):
        paying = self.queues.get(self.snapshot.queue_of(gang.key))
        if gang.queue and self.queues and decision.purpose is not Purpose.REPAIR:
            assert paying is self.queues[gang.queue]
        parts = [part for part in gang.parts if part.name in {seat.part for seat in decision.seats}]
        if paying and any(GPU in dict(part.shape.requests) for part in parts):
            assert paying.namespaces is None or gang.namespace in paying.namespaces
            replaced = [key for key in self.leaving() if self.pods[key].gang == gang.key]
            limit = paying.guaranteed.get(GPU, 0) + paying.borrowing_limit.get(GPU, math.inf)
            assert self.gpus_of(paying.name, replaced) <= limit, "quota overcommitted"

    def _vacate(self, decision):
        gang, members = self.gangs[decision.gang], self.members(decision.gang)
        assert decision.pods and len(set(decision.pods)) == len(decision.pods) and set(decision.pods) <= set(members)
        was_whole = all(len(self.members(gang.key, part.name)) >= part.count for part in gang.parts)
        if decision.cause is Cause.BELOW_MINIMUM:
            assert not was_whole
        else:
            self._check_right(gang, self.gangs[decision.beneficiary], decision)
            self._check_budgets(gang, decision)
        changed = {self.pods[key].part for key in decision.pods}
        for key in decision.pods:
            self.pods[key] = self.pods[key]._replace(leaves_by=self.now + gang.notice)
        if decision.action is not Action.SHRINK:
            assert not self.members(gang.key), "partial gang"
        elif was_whole:
            self._check_whole(gang, changed)

    def _check_right(self, victim, taker, decision):
        assert taker.may_preempt and taker is not victim
        if decision.action is not Action.SHRINK:
            assert self.now >= self.started[victim.key] + self.policy.min_run_time
        if decision.action in (Action.MOVE, Action.PAUSE):
            assert victim.can_yield and victim.preemptible
        if decision.cause is Cause.RECLAIM:
            own, lender = (self.snapshot.queue_of(gang.key) for gang in (taker, victim))
            assert own != lender and self.queues[own].guaranteed
        else:
            assert victim.priority <= taker.priority
            assert decision.action is not Action.EVICT or (victim.priority < taker.priority and victim.preemptible)

    def _check_budgets(self, gang, decision):
        def covered(budget, key):
            owner = self.gangs.get(self.pods[key].gang)
            labels = [part.labels for part in owner.parts if part.name == self.pods[key].part] if owner else []
            return bool(labels) and owner.namespace == budget.namespace and selects(budget.selector, labels[0])

        patience = self.policy.exit_patience
        going = [key for key in self.leaving() if self.pods[key].leaves_by + patience > self.now]
        for budget in self.budgets.values():
            if any(covered(budget, key) for key in decision.pods):
                assert sum(covered(budget, key) for key in (*going, *decision.pods)) <= budget.allowed, "budget broken"
