"""The agent's and coordinator's half of recovery within the process, with a script that needs no torch."""

import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

import oarlock_workers
from oarlock.coordinator.policy import Timing
from tests.agent.harness import LocalJob

RING = [sys.executable, "-S", Path(__file__).with_name("ring.py"), "library"]
QUICK = Timing(beat=0.2, silence=20, settle=0.05, slow=1)


def ring(folder, timing=QUICK, **options):
    env = {"PYTHONPATH": str(Path(oarlock_workers.__file__).parents[1])}
    return LocalJob(RING, folder, env=env, timing=timing, **options)


def stepping(job, workers, after=0):
    """Waits until a later generation of this size has committed steps, and returns its number."""

    def steady():
        number, members = job.generation, [job.job.members.get(each.name) for each in job.trainers]
        moving = all(each and each.progress and each.progress.phase != "start" for each in members)
        return number > after and len(members) == workers and moving and number == job.generation and number

    return job.wait(steady)


def pids(workers):
    return {process.pid for worker in workers for process in worker.processes().values()}


def finish(job):
    (job.folder / "finish").touch()
    assert job.wait_for_end().succeeded
    assert "state lost" not in job.logs()


@pytest.mark.parametrize(("kill", "reason"), [("kill_process", "Killed"), ("kill_worker", "WorkerLost")])
@pytest.mark.parametrize("rank", [0, 2])
def test_survivors_go_on_in_their_processes_without_waiting_for_the_replacement(tmp_path, kill, reason, rank):
    with ring(tmp_path, min=2, max=3, max_restarts=0) as job:
        first = stepping(job, 3)
        survivors = job.trainers
        victim = survivors.pop(rank)
        before = pids(survivors)
        (tmp_path / "cold").touch()
        getattr(job, kill)(victim)
        assert stepping(job, 2) == first + 1
        (tmp_path / "cold").unlink()
        assert stepping(job, 3) == first + 2
        assert pids(survivors) == before
        assert [(each.cause, each.reason, each.rank) for each in job.status.failures] == [
            ("Infrastructure", reason, rank)
        ]
        finish(job)


def test_below_the_minimum_survivors_wait_and_only_the_dead_process_restarts(tmp_path):
    with ring(tmp_path, min=1, processes=3) as job:
        first = stepping(job, 1)
        before = pids(job.trainers)
        (tmp_path / "rank-1").write_text("exit 1 KeyError: 'label'")
        stepping(job, 1, after=first)
        assert len(before & pids(job.trainers)) == 2
        assert [(each.cause, each.rank, each.message) for each in job.status.failures] == [
            ("User", 1, "KeyError: 'label'")
        ]
        finish(job)


def test_all_workers_can_be_exchanged_by_resizes_and_no_step_is_lost(tmp_path):
    with ring(tmp_path, min=1, max=3, workers=1) as job:
        stepping(job, 1)
        [original] = job.trainers
        job.resize(3)
        stepping(job, 3)
        job.resize(2, leavers=[original])
        stepping(job, 2)
        assert original.agent.wait(60) == 0
        assert re.search(r"rank 2 of 2 step \d+", original.log), "it took part in the hand-over"
        finish(job)
        assert not job.status.failures
        assert [event.message for event in job.events] == ["From 1 to 3 workers", "From 3 to 2 workers"]


def test_a_survivor_that_does_not_fit_the_multiple_waits_as_a_spare(tmp_path):
    with ring(tmp_path, min=2, max=4, multiple_of=2) as job:
        stepping(job, 4)
        *survivors, victim = job.trainers
        before = pids(survivors)
        (tmp_path / "cold").touch()
        job.kill_process(victim)
        stepping(job, 2)
        (tmp_path / "cold").unlink()
        stepping(job, 4)
        assert pids(survivors) == before
        finish(job)


