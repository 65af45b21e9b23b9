"""Ranks that freeze, hang or lag are named, and the others go on without a restart."""

import sys
from pathlib import Path

import psutil
import pytest

from oarlock.coordinator.policy import Timing
from tests.training.rig import Trial, run_ranks

STEPS = 12


def test_a_rank_stopped_with_sigstop_is_named_and_ended_and_its_peer_wakes_from_the_collective(tmp_path, undisturbed):
    trial = Trial([sys.executable], tmp_path, steps=STEPS)
    trial.inject("stop", at="backward", step=5, rank=0)
    with trial.job(min=1, max=2, timing=Timing(beat=0.2, silence=3, settle=60)) as job:
        assert job.wait_for_end().succeeded
        (fault,), (failure,) = trial.records("fault"), job.status.failures
    assert (failure.reason, failure.rank, failure.pod) == ("Frozen", 0, fault["worker"])
    assert not psutil.pid_exists(fault["pid"])
    assert trial.records("commit", step=5)[0]["pid"] == trial.records("commit", step=4, rank=1)[0]["pid"]
    trial.assert_matches(undisturbed)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_hung_rank_is_named_but_not_one_in_a_long_first_step_or_evaluation(python, tmp_path, undisturbed, layout):
    trial = Trial(python, tmp_path, steps=STEPS, layout=layout, linger=3.5)
    if layout == "ddp":
        trial.inject("linger", at="forward", step=1, rank=0)
        trial.inject("linger", at="committed", step=3, rank=2)
    trial.inject("hang", at="forward", step=9, rank=1)
    with trial.job(min=2, max=3, hang_seconds=2.5, timing=Timing(beat=0.1, silence=20)) as job:
        assert job.wait_for_end().succeeded
        (failure,) = job.status.failures
    assert (failure.reason, failure.rank, failure.pod) == (
        "Hung",
        1,
        trial.records("fault", action="hang")[0]["worker"],
    )
    assert trial.records("commit", step=8)[0]["generation"] == trial.records("commit", step=1)[0]["generation"]
    trial.assert_matches(undisturbed)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_persistently_slow_rank_is_named_although_all_ranks_take_as_long_for_a_step(python, tmp_path, layout):
    trial = Trial(python, tmp_path, steps=10**6, layout=layout)
    (tmp_path / "slow-2").touch()
    with trial.job(min=3, timing=Timing(beat=0.1, silence=20, slow=1)) as job:
        assert job.wait(lambda: job.status.slow_worker).startswith("Rank 2 ")


def test_a_transfer_that_is_cut_half_way_wakes_both_its_ends(python):
    for code, output in run_ranks([*python, str(Path(__file__).with_name("cut_transfers.py"))], 2):
        assert code == 0, output
