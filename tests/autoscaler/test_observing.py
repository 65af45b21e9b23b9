import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.autoscaler.autoscaler import Autoscaler
from oarlock.autoscaler.capacity import Capacity, Learner
from oarlock.autoscaler.daily import DailyPattern
from oarlock.autoscaler.meter import Meter
from oarlock.autoscaler.model import (
    PROMPT_BUCKETS,
    Bounds,
    EngineCounters,
    EngineSample,
    Goal,
    PoolState,
    RouterSample,
    Snapshot,
)
from oarlock.autoscaler.regression import Regression
from oarlock.autoscaler.sizing import fewest
from oarlock.autoscaler.tracker import Tracker

DAY = 86_400


def router(requests, tokens=100, bucket=3):
    return RouterSample(
        tuple(requests * (each == bucket) for each in range(len(PROMPT_BUCKETS) + 1)), requests * tokens
    )


def snapshot(now, routers=(), **engines):
    return Snapshot(now, {"decode": PoolState(len(engines), engines)}, dict(enumerate(routers)))


def test_a_counter_reset_yields_no_sample_and_the_next_one_counts():
    meter = Meter()
    readings = [
        meter.read(snapshot(5 * tick, [router(count)], a=EngineSample(EngineCounters(steps=count))))
        for tick, count in enumerate((1000, 1010, 3, 13))
    ]
    assert [each.offered and each.offered.requests for each in readings] == [None, 10, None, 10]
    assert [[work.done.steps for work in each.work] for each in readings] == [[], [10], [], [10]]


def test_a_short_gap_is_averaged_over_and_a_stale_sample_is_dropped():
    meter = Meter()
    for now, sample in ((0, router(0)), (5, None), (10, None)):
        meter.read(snapshot(now, [sample]))
    offered = meter.read(snapshot(15, [router(30)])).offered
    assert offered.requests / offered.seconds == 2
    assert meter.read(snapshot(1000, [router(9000)])).offered is None


def test_an_engines_slow_first_seconds_are_not_learned_from():
    meter, learner = Meter(), Learner(Capacity())
    for tick, steps in enumerate((0, 5, 105, 205, 305)):
        counters = EngineCounters(busy_seconds=5 * tick, steps=steps, generated_tokens=steps)
        learner.learn(meter.read(snapshot(5 * tick, a=EngineSample(counters, running=1))).work, (), split=False)
    assert sum(learner.capacity.decode.solve()[:2]) == pytest.approx(0.05, rel=0.01)


def test_prompts_that_shared_a_step_are_not_charged_for_it_twice():
    meter, learner = Meter(), Learner(Capacity())
    for tick in range(10):
        counters = EngineCounters(
            busy_seconds=4 * tick,
            finished=40 * tick,
            finished_prefill_seconds=16 * tick,
            finished_prompt_tokens=4e4 * tick,
        )
        pools = {"prefill": PoolState(1, {"a": EngineSample(counters)})}
        learner.learn(meter.read(Snapshot(5 * tick, pools, {})).work, (), split=True)
    assert learner.capacity.costs(generates=False).prefill_seconds(1000) == pytest.approx(0.1, rel=0.01)


def test_a_fit_has_no_negative_cost_and_forgets_quickly_once_the_engines_change():
    fit = Regression.of(2)
    for size in range(1, 10):
        fit.add((1, size), 10 - size / 10)
    assert fit.solve() == [pytest.approx(9.5, rel=0.01), 0]
    doubted = Capacity(decode=fit).doubted().decode
    for size in (2, 3):
        doubted.add((1, size), 2 * size)
    assert doubted.solve()[1] == pytest.approx(2, rel=0.05)


def test_noise_is_averaged_away_but_a_burst_is_taken_at_once():
    noise, tracker, levels = random.Random(0), Tracker(1), []
    for _ in range(400):
        tracker.observe(noise.gauss(50, 50**0.5), 5)
        levels.append(tracker.level)
    assert max(abs(level - 10) for level in levels[100:]) < 1
    tracker.observe(150, 5)
    assert tracker.level == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize(("busy_days", "expected"), [((0, 1), 20), ((1,), 2)])
def test_a_rise_is_expected_only_if_it_came_on_both_days(busy_days, expected):
    pattern, nine = DailyPattern(), 9 * 3600
    for now in range(0, 2 * DAY + nine - 120, 60):
        pattern.record(now, 60 * (20 if now // DAY in busy_days and nine <= now % DAY < nine + 3600 else 2), 60)
    assert pattern.expected(2 * DAY + nine - 60) == pytest.approx(2)
    assert pattern.expected(2 * DAY + nine + 60) == pytest.approx(expected)


def test_a_deployment_at_zero_is_started_before_its_daily_traffic():
    autoscaler, nine = Autoscaler(), 9 * 3600
    for now in range(0, 2 * DAY + nine - 600, 60):
        autoscaler.memory.daily.record(now, 60 * (nine <= now % DAY < nine + 3600), 60)
    goal = Goal({"decode": Bounds(0, 4)})
    sizes = [autoscaler.step(snapshot(2 * DAY + nine - early, [router(0)]), goal).sizes for early in (600, 595, 100)]
    assert [each["decode"] for each in sizes] == [0, 0, 1]


@given(st.integers(1, 60), st.integers(0, 60), st.integers(1, 50))
@settings(derandomize=True, max_examples=200, deadline=None)
def test_the_search_finds_the_fewest_replicas_from_anywhere(enough, near, most):
    assert fewest(lambda size: float(size < enough), 0.5, near, most) == min(enough, most + 1)


_AMOUNT = st.sampled_from([0, 0, 1e-9, 1, 7, 300, 1e6, 1e25])


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 5, 5, 5, 900, -50]), st.lists(_AMOUNT, min_size=16, max_size=16)),
        min_size=6,
        max_size=20,
    ),
    st.booleans(),
)
@settings(derandomize=True, max_examples=150, deadline=None)
def test_whatever_pods_report_sizes_stay_within_the_bounds_and_the_budget(ticks, split):
    pools = {"prefill": Bounds(0, 6, 2), "decode": Bounds(1, 9)} if split else {"decode": Bounds(1, 20)}
    autoscaler, goal, sizes = Autoscaler(), Goal(pools, 1, 0.05, gpu_budget=12), dict.fromkeys(pools, 1)
    now, totals = 0, [0] * 12
    for seconds, amounts in ticks:
        now, totals = now + seconds, [total + amount for total, amount in zip(totals, amounts, strict=False)]
        engine = EngineSample(EngineCounters(*totals[:10]), *amounts[12:])
        front = router(totals[10])._replace(prompt_tokens=totals[11], queued=amounts[12], in_flight=amounts[13])
        states = {pool: PoolState(size, {pool: engine}) for pool, size in sizes.items()}
        decision = autoscaler.step(Snapshot(now, states, {"router": front}), goal)
        sizes = decision.sizes
        assert all(bounds.least <= sizes[pool] <= bounds.most for pool, bounds in pools.items())
        assert sum(sizes[pool] * bounds.gpus for pool, bounds in pools.items()) <= 12
        assert decision.message
