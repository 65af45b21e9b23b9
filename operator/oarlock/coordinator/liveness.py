"""Telling a dead worker from one that has only lost its connection to the operator.

Silence alone proves nothing, so other workers are asked whether they can reach it. A killed worker's port refuses at
once, which makes this quick enough for recovery.
"""

from collections.abc import Collection, Iterator
from itertools import islice

from oarlock.coordinator.member import Member, Order
from oarlock.coordinator.policy import Timing

_PROBERS = 2


def is_silent(member: Member, timing: Timing, now: float) -> bool:
    return not member.connected or now - member.heard > timing.silence


def suspect(members: Collection[Member], timing: Timing, now: float) -> Iterator[Order | Member]:
    """Yields probes to send, and the workers to give up on because nobody can vouch for them and their node is down."""
    silent = [member for member in members if is_silent(member, timing, now) and now >= member.probe_at]
    if not silent:
        return
    witnesses = [member for member in members if not is_silent(member, timing, now)]
    for turn, member in enumerate(silent):
        if member.contact and witnesses:
            start = turn * _PROBERS % len(witnesses)
            member.probers = {each.name for each in islice(witnesses[start:] + witnesses[:_PROBERS], _PROBERS)}
            member.probe_at = now + timing.silence
            target = {"worker": member.name, "host": member.contact.host, "port": member.contact.probe_port}
            yield from (Order(name, "probe", target) for name in sorted(member.probers))
        elif not member.node_ready and now - member.heard > timing.silence:
            yield member


def is_dead(member: Member, prober: str, alive: bool, timing: Timing, now: float) -> bool:
    if prober not in member.probers:
        return False
    if alive or not is_silent(member, timing, now):
        member.probers, member.probe_at = set(), now + timing.beat
        return False
    member.probers.remove(prober)
    return not member.probers
