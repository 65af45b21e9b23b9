"""The rollout's plan, run to its end against a model of a cluster."""

import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.controllers.serving.rollout import Bounds, Goal, Replica, Slot, bounds_of, plan

EXAMPLES = settings(derandomize=True, deadline=None, database=None, max_examples=200)
sizes = st.fixed_dictionaries({"decode": st.integers(1, 8)}, optional={"prefill": st.integers(1, 5)})
shares = st.sampled_from([("25%", None), (0, None), (0, 1), (1, 0), (2, 2), ("100%", "50%")])


class World:
    def __init__(self, sizes, spare_gpus, random, broken=()):
        self.random, self.broken = random, broken
        self.gpus = sum(sizes.values()) + spare_gpus
        self.ids = itertools.count()
        slots = [Slot("old", pool, number) for pool, size in sizes.items() for number in range(size)]
        self.replicas = [Replica(str(next(self.ids)), slot, str(slot), True, True) for slot in slots]
        self.draining = 0
        self.no_room = set()

    def count(self, **wanted):
        def has(replica):
            return wanted.items() <= (replica._asdict() | replica.slot._asdict()).items()

        return Counter(each.slot.pool for each in self.replicas if has(each))

    def step(self, bounds):
        """Returns whether anything is still happening."""
        before = [*self.replicas], self.draining, self.no_room
        decided = plan(self.replicas, Goal("new", bounds, "old", frozenset(bounds), self.no_room))
        self.draining += sum(each.bound for each in decided.retire)
        self.replicas = [each for each in self.replicas if each not in decided.retire]
        self.replicas += [
            Replica(str(next(self.ids)), slot, gang, False, False) for slot, gang in decided.start.items()
        ]
        assert len({each.slot for each in self.replicas}) == len(self.replicas)
        self.no_room = set()
        for gang in dict.fromkeys(each.gang for each in self.replicas if not each.bound):
            members = [each for each in self.replicas if each.gang == gang and not each.bound]
            if self.count(bound=True).total() + self.draining + len(members) <= self.gpus:
                self.replicas = [each._replace(bound=True) if each in members else each for each in self.replicas]
            else:
                self.no_room |= {each.slot.pool for each in members if each.slot.revision == "new"}
        able = (each for each in self.replicas if (each.slot.revision, each.slot.pool) not in self.broken)
        events = [*(each for each in able if each.bound and not each.ready), *[None] * self.draining]
        if events and (started := self.random.choice(events)):
            self.replicas[self.replicas.index(started)] = started._replace(ready=True)
        elif events:
            self.draining -= 1
        return bool(events) or before != (self.replicas, self.draining, self.no_room)

    def run(self, bounds):
        for _ in range(300):
            happening = self.step(bounds)
            for pool, (size, surge, unavailable) in bounds.items():
                assert self.count(ready=True)[pool] >= size - unavailable or pool == "prefill"
                assert self.count()[pool] <= size + max(surge, 1)
            if not happening:
                return
        raise AssertionError("the rollout never comes to rest")


@EXAMPLES
@given(sizes, shares, st.integers(0, 4), st.randoms(use_true_random=False))
def test_a_rollout_keeps_its_bounds_and_ends_whenever_it_can_make_room(sizes, shares, spare_gpus, random):
    world, bounds = World(sizes, spare_gpus, random), bounds_of(sizes, *shares)
    world.run(bounds)
    if spare_gpus + sum(each.unavailable for each in bounds.values()) >= len(sizes):
        assert world.count() == world.count(revision="new", ready=True) == sizes
    else:
        assert world.count(revision="old", ready=True)["decode"] >= sizes["decode"] - bounds["decode"].unavailable


@EXAMPLES
@given(sizes, st.integers(0, 4), st.randoms(use_true_random=False), st.booleans())
def test_a_broken_revision_stops_the_rollout_and_with_room_costs_nothing(sizes, spare_gpus, random, last):
    broken = sorted(sizes)[-last]
    world, bounds = World(sizes, spare_gpus, random, [("new", broken)]), bounds_of(sizes, "25%", None)
    world.run(bounds)
    assert max(world.count(revision="new").values()) == 1
    old = world.count(revision="old", ready=True)
    assert old["decode"] >= 1
    assert all(old[pool] >= size - bounds[pool].unavailable * (spare_gpus < len(sizes)) for pool, size in sizes.items())


def test_by_default_the_last_decode_engine_never_gives_way():
    assert bounds_of({"prefill": 1, "decode": 1}, "25%", None) == dict.fromkeys(("prefill", "decode"), (1, 1, 0))
    assert bounds_of({"prefill": 1, "decode": 10}, "25%", None) == {"prefill": (1, 1, 1), "decode": (10, 3, 3)}


def test_a_lost_partner_starts_in_a_gang_of_its_own_and_zero_starts_nothing():
    bounds = dict.fromkeys(("prefill", "decode"), Bounds(1, 1, 0))
    (gang,) = set(plan([], Goal("r", bounds)).start.values())
    decode = Replica("d", Slot("r", "decode", 0), gang, bound=True, ready=True)
    ((slot, other),) = plan([decode], Goal("r", bounds)).start.items()
    assert (slot.pool, other != gang) == ("prefill", True)
    to_zero = plan([decode], Goal("r", dict.fromkeys(bounds, Bounds(0, 0, 0))))
    assert (to_zero.start, to_zero.retire) == ({}, [decode])
