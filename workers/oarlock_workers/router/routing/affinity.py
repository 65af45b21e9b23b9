"""What an adapter adds to the cost of a replica. It stays where it is until those replicas are that much slower."""

from __future__ import annotations

from collections import Counter, deque

from oarlock_workers.router.routing.replica import Demand, Replica

_LOAD_WEIGHT = 2
"""A load also pushes out another adapter, which will have to be loaded again."""
_HORIZON_SECONDS = 60
_MOST_REMEMBERED = 20_000


class RecentUses:
    def __init__(self) -> None:
        self._uses: deque[tuple[float, str]] = deque()
        self._counts: Counter[str] = Counter()

    def add(self, adapter: str, now: float) -> int:
        """Returns how many other requests have asked for the adapter lately."""
        uses, counts = self._uses, self._counts
        while uses and (uses[0][0] < now - _HORIZON_SECONDS or len(uses) >= _MOST_REMEMBERED):
            _, old = uses.popleft()
            counts[old] -= 1
            if not counts[old]:
                del counts[old]
        uses.append((now, adapter))
        counts[adapter] += 1
        return counts[adapter] - 1


def adapter_cost(replica: Replica, demand: Demand) -> float:
    """In seconds, beyond any wait for a slot.

    A load's cost is shared by the requests that will use the copy. So a popular adapter spreads as soon as that evens
    out the replicas, and leaves the rare ones room on the single replica that has each of them.
    """
    adapter = demand.adapter
    if adapter is None or adapter in replica.by_adapter:
        return 0
    # The fuller the slots are, the likelier it is that taking one more makes another adapter wait for a whole answer.
    crowding = ((len(replica.by_adapter) + 1) / (replica.adapter_slots + 1)) ** 2
    slot = crowding * replica.speeds.answer_tokens * replica.step_seconds() / replica.adapter_slots
    if adapter in replica.adapters:
        return slot
    return slot + _LOAD_WEIGHT * replica.speeds.adapter_load() / (1 + demand.adapter_followers)


def slot_wait(replica: Replica, adapter: str, now: float) -> tuple[float, str | None]:
    """Seconds until a batch has room for the adapter, and the adapter that would leave."""
    if adapter in replica.by_adapter or len(replica.by_adapter) < replica.adapter_slots:
        return 0, None
    leaving, works = min(replica.by_adapter.items(), key=lambda item: item[1][-1].sent_at)
    answer = replica.answer_tokens(works[-1].demand) * replica.step_seconds()
    return max(answer - (now - works[-1].sent_at), answer / 4), leaving
