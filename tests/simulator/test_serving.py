import json
import math
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from oarlock.cli.simulate import simulate
from oarlock.simulator.serving import policies
from oarlock.simulator.serving.clairvoyant import clairvoyant
from oarlock.simulator.serving.fleet import Fleet, Scenario
from oarlock.simulator.serving.policies import Dynamo, Hpa, Kpa, Oarlock, Schedule
from oarlock.simulator.serving.replay import replay
from oarlock.simulator.serving.scenarios import fixed
from oarlock.simulator.serving.tuning import tune
from oarlock.simulator.serving.workload import Workload
from tests.autoscaler.rig import ENGINE, traffic

ONE_EACH = {"prefill": 1, "decode": 1}


def scenario(workload, sizes=ONE_EACH, engine=ENGINE, start_up=60):
    return Scenario(workload, engine, 2, 0.06, start_up, sizes)


def requests(*rows, seconds=600):
    return Workload(*(np.array(column) for column in zip(*rows, strict=True)), seconds)


def token_by_token(rows):
    """When each answer ends on one decode engine, whose requests get their first tokens at the given times."""
    now, waiting, running, ends = 0, [*enumerate(rows)], {}, {}
    while waiting or running:
        now = now if running else max(now, waiting[0][1][0])
        while waiting and waiting[0][1][0] <= now:
            number, (_, prompt, output) = waiting.pop(0)
            running[number] = [prompt + 1, output - 1]
        now += ENGINE.step_seconds(len(running), sum(context for context, _ in running.values()))
        for number, state in [*running.items()]:
            state[:] = state[0] + 1, state[1] - 1
            if not state[1]:
                ends[number] = now
                del running[number]
    return [ends[number] for number in range(len(rows))]


def test_answers_take_as_long_as_in_a_replay_of_every_token():
    workload = traffic((60, 3))
    outcome = fixed(scenario(workload), {"prefill": 9, "decode": 1})
    firsts = workload.arrivals + outcome.first_token
    order = np.argsort(firsts)
    ends = token_by_token([*zip(firsts[order], workload.prompts[order], workload.outputs[order], strict=True)])
    expected = (ends - firsts[order]) / (workload.outputs[order] - 1)
    assert outcome.per_token[order] == pytest.approx(expected, rel=0.04)


def test_one_prefill_engine_queues_as_theory_says():
    workload = traffic((6000, 2, 1000, 20))
    workload = replace(workload, prompts=np.full(len(workload), 1000))
    work = ENGINE.prefill_seconds(1000)
    wait = 2 * work**2 / (2 * (1 - 2 * work))  # Pollaczek and Khinchine
    outcome = fixed(scenario(workload, engine=replace(ENGINE, per_step=0.5)), ONE_EACH)
    assert outcome.first_token.mean() == pytest.approx(work + wait, rel=0.1)


def test_a_prompt_on_a_decode_engine_holds_up_its_answers():
    lone, disturbed = (fixed(scenario(requests((0, 10, 101), *more)), {"decode": 1}) for more in ([], [(1, 5000, 1)]))
    assert disturbed.per_token[0] - lone.per_token[0] == pytest.approx(ENGINE.prefill_seconds(5000) / 100, rel=0.02)


def test_a_repeated_prefix_is_not_computed_again():
    workload = replace(requests((0, 5120, 5), (10, 5120, 5)), blocks=[tuple(range(10)), (*range(9), 99)])
    first, second = fixed(scenario(workload), {"prefill": 3, "decode": 1}).first_token
    assert second < first / 5


def test_a_replica_costs_gpus_from_its_start_up_until_it_has_drained():
    plan = Schedule({"decode": [1, 2, 2, 2, 1]}, interval=50)
    outcome = replay(scenario(requests((109, 10, 9000), (190, 10, 2001)), {"decode": 1}), plan)
    [(_, start, end)] = [life for life in outcome.lives if life[1]]
    assert (start, end) == (50, pytest.approx(190 + 2000 * ENGINE.step_seconds(1, 1010), abs=0.1))


def test_requests_that_wait_too_long_are_refused_and_count_as_missed():
    figures = fixed(scenario(traffic((200, 20))), ONE_EACH).figures()
    assert figures["missed_share"] > figures["refused_share"] > 0.3


def sizes_under(policy, readings, size=4):
    """Starting replicas never become ready."""
    fleet, sizes = Fleet(scenario(requests((1e6, 1, 1), seconds=1e6), {"decode": size}, start_up=1e9)), []
    for tick, reading in enumerate(readings, 1):
        fleet.run_until(tick * policy.interval)
        fleet.reading = reading
        fleet.resize("decode", policy.sizes(fleet)["decode"])
        sizes.append(fleet.size("decode"))
    return sizes


