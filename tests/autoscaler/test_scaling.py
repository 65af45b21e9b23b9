from dataclasses import replace

import pytest

from oarlock.autoscaler.autoscaler import Autoscaler
from oarlock.autoscaler.decision import Reason
from oarlock.autoscaler.model import PoolState
from oarlock.controllers.autoscaling.memory import packed, unpacked
from tests.autoscaler.rig import ENGINE, Rig, traffic


def test_a_step_in_load_with_slow_starts_is_met_once_and_not_doubled_on_every_tick():
    rig = Rig(traffic((600, 2), (1500, 12)), start_up=300)
    rig.run(2100)
    settled = rig.sizes("prefill")[-1]
    assert rig.sizes("prefill", since=610)[0] >= 4, "it reacts within three scrapes"
    assert 5 <= settled <= 6
    assert max(rig.sizes("prefill")) <= 2 * settled - 1
    assert rig.missed(since=1200) < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_steady_load_on_two_replicas_at_seventy_percent_holds(seed):
    rig = Rig(traffic((1200, 1.4 / 0.33, 1000, 20), seed=seed), slo=(10, 0.06))
    rig.run(1200)
    assert set(rig.sizes("prefill", since=60)) == {2}


def test_when_every_scrape_fails_it_holds_and_keeps_the_minimum():
    def nothing(snapshot):
        pools = {name: PoolState(pool.size, dict.fromkeys(pool.engines)) for name, pool in snapshot.pools.items()}
        return snapshot._replace(pools=pools, routers=dict.fromkeys(snapshot.routers))

    rig = Rig(traffic((300, 9), (1500, 0)), least=0, prefill=4, decode=2)
    before = rig.run(300).sizes
    decision = rig.run(1500, nothing)
    assert (decision.sizes, decision.reason) == (before, Reason.NO_METRICS)
    rig.goal = replace(rig.goal, pools={name: bounds._replace(least=9) for name, bounds in rig.goal.pools.items()})
    assert rig.run(1505, nothing).sizes == {"prefill": 9, "decode": 9}


def test_while_one_router_is_silent_load_counts_in_full_and_nothing_is_removed():
    rig = Rig(traffic((600, 3)), prefill=6, decode=3)
    decision = rig.run(600, lambda snapshot: snapshot._replace(routers={**snapshot.routers, "other": None}))
    assert decision.basis.load.rate == pytest.approx(6, rel=0.2)
    assert decision.sizes == {"prefill": 6, "decode": 3}


def test_it_learns_the_engines_costs_without_being_told():
    rig = Rig(traffic((300, 3, 400, 100), (300, 3, 3000, 200)))
    rig.run(600)
    costs = rig.autoscaler.memory.capacity.costs(generates=True)
    for tokens in (300, 4000, 8000):
        assert costs.prefill_seconds(tokens) == pytest.approx(ENGINE.prefill_seconds(tokens), rel=0.05)
    step = costs.per_step + 40 * costs.per_sequence + 100_000 * costs.per_kv_token
    assert step == pytest.approx(ENGINE.step_seconds(40, 100_000), rel=0.1)
    assert rig.autoscaler.memory.capacity.start_up == 60


@pytest.mark.parametrize(
    ("lengths", "grows", "stays"), [((4000, 100), "prefill", "decode"), ((1000, 600), "decode", "prefill")]
)
def test_longer_prompts_grow_prefill_and_longer_answers_grow_decode(lengths, grows, stays):
    rig = Rig(traffic((400, 3), (800, 3, *lengths)), slo=(5, 0.07))
    before, after = rig.run(400).sizes, rig.run(1200).sizes
    assert after[grows] >= before[grows] + 2
    assert after[stays] <= before[stays] + 1
    assert rig.missed(since=800) < 0.01


@pytest.mark.parametrize("rate", [3, 6, 12])
def test_silence_after_a_lone_burst_is_not_taken_for_a_few_giant_prompts(rate):
    rig = Rig(traffic((60, 1), (5, 0), (5, rate), (100, 0), (5, rate), (100, 0)), prefill=1, decode=1)
    rig.run(275)
    loads = [decision.basis.load for _, decision in rig.history if decision.basis]
    assert loads and all(load.prompt_tokens.mean / load.rate < 3000 for load in loads)


def test_load_that_the_router_refuses_still_counts():
    rig = Rig(traffic((100, 1), (200, 60)), start_up=3000, prefill=1, decode=1)
    decision = rig.run(300)
    assert decision.basis.load.rate == pytest.approx(60, rel=0.15)
    assert decision.sizes["prefill"] >= 20


