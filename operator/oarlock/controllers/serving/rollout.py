"""Which engines to start and which to retire. Pure: the engines that exist and the wanted counts in, a plan out.

A ready engine is retired only when its pool keeps the wanted number without it, so a revision that never comes up
costs no capacity. A new revision counts only once each of its pools has a ready engine, since its prefill and decode
can work with no other revision's.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SURGE_SHARE = 0.25


class Slot(NamedTuple):
    revision: str
    pool: str
    number: int


class Engine(NamedTuple):
    """A pod that is neither finished nor terminating."""

    id: str
    slot: Slot
    gang: str
    bound: bool
    ready: bool


@dataclass(frozen=True)
class Plan:
    start: dict[Slot, str]
    """With the gang that each joins."""
    retire: list[Engine]


def plan(engines: Sequence[Engine], revision: str, wanted: Mapping[str, int]) -> Plan:
    kept: dict[Slot, Engine] = {}
    for engine in sorted(engines, key=lambda engine: not engine.ready):
        if engine.slot.revision == revision and engine.slot.number < wanted.get(engine.slot.pool, 0):
            kept.setdefault(engine.slot, engine)
    spare = [engine for engine in engines if kept.get(engine.slot) != engine]
    ready = Counter(slot.pool for slot, engine in kept.items() if engine.ready)
    staying = _still_needed([engine for engine in spare if engine.ready], revision, wanted, ready)

    # Until the first gang has its GPUs, a lone replica could take what that gang needs.
    admitted = any(engine.bound for engine in kept.values())
    start = {}
    for pool, count in wanted.items():
        present = sum(engine.slot.pool == pool for engine in (*kept.values(), *staying))
        room = count + max(1, int(count * SURGE_SHARE)) - present
        for slot in (Slot(revision, pool, number) for number in range(count)):
            if slot not in kept and (slot.number == 0 or (admitted and room > 0)):
                # A gang that stays incomplete loses its other pods, so no replacement joins an engine that serves.
                start[slot] = f"{revision}-{pool}-{slot.number}" if slot.number or ready else f"{revision}-first"
                room -= 1
    return Plan(start, [engine for engine in spare if engine not in staying])


def _still_needed(spare: list[Engine], revision: str, wanted: Mapping[str, int], ready: Counter[str]) -> list[Engine]:
    """Which of the ready engines of old revisions, or beyond the wanted count, have to go on serving."""
    works = all(ready[pool] for pool in wanted)
    staying: list[Engine] = []
    for pool in ("decode", "prefill"):
        lacking = wanted.get(pool, 0) - (ready[pool] if works else 0)
        decoding = {engine.slot.revision for engine in staying} | {revision}
        with_prefill = {revision} if ready["prefill"] else set()
        for engine in sorted((each for each in spare if each.slot.pool == pool), key=lambda each: each.slot.number):
            # Prefill is of use for as long as its revision has decode, and no longer.
            useful = pool == "decode" or engine.slot.revision in decoding
            if useful and (lacking > 0 or (pool == "prefill" and engine.slot.revision not in with_prefill)):
                staying.append(engine)
                with_prefill.add(engine.slot.revision)
                lacking -= 1
    return staying