@pytest.mark.parametrize(("minimum", "saves"), [(1, False), (2, True)])
def test_a_drained_worker_hands_over_or_else_all_save(tmp_path, minimum, saves):
    with ring(tmp_path, min=minimum, max=2, max_restarts=0) as job:
        first = stepping(job, 2)
        drained = job.trainers[0]
        job.drain(drained)
        drained.agent.wait(60)
        stepping(job, 2, after=first)
        assert ("saved step" in drained.log) == saves
        assert job.status.restarts.model_dump() == {"user": 0, "infrastructure": 0, "preemption": 1}
        finish(job)


def test_a_preempted_job_saves_first_and_its_next_processes_learn_that_it_had_trained(tmp_path):
    with ring(tmp_path, min=2) as job:
        stepping(job, 2)
        job.preempt()
        [saved] = set(re.findall(r"saved step (\d+)", job.logs()))
        assert job.status.progress.checkpoint_step == job.step == int(saved)
        job.resize(2)
        job.wait(lambda: job.logs().count("state lost") == 2)


def test_a_worker_deleted_while_the_operator_is_down_has_the_job_save(tmp_path):
    with ring(tmp_path, min=2) as job:
        first = stepping(job, 2)
        drained, other = job.trainers
        job.stop_coordinator()
        job.drain(drained)
        assert drained.agent.wait(60) == 128 + signal.SIGTERM
        assert "saved step" in other.log
        job.start_coordinator()
        stepping(job, 2, after=first)
        finish(job)


@pytest.mark.parametrize("trouble", ["hang", "deaf"])
def test_a_hung_rank_is_named_and_restarted(tmp_path, trouble):
    with ring(tmp_path, min=2, max=3) as job:
        first = stepping(job, 3)
        hung = job.trainers[1].processes()[0]
        (tmp_path / "rank-1").write_text(trouble)
        job.wait(lambda: not (tmp_path / "rank-1").exists())
        job.set_policy(hang_seconds=2, recovery_seconds=3)
        job.wait(lambda: job.status.failures)
        job.set_policy(hang_seconds=300)
        stepping(job, 3, after=first)
        assert [(each.reason, each.rank) for each in job.status.failures] == [("Hung", 1)]
        assert not hung.is_running()
        finish(job)


def test_a_slow_rank_is_named_and_on_request_replaced(tmp_path):
    with ring(tmp_path, min=2, max=3, replace_slow=True) as job:
        stepping(job, 3)
        slow = job.trainers[2]
        (tmp_path / "rank-2").write_text("slow")
        assert slow.agent.wait(60) == 0
        (tmp_path / "rank-2").unlink()
        assert job.events[0].reason == "SlowRank"
        assert job.events[0].message.startswith("Rank 2 (pod worker-2 on node node-2) takes")
        stepping(job, 3)
        finish(job)


def test_training_goes_on_without_the_operator_and_reports_its_progress_afterwards(tmp_path):
    with ring(tmp_path, min=2) as job:
        first = stepping(job, 2)
        workers = job.trainers
        job.stop_coordinator()
        (tmp_path / "finish").touch()
        job.wait(lambda: not pids(workers))
        job.start_coordinator()
        assert job.wait_for_end().succeeded
        assert (job.generation, job.status.failures) == (first, [])
        assert f"finished at step {job.step}" in job.logs()


def test_fifty_recoveries_leave_the_agent_no_bigger(tmp_path):
    with ring(tmp_path, min=2, nodes=lambda serial: "", backoff_seconds=0, timing=Timing(beat=0.05, silence=20)) as job:
        number = stepping(job, 2)
        victim = job.trainers[1]
        agent, sizes = psutil.Process(victim.agent.pid), []
        for _ in range(50):
            job.kill_process(victim)
            number = stepping(job, 2, after=number)
            sizes.append((agent.num_fds(), agent.num_threads(), agent.memory_info().rss))
        early, late = [[min(column) for column in zip(*part, strict=True)] for part in (sizes[:10], sizes[-10:])]
        assert late[:2] == early[:2]
        assert late[2] - early[2] < 2**20
        assert job.status.restarts.infrastructure == 50
        finish(job)