def test_it_is_ahead_of_a_ramp():
    rig = Rig(traffic(*((60, 4 + minute) for minute in range(20))), start_up=180, prefill=3, decode=2)
    assert rig.run(1100).basis.load.rate > 22
    rig.run(1200)
    assert rig.missed(since=400) < 0.01


def test_it_scales_down_when_the_peak_has_passed():
    rig = Rig(traffic((300, 10), (400, 0.5)), prefill=5, decode=4)
    assert rig.run(700).sizes == {"prefill": 1, "decode": 1}
    assert rig.missed() < 0.01


def test_one_pool_is_sized_for_both_phases():
    rig = Rig(traffic((900, 4)), slo=(2, 0.09), decode=1)
    assert 3 <= rig.run(900).sizes["decode"] <= 7
    assert rig.missed(since=400) < 0.02


def test_a_limit_on_sequences_is_found_and_sized_for():
    rig = Rig(traffic((900, 4, 100, 100)), engine=replace(ENGINE, max_sequences=4), slo=(2, 1), prefill=1, decode=1)
    assert 4 <= rig.run(900).sizes["decode"] <= 8
    assert rig.missed(since=500) < 0.02


def test_under_a_budget_gpus_move_to_the_pool_that_needs_them():
    rig = Rig(traffic((500, 6, 2500, 30), (700, 6, 200, 500)), goal={"gpu_budget": 6})
    first, second = rig.run(500), rig.run(1200)
    assert (first.sizes, first.reason) == ({"prefill": 5, "decode": 1}, Reason.OVER_BUDGET)
    assert "budget of 6 GPUs" in first.message
    assert second.sizes["decode"] >= 4
    assert all(sum(decision.sizes.values()) <= 6 for _, decision in rig.history)


def test_at_the_maximum_it_says_so():
    decision = Rig(traffic((200, 15)), most=3).run(200)
    assert (decision.sizes["prefill"], decision.reason) == (3, Reason.AT_MAXIMUM)
    assert "prefill pool needs more than its replicas.max" in decision.message


@pytest.mark.parametrize(("slo", "field"), [((0.1, 0.06), "timeToFirstToken"), ((2, 0.01), "timePerOutputToken")])
def test_an_objective_that_no_count_can_meet_is_reported_and_not_chased(slo, field):
    rig = Rig(traffic((600, 3)), slo=slo)
    decision = rig.run(600)
    assert decision.reason is Reason.UNREACHABLE
    assert f"No replica count meets {field}" in decision.message
    assert max(rig.sizes("prefill") + rig.sizes("decode")) <= 4


def test_with_no_objective_latency_stays_near_an_idle_engines():
    rig = Rig(traffic((900, 9)), slo=(None, None))
    assert sum(rig.run(900).sizes.values()) <= 10
    rig.fleet.scenario = replace(rig.fleet.scenario, time_to_first_token=1.5, time_per_output_token=0.065)
    assert rig.missed(since=400) < 0.01


def test_an_idle_deployment_goes_to_zero_and_held_requests_wake_it():
    rig = Rig(traffic((200, 1), (600, 0), (300, 1)), least=0, slo=(100, 0.1))
    assert rig.run(450).sizes == {"prefill": 1, "decode": 1}
    assert (rig.run(795).sizes, rig.decision.reason) == ({"prefill": 0, "decode": 0}, Reason.IDLE)
    assert min(rig.run(810).sizes.values()) >= 1
    rig.run(1100)
    assert rig.missed() == 0


def test_after_a_restart_it_sizes_at_once_from_what_it_stored_and_drops_nothing():
    rig = Rig(traffic((600, 8)), prefill=4, decode=2)
    before = rig.run(400)
    stored = packed(rig.autoscaler.memory)
    assert unpacked(stored) == rig.autoscaler.memory
    rig.autoscaler = Autoscaler(unpacked(stored))
    after = rig.run(410)
    assert after.reason is Reason.SIZED
    assert after.basis.start_up == before.basis.start_up
    assert all(after.sizes[pool] >= size for pool, size in before.sizes.items())


@pytest.mark.parametrize("text", [None, "", "not base64!", "aGVsbG8=", "eJyrVipLLSrOzM9TsjKqBQAiRgTF"])
def test_a_memory_that_cannot_be_read_is_learned_again(text):
    assert unpacked(text) == Autoscaler().memory
