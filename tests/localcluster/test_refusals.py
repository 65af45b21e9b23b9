"""What is refused, or left alone, before anything starts."""

import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from oarlock import localcluster
from oarlock.cli.cluster import cluster
from oarlock.localcluster import ClusterError, cache, drivers
from oarlock.localcluster.sandbox import BOOT_ID
from oarlock.localcluster.state import State


@pytest.fixture
def oarlock(tmp_path):
    return lambda *arguments, **env: CliRunner().invoke(
        cluster, arguments, env={"XDG_STATE_HOME": str(tmp_path), **env}
    )


@pytest.mark.parametrize("name", ["", "../up", "Upper", "a b", "x" * 41])
def test_a_name_that_is_no_dns_label_is_refused(oarlock, name):
    result = oarlock("down", "--name", name)
    assert result.exit_code == 1
    assert "can't name a cluster" in result.output


def test_down_without_a_cluster_succeeds_and_kubeconfig_says_how_to_start_one(oarlock):
    assert oarlock("down").exit_code == 0
    result = oarlock("kubeconfig")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "oarlock cluster up" in result.stderr


def test_one_message_names_both_ways_where_neither_works(oarlock, tmp_path):
    result = oarlock("up", PATH=str(tmp_path), **{drivers.VARIABLE: ""})
    assert result.exit_code == 1
    assert "Docker engine" in result.stderr
    assert "util-linux" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_folder_with_other_files_is_neither_used_nor_removed(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(ClusterError, match="new or empty folder"):
        localcluster.start(folder=tmp_path, nodes=0)
    assert not localcluster.down(folder=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_cluster_that_is_still_starting_is_not_taken_for_a_leftover(tmp_path):
    first = State(tmp_path, "first", nodes=0, gpus=0)
    with first.claimed(), pytest.raises(ClusterError, match="already running"):
        localcluster.start("first", folder=tmp_path, nodes=0)
    assert State.load(tmp_path) == first


@pytest.mark.parametrize("differs", ["start time", "boot"])
def test_down_spares_a_process_that_has_only_the_recorded_id(tmp_path, differs):
    state = State(tmp_path / "state", "old", nodes=0, gpus=0)
    with state.claimed():
        state.control.folder.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        boot, stat = BOOT_ID.read_text().strip(), Path(f"/proc/{bystander.pid}/stat").read_text().split()
        record = state.control.folder / "process"
        record.write_text(" ".join([boot, *stat]))
        assert state.control.alive
        if differs == "boot":
            boot = "an-earlier-boot"
        else:
            stat[21] = "1"
        record.write_text(" ".join([boot, *stat]))
        assert localcluster.down(folder=state.folder)
        assert bystander.poll() is None
    assert not state.folder.exists()


def test_an_interrupted_build_is_never_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("thing", "key", "Building", interrupted)
    built = cache.cached("thing", "key", "Building", lambda folder: (folder / "whole").touch())
    assert cache.cached("thing", "key", "Building", interrupted) == built
    assert {file.name for file in built.iterdir()} == {".complete", "whole"}
