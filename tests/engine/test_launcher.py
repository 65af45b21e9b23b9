import signal
import subprocess
import sys

import pytest

from oarlock_workers.engine import launcher


def launch(tmp_path, script):
    start = "import sys, pathlib, runpy; run = runpy.run_path(sys.argv[1])['run']; "
    start += "sys.exit(run(sys.argv[3:], pathlib.Path(sys.argv[2])))"
    command = [sys.executable, "-I", "-S", "-c", start, launcher.__file__, tmp_path / "message"]
    return subprocess.Popen([*command, sys.executable, "-I", "-S", "-uc", script], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "(EngineCore pid=71) ERROR 01-02 10:00:00 [core.py:1100] torch.OutOfMemoryError: CUDA out of memory.\n"
            + "(APIServer pid=1)     raise RuntimeError(\n" * 500
            + "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
            "torch.OutOfMemoryError: CUDA out of memory.",
        ),
        ("usage: vllm\nvllm: error: unrecognized arguments: --nope", "vllm: error: unrecognized arguments: --nope"),
        (
            "\x1b[0;36m(APIServer pid=1)\x1b[0m pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=1)   Value error, max_model_len is too large [type=value_error, input_value=ArgsKwargs]\n"
            "(APIServer pid=1)     For further information visit the manual",
            "max_model_len is too large",
        ),
        ("nothing that looks like a cause", ""),
    ],
    ids=["root cause", "bad flag", "bad setting", "none"],
)
def test_a_crash_leaves_its_root_cause_and_the_whole_log(tmp_path, log, cause):
    process = launch(tmp_path, f"print({log!r}); raise SystemExit(3)")
    assert process.communicate()[0] == log + "\n"
    assert process.returncode == 3
    assert (tmp_path / "message").read_text() == cause


def test_an_exit_that_nobody_asked_for_is_a_failure_whatever_its_code(tmp_path):
    process = launch(tmp_path, "print('KeyError: 7')")
    process.communicate()
    assert (process.returncode, (tmp_path / "message").read_text()) == (1, "KeyError: 7")


def test_sigterm_reaches_vllm(tmp_path):
    script = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(0)); print('up'); time.sleep(300)"
    with launch(tmp_path, script) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_a_kill_is_not_blamed_on_an_earlier_error(tmp_path):
    process = launch(tmp_path, "import os; print('ValueError: a bad request'); os.kill(os.getpid(), 9)")
    process.communicate()
    assert (process.returncode, (tmp_path / "message").read_text()) == (137, "vLLM was ended by SIGKILL")
