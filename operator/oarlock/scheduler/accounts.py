"""What each queue uses, may use and has used."""

import sys

from oarlock.scheduler.decisions import Reason, Usage
from oarlock.scheduler.model import Gang, Queue
from oarlock.scheduler.resources import Requests, add_to, is_gpu, size_of

DEFAULT_QUEUE = "default"


class Account:
    def __init__(self, queue: Queue, half_life: float, history: Usage | None = None) -> None:
        self.used: dict[str, int] = {}
        """By pods, leaving or not, and by room that is held for a gang."""
        self.staying: dict[str, int] = {}
        """What `used` will be when the leaving pods have gone."""
        self.endless: dict[str, int] = {}
        self.size = 0.0
        self.eased = False
        """Whether a gang that waited on this quota should try again."""
        self.was_borrowing = False
        self._half_life = half_life
        self._history = self._latest = history
        self._level: float | None = None
        """The use since `_history`. After a restart, what is found in use is taken to have been so all along."""
        self.configure(queue)

    def configure(self, queue: Queue) -> None:
        self.queue = queue
        self.limit = {name: queue.guaranteed.get(name, 0) + extra for name, extra in queue.borrowing_limit.items()}
        self.governed = bool(queue.guaranteed or self.limit)
        self.eased = True

    def stay(self, requests: Requests, times: int) -> None:
        add_to(self.staying, requests, times)
        self.size += size_of(requests) * times

    def allows(self, namespace: str) -> bool:
        return self.queue.namespaces is None or namespace in self.queue.namespaces

    def headroom(self, requests: Requests, used: dict[str, int]) -> int:
        """How many times these requests fit under the limit, on top of `used`."""
        times = sys.maxsize
        if self.limit:
            for resource, amount in requests:
                if resource in self.limit:
                    times = min(times, (self.limit[resource] - used.get(resource, 0)) // amount)
        return times

    def guarantees(self, requests: Requests, times: int = 1) -> bool:
        """Whether the queue borrows nothing that these requests name, after adding them so many times."""
        guaranteed, covered = self.queue.guaranteed, False
        if guaranteed:
            for resource, amount in requests:
                if resource in guaranteed or is_gpu(resource):
                    if self.staying.get(resource, 0) + amount * times > guaranteed.get(resource, 0):
                        return False
                    covered = covered or guaranteed.get(resource, 0) > 0
        return covered

    def can_spare(self, requests: Requests) -> bool:
        """Whether all of these requests are borrowed, so that the queue keeps its guarantee without them."""
        guaranteed = self.queue.guaranteed
        counted = [(name, amount) for name, amount in requests if name in guaranteed or is_gpu(name)]
        return not counted or any(self.staying[name] - amount >= guaranteed.get(name, 0) for name, amount in counted)

    def borrows(self) -> bool:
        return not self.guarantees(tuple(item for item in self.staying.items() if item[1]), 0)

    def usage(self, now: float) -> Usage:
        if self._latest is None or self._latest.at != now:
            average, at = self._history or (0.0, now)
            level = self.size if self._level is None else self._level
            self._latest = Usage(level + (average - level) * 0.5 ** (max(now - at, 0) / self._half_life), now)
        return self._latest

    def settle(self, now: float) -> None:
        """Close the stretch of constant use that ends now."""
        if self._level != self.size:
            self._history, self._level = self.usage(now), self.size

    def share(self, now: float, more: float = 0.0) -> float:
        """Present use counts beside past use, or the queue with the lighter past would take everything at once."""
        return round((self.usage(now).average + self.size + more) / self.queue.weight, 6)


class Accounts:
    def __init__(self, half_life: float) -> None:
        self.named: dict[str, Account] = {}
        self.implicit = Account(Queue(""), half_life)
        """For gangs that no Queue takes: no guarantee and no limit."""

    def resolve(self, gang: Gang) -> tuple[Account, Reason | None]:
        """The account that pays for a gang, and the reason if the gang may not start."""
        if not self.named:
            return self.implicit, None
        account = self.named.get(gang.queue)
        if account and account.allows(gang.namespace):
            return account, None
        refusal = Reason.NAMESPACE_NOT_ALLOWED if account else Reason.UNKNOWN_QUEUE if gang.queue else None
        own = [name for name, account in self.named.items() if gang.namespace in (account.queue.namespaces or ())]
        account = self.named.get(min(own) if own and DEFAULT_QUEUE not in own else DEFAULT_QUEUE)
        return account if account and account.allows(gang.namespace) else self.implicit, refusal
