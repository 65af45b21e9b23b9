import json

import pytest

from oarlock.localcluster.cpu_vllm import with_cpu_defaults


@pytest.mark.parametrize("given", [["--max-model-len", "99"], ["--max_model_len=99"]])
def test_a_manifests_argument_wins_over_the_cpu_default(given):
    arguments = with_cpu_defaults(["serve", "model", *given, "--no-enforce-eager"])
    assert arguments[: 2 + len(given)] == ["serve", "model", *given]
    assert "--dtype=float32" in arguments
    assert not {"--max-model-len=2048", "--enforce-eager"} & set(arguments)


def test_kv_transfer_uses_the_cpus_memory():
    config = json.dumps({"kv_role": "kv_producer"})
    expected = json.dumps({"kv_role": "kv_producer", "kv_buffer_device": "cpu"})
    assert with_cpu_defaults(["serve", "--kv-transfer-config", config])[2] == expected
    assert with_cpu_defaults(["serve", f"--kv-transfer-config={config}"])[1] == f"--kv-transfer-config={expected}"


def test_other_commands_are_left_alone():
    assert with_cpu_defaults(["bench", "serve"]) == ["bench", "serve"]
