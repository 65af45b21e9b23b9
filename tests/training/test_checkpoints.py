"""Checkpoints, written and read by real processes."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from oarlock_workers.storage import Location
from oarlock_workers.training.checkpoints.shelf import Shelf, step_of
from tests.support.s3 import s3_server
from tests.training import toy
from tests.training.rig import Trial, run_ranks


def saving(python, folder, steps, place, every=None, keep=3, **options):
    run = {"checkpoint": str(place), "checkpoint_every": every, "keep_checkpoints": keep}
    return Trial(python, folder, steps=steps, run=run, **options)


def steps_in(place):
    return [step_of(folder) for folder in Shelf(Location(str(place))).committed()]


def folder_of(place, step):
    (folder,) = place.glob(f"step-{step:010d}-*")
    return folder


@pytest.fixture(scope="module")
def saved(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    saving(python, folder, 12, folder / "checkpoints", every=2, layout="fsdp").complete(3)
    return folder / "checkpoints"


@pytest.fixture
def place(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoints")


def test_a_job_resumes_under_each_layout_in_turn_and_computes_the_same(python, tmp_path):
    reference = Trial(python, tmp_path / "reference", steps=24, plain=True).complete()
    layouts = [
        ("ddp", 3),
        ("fsdp", 3),
        ({"tp": 2}, 2),
        ({"pp": 2}, 2),
        ({"fsdp": 2, "tp": 2}, 4),
        ({"pp": 2, "dp": 2}, 4),
        ("hsdp", 4),
        ("ddp", 1),
    ]
    for turn, (layout, ranks) in enumerate(layouts):
        trial = saving(python, tmp_path / str(turn), 3 * turn + 3, tmp_path / "checkpoints", layout=layout, plain=True)
        trial.complete(ranks).assert_matches(reference)
        assert sorted(trial.losses()) == [3 * turn + 1, 3 * turn + 2, 3 * turn + 3]


def test_only_the_newest_are_kept_and_nothing_else_is_left(saved):
    assert steps_in(saved) == [12, 10, 8]
    assert len(list(saved.iterdir())) == 3


def test_torchs_own_tools_read_a_checkpoint(saved, tmp_path):
    dcp_to_torch_save(folder_of(saved, 12), tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    weights = {name: torch.zeros_like(weight) for name, weight in toy.Model().named_parameters()}
    dcp.load({"model": weights}, checkpoint_id=folder_of(saved, 12), no_dist=True)
    assert all(weight.any() and torch.equal(weight, whole["model"][name]) for name, weight in weights.items())
    assert whole["optimizer"]["state.embed.weight.step"] == 12


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": (lambda folder: flip_a_bit(folder / "__1_0.distcp"), "fails its checksum"),
    "a short file": (lambda folder: os.truncate(folder / "__2_0.distcp", 100), "is cut short"),
    "a missing file": (lambda folder: (folder / "__0_0.distcp").unlink(), "is missing"),
    "a damaged manifest": (lambda folder: flip_a_bit(folder / "manifest.json"), "its manifest"),
    "no commit": (lambda folder: (folder / "manifest.json").unlink(), ""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_torn_or_corrupt_checkpoint_falls_back_to_the_one_before(python, tmp_path, place, undisturbed, damage):
    spoil, complaint = DAMAGE[damage]
    spoil(folder_of(place, 12))
    trial = saving(python, tmp_path, 14, place)
    (code, output), _ = run_ranks(trial.command, 2)
    assert code == 0 and complaint in output, output
    assert min(trial.losses()) == 11
    trial.assert_matches(undisturbed)
    assert steps_in(place) == [14, 10, 8], "the damaged one must not count among those kept"


def test_the_pickled_metadata_is_never_opened(python, tmp_path, place):
    (folder_of(place, 12) / ".metadata").write_bytes(b"not a pickle")
    assert list(saving(python, tmp_path, 13, place).complete().losses()) == [13]


def test_what_cannot_be_resumed_is_refused_and_left_alone(python, tmp_path, place):
    def refusal(**options):
        ((code, output),) = run_ranks(saving(python, tmp_path, 20, place, **options).command, 1)
        assert code == 1
        return output

    assert re.search(r"has blocks\S+ as \(.*24.*\), but this model as \(.*32.*\)", refusal(hidden=32))
    assert "lacks this model's head.weight" in refusal(plain=True)
    manifest = folder_of(place, 12) / "manifest.json"
    original = manifest.read_text()
    manifest.write_text(json.dumps(json.loads(original) | {"format": 2}))
    assert "has format 2; this version reads format 1" in refusal()
    manifest.write_text(original)
    for folder in place.iterdir():
        flip_a_bit(folder / "__0_0.distcp")
    assert "every checkpoint in" in refusal()
    assert steps_in(place) == [12, 10, 8]
    assert not (tmp_path / "records").read_text()


def test_sigterm_outside_oarlock_saves_at_the_next_boundary(python, tmp_path):
    trial = saving(python, tmp_path, 100, tmp_path / "checkpoints")
    trial.inject("terminate", at="forward", step=4, rank=1)
    assert [code for code, _ in run_ranks(trial.command, 2)] == [143, 143]
    assert steps_in(tmp_path / "checkpoints") == [4]


def test_a_full_disk_is_reported_while_training_goes_on_and_the_last_good_checkpoint_stays(python, tmp_path):
    # A small file system in a mount namespace of its own, reached through the process that holds it.
    disk = tmp_path / "disk"
    disk.mkdir()
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    hold = ["unshare", *user, "--mount", "sh", "-ec", 'mount -t tmpfs -o size=2m tmpfs "$0"; echo; exec cat', disk]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        enter = [
            "nsenter",
            f"--target={holder.pid}",
            *(["--user", "--preserve-credentials"] if user else []),
            "--mount",
        ]

        def shell(line):
            return subprocess.run([*enter, "sh", "-c", line, disk], capture_output=True, text=True).stdout

        trial = saving([*enter, sys.executable], tmp_path, 12, disk, every=2, keep=1, limit=3)
        with trial.job(min=2) as job:
            job.wait(lambda: job.step == 3 and job.status.progress.checkpoint_step == 2)
            shell('cat /dev/zero > "$0/filler"')
            trial.allow(9)
            complaint = job.wait(lambda: next((each for each in job.events if each.reason == "CheckpointFailed"), None))
            assert "No space left on device" in complaint.message
            job.wait(lambda: job.step == 9)
            assert "step-0000000002" in shell('ls "$0"/*/manifest.json')
            shell('rm "$0/filler"')
            trial.allow(12)
            assert job.wait_for_end().succeeded
        assert [name[:15] for name in shell('ls "$0"').split()] == ["step-0000000012"]


def test_a_run_under_torchrun_saves_to_a_real_s3_server_and_one_alone_resumes_from_it(tmp_path, undisturbed):
    with s3_server() as s3:
        uri = f"s3://{s3.bucket}/run 7"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        first = saving(s3.inside(torchrun), tmp_path / "first", 6, uri, every=2, keep=2, layout="fsdp")
        first.complete(env=s3.env).assert_matches(undisturbed)
        assert {each["world"] for each in first.records("commit")} == {2}
        second = saving(s3.inside([sys.executable]), tmp_path / "second", 8, uri, keep=2)
        second.complete(env=s3.env).assert_matches(undisturbed)
        assert sorted(second.losses()) == [7, 8]
        listing = f"from oarlock_workers.storage import Location; print(*Location({uri!r}).keys())"
        keys = subprocess.check_output(s3.inside([sys.executable, "-c", listing]), env=os.environ | s3.env, text=True)
    assert {key[:15] for key in keys.split()} == {"step-0000000006", "step-0000000008"}
