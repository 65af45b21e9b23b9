"""What an adapter adds to the cost of a replica. It stays where it is until those replicas are that much slower."""

from __future__ import annotations

from oarlock_workers.router.routing.replica import Replica

_LOAD_WEIGHT = 2
"""A load also pushes out another adapter, which will have to be loaded again."""


def adapter_cost(replica: Replica, adapter: str) -> float:
    """In seconds, beyond any wait for a slot."""
    if adapter in replica.by_adapter:
        return 0
    # The fuller the slots are, the likelier it is that taking one more makes another adapter wait for a whole answer.
    crowding = ((len(replica.by_adapter) + 1) / (replica.adapter_slots + 1)) ** 2
    slot = crowding * replica.speeds.answer_tokens * replica.step_seconds() / replica.adapter_slots
    return slot + (0 if adapter in replica.adapters else _LOAD_WEIGHT * replica.speeds.adapter_load())


def slot_wait(replica: Replica, adapter: str, now: float) -> tuple[float, str | None]:
    """Seconds until a batch has room for the adapter, and the adapter that would leave."""
    if adapter in replica.by_adapter or len(replica.by_adapter) < replica.adapter_slots:
        return 0, None
    leaving, works = min(replica.by_adapter.items(), key=lambda item: item[1][-1].sent_at)
    answer = replica.answer_tokens(works[-1].demand) * replica.step_seconds()
    return max(answer - (now - works[-1].sent_at), answer / 4), leaving
