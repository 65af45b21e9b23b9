import json
import re
import signal
import sys
from pathlib import Path

import pytest

from oarlock.coordinator.policy import Timing
from tests.agent.harness import LocalJob

RING = [sys.executable, "-S", Path(__file__).with_name("ring.py")]
SHOW_ENVIRONMENT = "import json, os; json.dump(dict(os.environ), open(f\"env-{os.environ['RANK']}\", 'w'))"


def running(job, generation, ranks):
    return job.wait(lambda: len(re.findall(rf"generation {generation} rank \d+ of {ranks} ", job.logs())) == ranks)


def finish(job):
    (job.folder / "finish").touch()
    return job.wait_for_end()


def test_each_gpu_gets_a_process_with_the_environment_of_torchrun(tmp_path):
    command = [sys.executable, "-S", "-c", SHOW_ENVIRONMENT]
    with LocalJob(command, tmp_path, min=2, processes=None, agent_options=["--gpus=2"]) as job:
        assert job.wait_for_end().succeeded
        assert [worker.agent.returncode for worker in job.workers.values()] == [0, 0]
    seen = [json.loads((tmp_path / f"env-{rank}").read_text()) for rank in range(4)]
    assert [each["LOCAL_RANK"] + each["GROUP_RANK"] for each in seen] == ["00", "10", "01", "11"]
    assert {(each["WORLD_SIZE"], each["LOCAL_WORLD_SIZE"], each["MASTER_ADDR"]) for each in seen} == {
        ("4", "2", "127.0.0.1")
    }
    assert len({each["MASTER_PORT"] for each in seen}) == 1


@pytest.mark.parametrize(
    "command",
    [
        ["torchrun", "--standalone", "--nproc_per_node", "2", "show.py"],
        [sys.executable, "-m", "torch.distributed.run", "--nnodes=9", "--nproc-per-node=gpu", "-m", "show"],
        ["sh", "-c", "cd . && torchrun --nproc-per-node=2 --master_addr=$MASTER_ADDR show.py"],
    ],
)
def test_torchrun_in_the_command_starts_no_ranks_of_its_own(tmp_path, command):
    (tmp_path / "show.py").write_text("import os; print('rank', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])")
    with LocalJob(command, tmp_path, min=2, processes=None, agent_options=["--gpus=2"]) as job:
        assert job.wait_for_end().succeeded
        assert sorted(re.findall(r"rank \d of \d", job.logs())) == [f"rank {rank} of 4" for rank in range(4)]


@pytest.mark.parametrize(
    ("command", "explanation"),
    [
        (["no-such-program"], "Cannot run 'no-such-program': No such file"),
        (["sh", "-c", f"{sys.executable} deepspeed train.py"], "runs deepspeed, which would start more ranks"),
    ],
)
def test_a_command_that_cannot_work_fails_the_job_without_restarts(tmp_path, command, explanation):
    (tmp_path / "deepspeed").write_text("import time; time.sleep(600)")
    with LocalJob(command, tmp_path, processes=2) as job:
        outcome = job.wait_for_end()
        assert (outcome.succeeded, outcome.reason, job.generation) == (False, "InvalidCommand", 1)
        assert explanation in outcome.message


@pytest.mark.parametrize("rank", [0, 3])
def test_a_crash_is_named_and_all_restart_in_place_at_a_new_address(tmp_path, rank):
    with LocalJob(RING, tmp_path, min=2, processes=2) as job:
        running(job, 1, 4)
        (tmp_path / f"rank-{rank}").write_text("exit 7 ValueError: bad batch")
        running(job, 2, 4)
        assert finish(job).succeeded
        [failure] = job.status.failures
        assert (failure.cause, failure.rank, failure.node, failure.exit_code) == ("User", rank, f"node-{rank // 2}", 7)
        assert failure.message == "ValueError: bad batch"
        assert [*job.workers] == ["worker-0", "worker-1"]
        assert "ValueError: bad batch" in job.workers[failure.pod].log
        addresses = set(re.findall(r"generation (\d) .* at (\S+)", job.logs()))
        assert len(addresses) == len({address for _, address in addresses}) == 2


