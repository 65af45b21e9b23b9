"""The parts that need no process group, by their invariants."""

from itertools import islice, takewhile

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_workers.training import hsdp
from oarlock_workers.training.order import Order, Position
from oarlock_workers.training.pacing import MOST_BLOCKING, Pace
from oarlock_workers.training.shards import Box, Shard, cover
from oarlock_workers.training.snapshots import keepers

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
orders = st.builds(Order, st.integers(1, 300), st.integers(1, 40), st.integers(1, 9), st.integers(0, 5), st.booleans())


def epoch(order, number):
    return list(takewhile(lambda each: each[0].epoch == number, order.batches(Position(0, number, 0))))


@quick
@given(orders, st.integers(0, 3))
def test_an_epoch_has_each_sample_once_and_can_be_entered_at_any_step(order, number):
    batches = epoch(order, number)
    assert sorted(index for _, batch in batches for index in batch) == list(range(order.samples))
    middle = len(batches) // 2
    assert list(islice(order.batches(batches[middle][0]), len(batches) - middle)) == batches[middle:]


def test_epochs_and_seeds_shuffle_differently_and_the_order_never_changes():
    first = [
        next(Order(1000, 6, 1, seed).batches(Position(0, number, 0)))[1] for seed, number in ((0, 0), (0, 1), (1, 0))
    ]
    assert len({tuple(batch) for batch in first}) == 3
    assert first[0] == [434, 656, 730, 24, 583, 772], "checkpoints rely on this order"


def test_a_large_data_set_is_shuffled_throughout_with_no_table():
    assert sorted(index for _, batch in epoch(Order(40_000, 777, 1), 0) for index in batch) == list(range(40_000))
    _, batch = next(Order(10**12, 1000, 1).batches(Position(5, 0, 10**11)))
    assert {index * 10 // 10**12 for index in batch} == set(range(10))


@quick
@given(orders, st.integers(1, 12), st.booleans())
def test_ranks_together_get_the_micro_batches_and_seeds_of_one_rank_alone(order, ranks, pad):
    _, batch = next(order.batches(Position()))
    shares = [order.share(7, batch, rank, ranks, pad=pad) for rank in range(ranks)]
    real = [each for share in shares for each in share if not each.padding]
    assert sorted(real, key=lambda each: each.seed) == sorted(
        order.share(7, batch, 0, 1, pad=False), key=lambda each: each.seed
    )
    assert sorted(index for each in real for index in each.indices) == sorted(batch)
    assert max(map(len, shares)) - min(map(len, shares)) <= (0 if pad else 1)


@st.composite
def boxes(draw):
    start = (draw(st.integers(0, 5)), draw(st.integers(0, 5)))
    return Box(start, tuple(draw(st.integers(0, 6 - first)) for first in start))


@settings(quick, max_examples=300)
@given(boxes(), st.lists(boxes(), max_size=6))
def test_a_cover_has_each_needed_element_once_or_is_refused(need, sources):
    held, taken = Shard.whole(torch.zeros(6, 6)), Shard.whole(torch.zeros(6, 6))
    for box in sources:
        held.part(box).fill_(1)
    pieces = cover(need, ((box, box) for box in sources))
    assert (pieces is not None) == bool(held.part(need).all())
    if pieces is not None:
        for source, piece in pieces:
            assert source.overlap(piece) == piece
            taken.part(piece).add_(1)
        assert (taken.part(need) == 1).all()
        assert taken.tensor.sum() == taken.part(need).numel()


@quick
@given(st.lists(st.integers(0, 3), min_size=2, max_size=12))
def test_a_snapshot_is_kept_on_another_node_wherever_there_is_one(nodes):
    for rank, keeper in enumerate(keepers(nodes)):
        assert keeper != rank
        assert nodes[keeper] != nodes[rank] or len(set(nodes)) == 1


def test_hsdp_never_shards_over_fewer_ranks_than_asked_while_there_are_enough():
    meshes = [tuple(hsdp(shards=4).dimensions(size).values()) for size in (2, 4, 6, 8, 12)]
    assert meshes == [(1, 2), (1, 4), (1, 6), (2, 4), (3, 4)]


def test_the_interval_follows_the_measured_cost_and_the_failures_seen():
    now = 0.0

    def after_a_copy(blocking, whole):
        nonlocal now
        pace = Pace(assumed_gap=3600, first_after=30, clock=lambda: now)
        assert pace.interval == 30
        now += whole
        pace.ended(blocking)
        return pace

    assert 60 <= after_a_copy(0.01, 0.5).interval <= 61
    assert after_a_copy(20, 25).interval == 20 / MOST_BLOCKING
    pace = after_a_copy(0.01, 2)
    assert 120 <= pace.interval <= 121 and not pace.due
    for _ in range(3):
        now += 10
        pace.note_failure()
    assert pace.interval == 5 and pace.due
