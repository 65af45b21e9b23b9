import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import oarlock_workers.agent
from oarlock_workers.agent.command import misuse_of_launcher
from oarlock_workers.agent.inject import inject
from oarlock_workers.agent.protocol import INVALID_COMMAND


def test_the_agent_needs_only_the_standard_library_and_the_syntax_of_python_3_9():
    for module in Path(oarlock_workers.agent.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(module.read_text(), feature_version=(3, 9))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1, module
                names = [] if node.level else [node.module]
            assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, module


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("/nowhere", "no python or python3"), (Path(sys.executable).parent, "spec.processesPerWorker is 2")],
)
def test_what_the_agent_cannot_run_is_its_last_words(tmp_path, path, complaint):
    inject(tmp_path)
    command = [
        "/bin/sh",
        tmp_path / "start",
        "127.0.0.1:1",
        "--processes=2",
        "--",
        "torchrun",
        "--nproc-per-node=4",
        "x",
    ]
    ended = subprocess.run(command, env=os.environ | {"PATH": str(path)}, capture_output=True, text=True)
    assert ended.returncode == INVALID_COMMAND
    assert complaint in ended.stderr


@pytest.mark.parametrize(
    ("command", "processes", "workers", "refused"),
    [
        ("python /venv/bin/accelerate launch train.py", 8, 1, True),
        ("python -u -m torch.distributed.launch train.py", 2, 1, True),
        ("python /venv/bin/accelerate launch train.py", 1, 4, False),
        ("python /venv/bin/torchrun --standalone train.py", 1, 4, True),
        ("python /venv/bin/torchrun --standalone train.py", 1, 1, False),
        ("python train.py --deepspeed config.json", 8, 4, False),
    ],
)
def test_a_launcher_inside_a_rank_is_refused_where_it_would_start_the_wrong_ranks(command, processes, workers, refused):
    assert bool(misuse_of_launcher(command.split(), processes, workers)) == refused