@pytest.mark.parametrize("rank", [0, 2])
def test_only_the_lost_worker_is_replaced_and_it_costs_no_budget(tmp_path, rank):
    with LocalJob(RING, tmp_path, min=3, max_restarts=0) as job:
        running(job, 1, 3)
        job.kill_worker(job.trainers[rank])
        running(job, 2, 3)
        assert {worker.name for worker in job.trainers} == {f"worker-{n}" for n in range(4) if n != rank}
        assert [(each.cause, each.reason, each.rank) for each in job.status.failures] == [
            ("Infrastructure", "WorkerLost", rank)
        ]
        assert finish(job).succeeded


def test_errors_spend_the_budget_one_for_each_attempt(tmp_path):
    with LocalJob([sys.executable, "-S", "-c", "1 / 0"], tmp_path, min=2, processes=2, max_restarts=2) as job:
        outcome = job.wait_for_end()
        assert (outcome.reason, job.generation, job.status.restarts.user) == ("RestartsExhausted", 3, 2)
        assert outcome.message.endswith("ZeroDivisionError: division by zero")
        assert [worker.agent.returncode for worker in job.workers.values()] == [1, 1]


def test_preemption_gives_notice_and_spends_no_budget(tmp_path):
    with LocalJob(RING, tmp_path, min=2, max_restarts=0) as job:
        for generation in (1, 2):
            running(job, generation, 2)
            job.preempt()
            job.resize(2)
        running(job, 3, 2)
        job.drain(job.trainers[0])
        running(job, 4, 2)
        assert finish(job).succeeded
        assert job.status.restarts.model_dump() == {"user": 0, "infrastructure": 0, "preemption": 3}
        assert job.logs().count("saved on SIGTERM") >= 3


def test_an_elastic_job_restarts_at_each_new_size(tmp_path):
    with LocalJob(RING, tmp_path, min=1, max=3, workers=2, max_restarts=0) as job:
        running(job, 1, 2)
        job.resize(3)
        running(job, 2, 3)
        job.resize(1)
        running(job, 3, 1)
        assert finish(job).succeeded
        assert not job.status.failures


def test_a_stopped_rank_is_named_and_killed(tmp_path):
    with LocalJob(RING, tmp_path, min=2, timing=Timing(beat=0.2, silence=3)) as job:
        running(job, 1, 2)
        process = job.trainers[1].processes()[0]
        process.send_signal(signal.SIGSTOP)
        running(job, 2, 2)
        assert [(each.reason, each.rank) for each in job.status.failures] == [("Frozen", 1)]
        assert not process.is_running()


def test_a_frozen_worker_is_fenced_and_ends_its_processes_when_it_wakes(tmp_path):
    with LocalJob(RING, tmp_path, min=2, timing=Timing(beat=0.2, silence=3)) as job:
        running(job, 1, 2)
        frozen = job.trainers[0]
        process = frozen.processes()[0]
        job.freeze(frozen)
        running(job, 2, 2)
        assert frozen.name in job.status.membership.fenced
        job.thaw(frozen)
        assert frozen.agent.wait(60) == 1
        assert not process.is_running()
        assert finish(job).succeeded
        assert job.generation == 2


def test_dropped_connections_and_a_new_operator_disturb_nothing(tmp_path):
    with LocalJob(RING, tmp_path, min=3) as job:
        running(job, 1, 3)
        for disturb in (
            lambda: job.drop_connections(job.trainers[1]),
            job.drop_connections,
            lambda: (job.stop_coordinator(), job.start_coordinator()),
        ):
            disturb()
            job.wait(lambda: all(member.current for member in job.job.members.values()))
        assert finish(job).succeeded
        assert (job.generation, job.status.failures) == (1, [])


def test_a_crash_while_the_operator_is_down_is_handled_when_it_returns(tmp_path):
    with LocalJob(RING, tmp_path, min=2) as job:
        running(job, 1, 2)
        workers = job.trainers
        job.stop_coordinator()
        (tmp_path / "rank-1").write_text("exit 3 boom")
        job.wait(lambda: not any(worker.processes() for worker in workers))
        job.start_coordinator()
        running(job, 2, 2)
        assert [(each.rank, each.exit_code) for each in job.status.failures] == [(1, 3)]


def test_what_a_rank_started_is_killed_with_it(tmp_path):
    with LocalJob(["sh", "-c", "sleep 600 & echo $! > child; exit 2"], tmp_path, fatal_exit_codes=(2,)) as job:
        assert job.wait_for_end().reason == "FatalExitCode"
    stat = Path(f"/proc/{(tmp_path / 'child').read_text().strip()}/stat")
    assert not stat.exists() or ") Z" in stat.read_text()