def test_hpa_has_a_tolerance_a_limit_going_up_and_five_minutes_of_memory():
    def hpa(readings):
        return sizes_under(Hpa({"decode": 1}, lambda fleet, _: fleet.reading, 1), readings)

    assert hpa([4.3, 3.7, 6, 6]) == [4, 4, 6, 6]
    assert hpa([100, 100]) == [8, 16]
    assert hpa([4] + [1] * 20)[-2:] == [4, 1]


def test_kpa_panics_on_a_burst_and_shrinks_only_after_a_calm_minute(monkeypatch):
    monkeypatch.setattr(policies, "concurrency", lambda fleet, _: fleet.reading)
    sizes = sizes_under(Kpa({"decode": 1}), [4] * 30 + [12] * 3 + [0] * 35)
    assert sizes[29] == 4
    assert set(sizes[32:62]) == {12}
    assert sizes[-1] <= 2


def test_dynamo_sizes_each_pool_from_the_last_intervals_tokens():
    workload = traffic((180, 10))
    fleet = Fleet(scenario(workload))
    fleet.run_until(180)
    assert Dynamo({"prefill": 1, "decode": 1}).sizes(fleet) == {"prefill": math.ceil(10 * 0.33), "decode": 3}


def test_tuning_spends_the_hours_that_it_is_given_and_foresight_needs_fewer():
    setup = scenario(traffic((400, 2), (200, 3), (200, 4), (400, 2)), {"prefill": 2, "decode": 1})
    ours = replay(setup, Oarlock(setup))
    hours = {pool: ours.gpu_hours(pool) for pool in ONE_EACH}
    tuned = tune(setup, "hpa", "utilisation over 60 s", hours, runs=8).outcome
    assert 0.85 * ours.gpu_hours() < tuned.gpu_hours() <= ours.gpu_hours()
    best = clairvoyant(setup, ours)
    assert best.misses <= ours.misses
    assert best.gpu_hours() < 0.95 * ours.gpu_hours()


@pytest.fixture
def trace(tmp_path):
    workload, path = traffic((200, 1)), tmp_path / "requests.jsonl"
    rows = zip(workload.arrivals * 1000, workload.prompts.tolist(), workload.outputs.tolist(), strict=True)
    keys = ("timestamp", "input_length", "output_length")
    path.write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows))
    return str(path)


def run(*arguments):
    return CliRunner().invoke(simulate, [str(each) for each in arguments], catch_exceptions=False)


def test_the_command_reports_every_policy_and_draws_them(trace, tmp_path):
    result = run("serving", "--trace", trace, "--tuning-runs=2", "--json", "--plot", tmp_path / "plot.svg")
    found = json.loads(result.output)["policies"]
    assert [*found] == ["oarlock", "hpa", "keda", "kpa", "dynamo", "static", "clairvoyant"]
    assert all(0 <= each["missed_share"] <= 1 and each["gpu_hours"] > 0 for each in found.values())
    assert "Prefill replicas" in (tmp_path / "plot.svg").read_text()


def test_a_cluster_is_replayed_as_one_pool_and_as_a_split(trace, tmp_path):
    (tmp_path / "rate.csv").write_text("time_s,requests_per_s\n0,1\n600,5\n1200,1\n")
    jobs = (f"{number * 120},{9000 if number < 4 else 200},{16 if number < 4 else 4}" for number in range(40))
    (tmp_path / "jobs.csv").write_text("\n".join(["arrival_s,service_sec,gpu_count", *jobs]))
    faults = [
        {"node_id": "a", "event_time": day, "event_type": kind}
        for day, kind in ((0.04, "fault_start"), (0.05, "fault_end"))
    ]
    (tmp_path / "faults.json").write_text(json.dumps(faults))
    files = [
        f"--{name}={tmp_path / file}"
        for name, file in (("rate", "rate.csv"), ("jobs", "jobs.csv"), ("faults", "faults.json"))
    ]
    result = run(
        "cluster", "--trace", trace, *files, "--nodes=8", "--peak=3", "--json", "--plot", tmp_path / "plot.png"
    )
    ours, split = json.loads(result.output)["policies"].values()
    assert ours["mean_delay_s"] < split["mean_delay_s"]
    assert ours["scaling_efficiency"] == 0.8
    total, outage = 64 * 4680 / 3600, 8 * 864 / 3600  # The trace's one fault is repeated on every node.
    hours = ("training_work_gpu_hours", "serving_gpu_hours", "idle_gpu_hours")
    assert sum(split[name] for name in hours) == pytest.approx(total - (8 - split["serving_nodes"]) * outage, abs=0.3)
    assert 0.6 < sum(ours[name] for name in hours) / (total - 8 * outage) < 1.01, "pauses and growth cost some work"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ttft=fast", "500ms"),
        ("--peak=nan", "not a number"),
        ("--engine=other", "not built in"),
        ("--from-day=2", "needs --rate"),
        ("--peak=900000", "change --peak"),
    ],
)
def test_a_bad_option_is_named(trace, option, message):
    result = run("serving", "--trace", trace, option)
    assert result.exit_code and message in result.output
