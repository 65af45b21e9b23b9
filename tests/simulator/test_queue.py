import json
import random

import pytest
from click.testing import CliRunner

from oarlock.cli.simulate import simulate
from oarlock.simulator.job_trace import Job, read_jobs
from oarlock.simulator.queue import POLICIES, simulate_queue
from oarlock.simulator.table import TraceError

HEADER = "job_id,arrival_s,service_sec,gpu_count\n"
CLEAN = HEADER + "a,0,10000.5,32\nb,1000,100,8\n"


@pytest.fixture
def trace(tmp_path):
    def write(content):
        path = tmp_path / "jobs.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def run(*arguments):
    return CliRunner().invoke(simulate, ["queue", *map(str, arguments)])


@pytest.mark.parametrize(("policy", "delays"), [("strict-fifo", [0, 90, 180]), ("best-effort-fifo", [0, 90, 0])])
def test_only_best_effort_lets_a_small_job_pass_a_blocked_one(policy, delays):
    assert simulate_queue([Job(0, 100, 8), Job(10, 100, 16), Job(20, 50, 1)], 2, policy).delays == delays


def test_the_baselines_pack_by_best_fit():
    jobs = [Job(0, 100, 4), Job(1, 100, 6), Job(2, 100, 2), Job(3, 100, 4)]
    assert simulate_queue(jobs, 2, "strict-fifo").delays == [0, 0, 0, 0]


@pytest.mark.parametrize(("policy", "delays"), [("oarlock", [160, 0]), ("oarlock-no-yield", [0, 5000])])
def test_a_paused_job_loses_the_pause_and_a_minute_to_resume(policy, delays):
    assert simulate_queue([Job(0, 10000, 8), Job(5000, 100, 8)], 1, policy).delays == delays


def test_oarlock_beats_both_orders_on_a_heavy_tailed_trace():
    rng, now, jobs = random.Random(0), 0.0, []
    for _ in range(800):
        now += rng.expovariate(1 / 700)
        jobs.append(Job(now, min(rng.lognormvariate(6, 2.2), 86400), rng.choice([1, 1, 1, 2, 4, 8, 8, 12, 32])))
    figures = {policy: simulate_queue(jobs, 8, policy).figures for policy in POLICIES}
    assert figures["oarlock"]["mean_delay_s"] < figures["best-effort-fifo"]["mean_delay_s"] / 2
    assert figures["best-effort-fifo"]["mean_delay_s"] < figures["strict-fifo"]["mean_delay_s"]
    assert figures["oarlock"]["worst_large_gang_delay_s"] < figures["best-effort-fifo"]["worst_large_gang_delay_s"]


def test_jobs_of_no_length_and_jobs_that_arrive_together_all_finish():
    for policy in POLICIES:
        assert simulate_queue([Job(0, 0, 8), Job(0, 0, 8), Job(0, 5, 8), Job(0, 5, 8)], 1, policy).delays == [
            0,
            0,
            0,
            5,
        ]


def test_the_command_prints_json_or_a_table_and_draws_a_picture(trace, tmp_path):
    policies = json.loads(run("--trace", trace(CLEAN), "--nodes", 4, "--json").output)["policies"]
    assert list(policies) == list(POLICIES)
    assert (policies["oarlock"]["mean_delay_s"], policies["oarlock"]["worst_large_gang_delay_s"]) == (80, 160)
    assert policies["strict-fifo"]["utilisation"] == pytest.approx((10000.5 * 32 + 800) / (10100.5 * 32), abs=1e-4)

    result = run("--trace", trace(CLEAN), "--nodes", 4, "--policy", "oarlock", "--plot", tmp_path / "delays.svg")
    assert "Simulated: 2 jobs" in result.output and "fifo" not in result.output
    assert "Mean delay" in (tmp_path / "delays.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("--nodes", 3), "use at least 4 nodes"),
        (("--nodes", 0), "not in the range"),
        (("--nodes", 4, "--plot", "delays.txt"), "must end in .png"),
        (("--nodes", 4, "--plot", "no/such/delays.png"), "there is no folder"),
    ],
)
def test_the_command_refuses_what_cannot_work(trace, arguments, complaint):
    result = run("--trace", trace(CLEAN), *arguments)
    assert result.exit_code and complaint in result.output


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("10000.5", "10.000,5"),
        "Jobs in May\n\n" + CLEAN.upper() + ",,,\n\n",
        'GPU Count, Arrival (s), service_sec\n8, 1500, 100\n0, 7, 7\n32.0, 500, "10,000.5"\n',
        CLEAN + "Total,1000,10100.5,40\n",
        CLEAN.replace("b,", HEADER + "b,"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, content):
    assert read_jobs(trace(content)) == [Job(0, 10000.5, 32), Job(1000, 100, 8)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "has no column arrival_s"),
        ("arrival_s,gpu_count\n1,1\n", "has no column service_sec:"),
        (HEADER, "has no job"),
        (HEADER + "a,0,soon,1\n", "line 2: service_sec is 'soon', which is not a number"),
        (HEADER + "a,0,nan,1\n", "not a number"),
        (HEADER + "a,0,-5,1\n", "must be from 0"),
        (HEADER + "a,0,5,1.5\n", "not a whole number"),
        (HEADER + 'a,0,"1,234",1\n', "decimals or thousands"),
        (HEADER + "a,0,5\n", "line 2: 3 values under a header of 4"),
        (HEADER + "a,0,5,5,1\n", "line 2: 5 values"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_the_line_and_the_cause(trace, content, complaint):
    with pytest.raises(TraceError, match=complaint):
        read_jobs(trace(content))
