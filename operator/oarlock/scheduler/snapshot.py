"""The state that a cycle decides on. Its mutators are cheap and may be called in any order.

They only keep the books and note what changed. All that needs the time, or a look at other gangs, waits for
the next cycle.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from oarlock.scheduler.accounts import Account, Accounts
from oarlock.scheduler.decisions import Progress, Reason, Usage
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.ledger import Ledger
from oarlock.scheduler.lines import Lines
from oarlock.scheduler.model import Budget, Gang, Node, Part, Pod, Policy, Queue, Shape
from oarlock.scheduler.need import Need, need_of
from oarlock.scheduler.nodes import ALL
from oarlock.scheduler.timers import Timers
from oarlock.scheduler.victims import Victims

_UNDECLARED = Gang("", (Part("", Shape(()), 1),))
_CACHED_NEEDS = 4096


@dataclass(slots=True)
class Reservation:
    """Nodes, quota or both, that other gangs leave alone so that they drain for one that waits."""

    need: Need
    quota: bool = False
    nodes: int = 0
    until: float = math.inf


class Snapshot:
    def __init__(self, policy: Policy | None = None) -> None:
        self.policy = policy or Policy()
        self.ledger = Ledger()
        self.accounts = Accounts(self.policy.usage_half_life)
        self.gangs: dict[str, GangState] = {}
        self.budgets: dict[str, dict[str, Budget]] = {}
        """By namespace, then by key."""
        self.dirty: dict[GangState, None] = {}
        self.waiting = Lines()
        self.growing = Lines()
        self.victims = Victims()
        self.reservations: dict[GangState, Reservation] = {}
        """For gangs that have waited long."""
        self.earmarks: dict[GangState, Reservation] = {}
        """For gangs whose victims are in their minimum run time."""
        self.alarms = Timers()
        """For gangs that have something to do at a certain time."""
        self.ageing = Timers()
        """For running gangs whose standing changes with time, which matters only while others wait."""
        self.exits = Timers()
        self.rebalance_at = math.inf
        self.seats_issued = 0
        self._needs: dict[Hashable, Need] = {}
        self._needs_version = 0

    def put_node(self, node: Node) -> None:
        self.ledger.set_node(node.name, node)

    def remove_node(self, name: str) -> None:
        self.ledger.set_node(name, None)

    def occupy(self, key: str, pod: Pod) -> None:
        """Count a pod, or update it. One that is leaving stays so, whatever is said of it later."""
        if before := self.ledger.pods.get(key):
            if pod.leaves_by is None:
                pod = pod._replace(leaves_by=before.leaves_by)
            if pod == before:
                return
            self.ledger.remove(key, self._touch(before.gang))
        self.ledger.add(key, pod, self._touch(pod.gang))
        if pod.leaves_by is not None:
            self.exits.set(key, pod.leaves_by + self.policy.exit_patience)

    def release(self, key: str) -> None:
        if pod := self.ledger.pods.get(key):
            self.ledger.remove(key, self._touch(pod.gang))
            if pod.leaves_by is not None:
                self.exits.set(key, math.inf)

    def hand_over(self, seat: str, key: str) -> None:
        """From now on, count a seat under the key of the pod that takes it."""
        pod = self.ledger.pods.get(seat)
        if pod is None or seat == key:
            return
        if key not in self.ledger.pods and pod.leaves_by is None:
            self.ledger.rename(seat, key, self.gangs[pod.gang])
            return
        self.occupy(key, pod)
        self.release(seat)

    def put_gang(self, gang: Gang) -> None:
        state = self.gangs.get(gang.key)
        if state is None or not state.declared or state.gang != gang:
            self._declare(gang)

    def remove_gang(self, key: str) -> None:
        """Its pods count, on their nodes and against its queue, until they are released."""
        if state := self.gangs.get(key):
            self.ledger.drop_hold(state)
            state.declared, state.reason = False, None
            self.dirty[state] = None

    def put_queue(self, queue: Queue, usage: Usage | None = None) -> None:
        """`usage` is read only when the snapshot first sees the queue."""
        account = self.accounts.named.get(queue.name)
        if account and account.queue == queue:
            return
        same_gangs = account is not None and account.queue.namespaces == queue.namespaces
        if account:
            account.configure(queue)
        else:
            account = self.accounts.named[queue.name] = Account(queue, self.policy.usage_half_life, usage)
        self.ledger.charged[account] = None
        self.ledger.freed = ALL
        if not same_gangs:
            self._reassign()

    def remove_queue(self, name: str) -> None:
        if self.accounts.named.pop(name, None):
            self._reassign()

    def put_budget(self, budget: Budget) -> None:
        budgets = self.budgets.setdefault(budget.namespace, {})
        if budgets.get(budget.key) != budget:
            budgets[budget.key] = budget
            self._retry_restrained()

    def remove_budget(self, key: str) -> None:
        for namespace, budgets in self.budgets.items():
            if budgets.pop(key, None):
                if not budgets:
                    del self.budgets[namespace]
                self._retry_restrained()
                return

    def reason(self, gang: str) -> Reason | None:
        """Why the gang waits, as of the last cycle. None if it doesn't."""
        return state.reason if (state := self.gangs.get(gang)) else None

    def members(self, gang: str) -> Mapping[str, Pod]:
        return state.members if (state := self.gangs.get(gang)) else {}

    def progress(self, gang: str) -> Progress:
        return Progress(self.gangs[gang].service, self.gangs[gang].started_at)

    def queue_of(self, gang: str) -> str:
        """The Queue that pays for the gang. Empty if none does."""
        return self.gangs[gang].account.queue.name

    def usage(self, queue: str, now: float) -> Usage:
        return self.accounts.named[queue].usage(now)

    def allocated(self, queue: str) -> dict[str, int]:
        return {resource: amount for resource, amount in self.accounts.named[queue].used.items() if amount}

    def fresh_need(self, state: GangState) -> Need:
        """What it takes to start the gang at its minimum."""
        index = self.ledger.index
        if self._needs_version != index.version or len(self._needs) >= _CACHED_NEEDS:
            self._needs, self._needs_version = {}, index.version
        if (need := self._needs.get(state.kind)) is None:
            counts = {part.name: part.count for part in state.gang.parts}
            need = self._needs[state.kind] = need_of(index, state.gang, counts, {})
        return need

    def further_need(self, state: GangState, counts: Mapping[str, int]) -> Need:
        """What it takes to add pods beside its members."""
        placed: dict[str, list[int]] = {}
        for pod in state.members.values():
            placed.setdefault(pod.part, []).append(self.ledger.index.numbers[pod.node])
        return need_of(self.ledger.index, state.gang, counts, placed)

    def _touch(self, gang: str) -> GangState | None:
        if not gang:
            return None
        state = self.gangs.get(gang)
        if state is None:
            state = self.gangs[gang] = GangState(gang, self.accounts.implicit, _UNDECLARED)
        self.dirty[state] = None
        return state

    def _declare(self, gang: Gang) -> None:
        state = self._touch(gang.key)
        if state is None:
            raise ValueError("a gang needs a key")
        account, state.refusal = self.accounts.resolve(gang)
        recharge = account is not state.account or gang.endless != state.gang.endless
        pods = {**state.members, **state.leaving} if recharge else {}
        held, kind = state.hold, state.kind
        self.ledger.drop_hold(state)
        for key in pods:
            self.ledger.remove(key, state)
        state.declare(gang)
        state.account = account
        for key, pod in pods.items():
            self.occupy(key, pod)
        if held and state.kind == kind and not state.refusal:
            self.ledger.hold(state, held.picks)

    def _reassign(self) -> None:
        for state in self.gangs.values():
            if state.declared and self.accounts.resolve(state.gang) != (state.account, state.refusal):
                self._declare(state.gang)
        self.ledger.freed = ALL

    def _retry_restrained(self) -> None:
        self.rebalance_at = -math.inf
        for line in self.waiting.by_key.values():
            if line.retry_at < math.inf:
                line.retry_at = -math.inf
