"""Real processes under real agents: resizing and crashes leave the result as it would have been."""

from collections import Counter

import pytest

from oarlock.coordinator.policy import Timing
from tests.training.rig import Trial
from tests.training.toy import SAMPLES

STEPS = 40  # eight epochs


def succeed(trial, job):
    trial.allow(STEPS)
    assert job.wait_for_end().succeeded
    assert sorted(trial.losses()) == list(range(1, STEPS + 1))


def events(job, reason):
    return [event.message for event in job.events if event.reason == reason]


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hsdp"])
def test_a_run_taken_from_3_to_2_to_4_workers_with_kills_matches_an_undisturbed_one(
    python, tmp_path, undisturbed, layout
):
    trial = Trial(python, tmp_path, steps=STEPS, limit=3, layout=layout)
    with trial.job(min=2, max=4, workers=3) as job:
        job.wait(lambda: trial.settled(3))
        job.resize(2, leavers=job.trainers[:1])
        shrunk = job.wait(lambda: trial.settled(2))
        job.resize(4)
        grown = job.wait(lambda: trial.settled(4))
        assert (shrunk["origin"], grown["origin"]) == ("memory", "memory")
        commits = Counter((each["step"], each["rank"]) for each in trial.records("commit"))
        assert set(commits.values()) == {1}, "a resize took a step twice"

        for action, point, rank in [("kill", "backward", 0), ("kill", "reduced", 3)]:
            before, step = trial.settled(4), trial.step + 3
            trial.inject(action, at=point, step=step, rank=rank)
            trial.allow(step)
            job.wait(lambda before=before: trial.settled(4, after=before["generation"]))
        before = trial.settled(4)
        job.kill_worker(job.trainers[0])
        job.wait(lambda: trial.settled(4, after=before["generation"]))
        succeed(trial, job)
        assert job.status.restarts.user == 0
        progress = job.status.progress
        assert (progress.step, progress.loss) == (STEPS, pytest.approx(undisturbed.losses()[STEPS], abs=1e-4))
        assert progress.samples_per_second > 0

    trial.assert_matches(undisturbed)
    assert trial.samples_by_epoch() == {epoch: Counter(range(SAMPLES)) for epoch in range(8)}
    origins = {each["origin"] for each in trial.records("commit")}
    assert origins == ({"start", "memory", "snapshot"} if layout == "fsdp" else {"start", "memory"})
    assert len({each["pid"] for each in trial.records("commit")}) == 3 + 2 + 3, "a survivor was restarted"


@pytest.mark.parametrize(("layout", "held_back"), [("ddp", "wait"), ("hsdp", "miss")])
def test_ranks_that_a_kill_leaves_one_step_apart_go_on_from_the_later_step(
    python, tmp_path, undisturbed, layout, held_back
):
    trial = Trial(python, tmp_path, steps=STEPS, limit=8, layout=layout)
    # Under HSDP these two hold the same shard, so the step is whole only if rank 2 catches up.
    trial.inject(held_back, at="reduced", step=6, rank=2)
    trial.inject("kill later", at="committed", step=6, rank=0)
    with trial.job(min=3, max=4, replace=False) as job:
        job.wait(lambda: trial.records("commit", step=7))
        succeed(trial, job)
    assert len(trial.records("commit", step=6)) == 3
    assert trial.records("commit", step=7)[0]["origin"] == "memory"
    trial.assert_matches(undisturbed)


def test_a_sharded_run_survives_losing_a_node_with_two_workers_from_snapshots_on_other_nodes(
    python, tmp_path, undisturbed
):
    trial = Trial(python, tmp_path, steps=STEPS, limit=5, layout="fsdp")
    with trial.job(min=2, max=4, nodes=lambda serial: f"node-{serial // 2}", replace=False) as job:
        job.wait(lambda: len(trial.records("commit", step=5)) == 4)
        for worker in [worker for worker in job.trainers if worker.node == "node-0"]:
            job.kill_worker(worker)
        assert job.wait(lambda: trial.settled(2))["origin"] == "snapshot"
        succeed(trial, job)
        assert events(job, "RestoredFromSnapshot")
    trial.assert_matches(undisturbed)


