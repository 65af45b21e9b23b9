import dataclasses
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.simulator.serving.timing import LLAMA_8B_H200, LLAMA_70B_A100
from oarlock_workers.router.routing import Balancer, Demand, Replica, choose
from oarlock_workers.router.routing.prefixes import Prefixes

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def prompt(tokens, topic=None, **fields):
    return Demand(tokens, prefix=[hash((topic, at)) for at in range(tokens // 256)] if topic else (), **fields)


def balancing(*replicas):
    balancer = Balancer()
    for replica in replicas:
        balancer.add(replica)
    return balancer


def generating(replica, *demands):
    for demand in demands:
        replica.first_token(replica.begin(demand, 0), 0, measured=False)
    return replica


def test_a_cached_prefix_draws_a_request_until_the_wait_there_outweighs_it():
    cached, idle = Replica("cached"), Replica("idle")
    cached.remember(prompt(20_000, 1))
    cached.begin(prompt(5_000), 0)
    assert choose([idle, cached], prompt(21_000, 1), 0).decode is cached
    assert choose([idle, cached], prompt(21_000, 2), 0).decode is idle
    cached.begin(prompt(80_000), 0)
    assert choose([idle, cached], prompt(21_000, 1), 0).decode is idle


def test_queued_tokens_count_and_not_the_number_of_requests():
    one_long, three_short = Replica("a"), Replica("b")
    one_long.begin(prompt(30_000), 0)
    for _ in range(3):
        three_short.begin(prompt(100), 0)
    assert choose([one_long, three_short], prompt(100), 0).decode is three_short


def test_a_request_waits_for_kv_unless_the_engine_reports_that_its_requests_share_theirs():
    replica = generating(Replica("a", kv_tokens=100_000), *[prompt(30_000)] * 3)
    assert choose([replica], prompt(1_000), 0).wait <= 0 < choose([replica], prompt(20_000), 0).wait
    replica.report(running=3, waiting=0, kv_usage=0.35)
    assert choose([replica], prompt(20_000), 0).wait <= 0


def test_a_prompt_that_can_never_fit_goes_straight_to_its_refusal():
    assert choose([generating(Replica("a", kv_tokens=1000), prompt(500))], prompt(10**7), 0).wait <= 0


def test_an_engine_whose_own_queue_stays_filled_gets_no_more():
    replica = generating(Replica("a"), *[prompt(10)] * 30)
    waits = []
    for waiting in (14, 14, 0):
        replica.report(running=16, waiting=waiting, kv_usage=0)
        waits.append(choose([replica], prompt(10), 0).wait > 0)
    assert waits == [False, True, False]


def test_an_adapter_stays_where_it_is_loaded_until_that_replica_is_much_busier():
    warm, cold = generating(Replica("warm", adapters={"a"}), prompt(100)), Replica("cold")
    assert choose([cold, warm], prompt(100, adapter="a"), 0).decode is warm
    warm.begin(prompt(100_000), 0)
    assert choose([cold, warm], prompt(100, adapter="a"), 0).decode is cold


def test_an_adapter_that_waits_for_a_slot_is_not_starved_by_the_one_that_has_it():
    balancer = balancing(Replica("a", adapter_slots=1))
    balancer.submit(prompt(10, adapter="hot"), 0)
    (running,) = balancer.assign(0)
    balancer.first_token(running, 0.1)
    for at, adapter in enumerate(("cold", "hot", None)):
        balancer.submit(prompt(10, adapter=adapter), at)
    assert [route.demand.adapter for route in balancer.assign(2)] == [None]
    balancer.finished(running, 3)
    assert [route.demand.adapter for route in balancer.assign(3)] == ["cold"]


def test_a_request_that_hangs_makes_its_engine_the_last_choice_but_does_not_close_it():
    stalled, busy = Replica("stalled"), generating(Replica("busy"), *[prompt(1000)] * 20)
    stalled.begin(prompt(1000), 0)
    assert choose([stalled, busy], prompt(10), 30).decode is busy
    assert choose([stalled], prompt(10), 30).wait <= 0


def test_an_engine_that_just_failed_is_shunned_for_a_moment():
    failing, busy = Replica("failing", failed_at=100), generating(Replica("busy"), *[prompt(1000)] * 20)
    assert [choose([failing, busy], prompt(10), now).decode for now in (100, 110)] == [busy, failing]


@pytest.fixture
def pair():
    prefill, decode = Replica("p", "prefill"), generating(Replica("d"), prompt(100))
    decode.speeds.transfers, decode.speeds.transferred_at = 100, 0
    return prefill, decode


def test_remote_prefill_is_skipped_for_a_short_or_cached_prompt_and_behind_a_long_queue(pair):
    prefill, decode = pair
    assert choose(pair, prompt(8000, 1), 0).prefill is prefill
    assert choose(pair, prompt(50), 0).prefill is None
    decode.remember(prompt(8000, 1))
    assert choose(pair, prompt(8000, 1), 0).prefill is None
    prefill.begin(prompt(100_000), 0)
    assert choose(pair, prompt(8000, 2), 0).prefill is None


def test_a_transfer_is_tried_again_once_its_last_measurement_is_old(pair):
    assert choose(pair, prompt(50), 100).prefill is pair[0]


def served_in_order(balancer, now=0):
    order = []
    while balancer.waiting:
        for route in balancer.assign(now):
            order.append(route.demand)
            balancer.finished(route, now)
    return order


def test_a_short_prompt_passes_a_long_one_but_not_for_ever():
    balancer, long, soon, late = balancing(Replica("a")), prompt(30_000), prompt(3000), prompt(3000)
    for demand, now in ((long, 0), (soon, 1), (late, 60)):
        balancer.submit(demand, now)
    assert served_in_order(balancer, 60) == [soon, long, late]


def test_keys_that_wait_get_equal_numbers_of_tokens():
    balancer = balancing(Replica("a"))
    for key, tokens, count in (("large", 16_000, 50), ("small", 4000, 200), ("few", 4000, 3)):
        for _ in range(count):
            balancer.submit(prompt(tokens, key=key), 0)
    first = [demand.key for demand in served_in_order(balancer)[:53]]
    assert (first.count("few"), first.count("large"), first.count("small")) == pytest.approx((3, 10, 40), abs=1)


@pytest.mark.parametrize(
    "timing", [LLAMA_8B_H200, LLAMA_70B_A100, dataclasses.replace(LLAMA_8B_H200, per_prompt_token=0.01, per_step=0.1)]
)
def test_speeds_are_learned_from_requests_alone(timing):
    replica, dice, now = Replica("a"), random.Random(1), 0
    for _ in range(200):
        work = replica.begin(prompt(tokens := dice.randrange(100, 16_000)), now)
        replica.first_token(work, now := now + timing.prefill_seconds(tokens) * dice.uniform(0.8, 1.2))
        replica.finish(work, now := now + 99 * timing.step_seconds(1, tokens), 100)
    for tokens in (4000, 12_000):
        predicted = replica.prefill(prompt(tokens))[1] + replica.speeds.prefill.fixed
        assert predicted == pytest.approx(timing.prefill_seconds(tokens), rel=0.25)
    assert replica.speeds.step(1, 8000) == pytest.approx(timing.step_seconds(1, 8000), rel=0.1)


def test_a_slow_replica_is_avoided_and_later_tried_again():
    slow, quick_one = balancing(Replica("slow"), Replica("quick")).replicas
    for now in range(0, 100, 2):
        for replica, seconds in ((slow, 0.9), (quick_one, 0.3)):
            replica.first_token(work := replica.begin(prompt(8000), now), now + seconds)
            replica.finish(work, now + 1)
    generating(quick_one, prompt(100))
    assert [choose([slow, quick_one], prompt(8000), now).decode for now in (100, 1000)] == [quick_one, slow]


@quick
@given(st.lists(st.lists(st.integers(0, 2), max_size=8), max_size=12), st.integers(0, 12))
def test_the_prefix_index_stays_within_its_capacity_and_matches_only_leading_blocks(prompts, capacity):
    index = Prefixes()
    chains = [[hash(tuple(each[: at + 1])) for at in range(len(each))] for each in prompts]
    for chain in chains:
        index.use(chain, capacity)
        assert index.matched(chain) == min(len(chain), capacity)
        assert len(index._blocks) <= capacity
    for chain in chains:
        assert index.matched(chain) == sum(block in index._blocks for block in chain)


fleets = st.lists(st.tuples(st.sampled_from(["prefill", "decode"]), st.sampled_from("12")), min_size=1, max_size=5)
demands = st.builds(
    prompt,
    st.integers(1, 60_000),
    st.integers(0, 3),
    adapter=st.sampled_from([None, *"abc"]),
    splittable=st.booleans(),
    streamed=st.booleans(),
    key=st.sampled_from("xy"),
)


@quick
@given(fleets, st.lists(demands, max_size=30), st.integers(0, 9))
def test_every_request_is_routed_once_within_a_revision_and_the_slots_and_nothing_is_left(fleet, asked, seed):
    dice = random.Random(seed)
    replicas = [Replica("", pool, revision, kv_tokens=100_000, adapter_slots=2) for pool, revision in fleet]
    balancer, running, served, now = balancing(*replicas), [], [], 0
    for demand in asked:
        balancer.submit(demand, 0)
    while balancer.waiting or running:
        running += balancer.assign(now := now + 0.1)
        assert running, "requests wait while every engine is idle"
        assert all(len(replica.by_adapter) <= 2 for replica in replicas)
        route = running.pop(dice.randrange(len(running)))
        assert route.decode.pool == "decode" or all(pool == "prefill" for pool, _ in fleet)
        if route.prefill:
            assert route.demand.splittable
            assert (route.prefill.pool, route.prefill.revision) == ("prefill", route.decode.revision)
            balancer.prefilled(route, now, transferred=dice.random() < 0.5)
        if dice.random() < 0.8:
            balancer.first_token(route, now)
        balancer.finished(route, now, dice.randrange(3))
        served.append(route.demand)
    assert sorted(map(id, served)) == sorted(map(id, asked))
    assert not any(replica.requests or replica.by_adapter or replica.backlog(now) for replica in replicas)
