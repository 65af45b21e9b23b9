"""Runs script.py, holds it at a step, injects faults and reads back what it did."""

import json
import os
import socket
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.agent.harness import LocalJob

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
SCRIPT = Path(__file__).with_name("script.py")


def run_ranks(command, ranks, env=None):
    """As torchrun would. Returns each rank's exit code and output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | ENVIRONMENT | {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (env or {})
            processes.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            )
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]
        return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


class Trial:
    def __init__(self, python, folder, *, limit=10**9, **options):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.command = [*python, str(SCRIPT), str(folder), json.dumps(options)]
        (folder / "records").touch()
        self.allow(limit)

    def job(self, env=None, **options):
        return LocalJob(self.command, self.folder, env=ENVIRONMENT | (env or {}), **options)

    def complete(self, ranks=1, env=None):
        """Runs to the end without Oarlock."""
        for code, output in run_ranks(self.command, ranks, env):
            assert code == 0, output
        return self

    def allow(self, step):
        """Ranks wait after this step, but for the single steps that a change of generation takes."""
        (self.folder / "limit.new").write_text(str(step))
        (self.folder / "limit.new").replace(self.folder / "limit")

    def inject(self, action, *, at, step, rank):
        (self.folder / f"fault-{at}-{step}-{rank}").write_text(action)

    def records(self, kind, **wanted):
        lines = (self.folder / "records").read_text().rpartition("\n")[0].splitlines()
        return [each for each in map(json.loads, lines) if (wanted | {"kind": kind}).items() <= each.items()]

    @property
    def step(self):
        return max((each["step"] for each in self.records("commit")), default=0)

    def settled(self, world, after=0):
        """The newest generation's first commit, once all its `world` ranks have made one."""
        commits = self.records("commit")
        newest = [each for each in commits if each["generation"] == commits[-1]["generation"] > after]
        return len({each["rank"] for each in newest}) == world == newest[0]["world"] and newest[0]

    def losses(self):
        return {each["step"]: each["loss"] for each in self.records("commit")}

    def assert_matches(self, reference):
        """Every commit that any rank ever made, also one that was later taken back."""
        expected = {each["step"]: each for each in reference.records("commit")}
        assert self.records("commit")
        for commit in self.records("commit"):
            assert commit["loss"] == pytest.approx(expected[commit["step"]]["loss"], abs=1e-5), commit
            assert commit["rate"] == expected[commit["step"]]["rate"]

    def samples_by_epoch(self):
        committed = {each["step"]: each["generation"] for each in self.records("commit")}
        epochs = {}
        for each in self.records("samples"):
            if committed.get(each["step"]) == each["generation"]:
                epochs.setdefault(each["epoch"], Counter()).update(each["indices"])
        return epochs