def test_workers_of_two_processes_below_their_minimum_wait_with_their_state_and_finish_again_after_a_kill(
    python, tmp_path, undisturbed
):
    trial = Trial(python, tmp_path, steps=STEPS, run={"loader_workers": 1})
    trial.inject("error", at="forward", step=4, rank=1)
    trial.inject("kill", at="finish", step=STEPS, rank=0)
    with trial.job(min=2, processes=2) as job:
        succeed(trial, job)
        assert job.status.restarts.user == 1
        assert "ZeroDivisionError" in job.status.failures[-1].message
    assert {each["world"] for each in trial.records("commit")} == {4}
    assert trial.records("finish", rank=0, origin="memory")
    trial.assert_matches(undisturbed)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_with_all_memory_lost_and_no_checkpoint_the_job_fails_rather_than_start_over(python, tmp_path, layout):
    trial = Trial(python, tmp_path, steps=STEPS, limit=4, layout=layout, seeded=False)
    with trial.job(min=2) as job:
        job.wait(lambda: job.step == 4)
        for worker in job.trainers:
            job.kill_worker(worker)
        outcome = job.wait_for_end()
    assert (outcome.succeeded, outcome.reason) == (False, "StateLost")
    assert "after step 4" in outcome.message
    assert len(trial.records("commit", step=1)) == 2


def test_with_all_memory_lost_the_job_resumes_from_storage_and_preemption_loses_no_step(python, tmp_path, undisturbed):
    trial = Trial(python, tmp_path, steps=STEPS, limit=7, layout="fsdp", run={"checkpoint_every": 5})
    with trial.job(min=2, max=3, workers=2, env={"OARLOCK_CHECKPOINT_URI": str(tmp_path / "checkpoints")}) as job:
        job.wait(lambda: job.step == 7 and job.status.progress.checkpoint_step == 5)
        before = trial.settled(2)
        for worker in job.trainers:
            job.kill_worker(worker)
        resumed = job.wait(lambda: trial.settled(2, after=before["generation"]))
        assert (resumed["origin"], resumed["step"]) == ("storage", 6)
        job.wait(lambda: events(job, "RestoredFromStorage") and len(trial.records("commit", step=7)) == 4)

        job.preempt()
        stopped_at = trial.step
        job.resize(3)
        resumed = job.wait(lambda: trial.settled(3))
        assert (resumed["origin"], resumed["step"]) == ("storage", stopped_at + 1)
        succeed(trial, job)
    trial.assert_matches(undisturbed)


@pytest.mark.parametrize(("layout", "micro"), [("ddp", 3), ("fsdp", 6)])  # so both ranks make a pass in every step
def test_memory_threads_and_descriptors_stay_flat_over_50_recoveries(python, tmp_path, layout, micro):
    # The state is 2.6 MB, so leaking even a third of it each time would show.
    trial = Trial(python, tmp_path, steps=10**6, limit=1, layout=layout, hidden=5000, micro=micro)
    timing = Timing(beat=0.1, silence=20, settle=0, blame=0.2)
    with trial.job(min=2, timing=timing, max_restarts=100, backoff_seconds=0) as job:
        for turn in range(50):
            before = job.wait(lambda: trial.settled(2))
            other = [worker.name for worker in job.trainers].index("worker-0") ^ 1
            step = trial.records("commit")[-1]["step"] + 1
            trial.inject("break" if turn % 10 else "kill", at="forward", step=step, rank=other)
            trial.allow(step)
            job.wait(lambda before=before: trial.settled(2, after=before["generation"]))
            job.wait(lambda step=step: len(trial.records("commit", step=step)) >= 2)
    survivor = trial.records("commit", worker="worker-0")
    assert len({each["pid"] for each in survivor}) == 1
    early, late = survivor[10:20], survivor[-10:]
    for figure, slack in [("threads", 0), ("descriptors", 0), ("memory", 20 << 20)]:
        assert min(each[figure] for each in late) <= max(each[figure] for each in early) + slack, figure
