#!/usr/bin/env python3
"""The `vllm` program of the local image: vLLM, with defaults that suit a small CPU.

Manifests then need no argument that they wouldn't have on a GPU. Arguments that they do give are kept.
"""

import json
import os
import sys

DEFAULTS = {
    "--dtype": "float32",  # in bfloat16 the same prompt can give different text in split and single serving
    "--enforce-eager": None,
    "--max-model-len": "2048",
    "--max-num-seqs": "16",
    "--kv-cache-memory-bytes": str(512 * 2**20),
    "--gpu-memory-utilization": "0.1",  # on a CPU, the share of the machine's memory that must be free
}
TRANSFER = "--kv-transfer-config"
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "UCX_TLS": "tcp,self",
    "GLOO_SOCKET_IFNAME": "eth0",
}


def with_cpu_defaults(arguments: list[str]) -> list[str]:
    if arguments[:1] != ["serve"]:
        return arguments
    result, given = list(arguments), set()
    for position, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        name = name.replace("_", "-").replace("--no-", "--")
        given.add(name)
        if name == TRANSFER and equals:
            result[position] = f"{TRANSFER}={_with_cpu_buffer(value)}"
        elif name == TRANSFER and position + 1 < len(arguments):
            result[position + 1] = _with_cpu_buffer(arguments[position + 1])
    return result + [f"{name}={value}" if value else name for name, value in DEFAULTS.items() if name not in given]


def _with_cpu_buffer(config: str) -> str:
    return json.dumps({**json.loads(config), "kv_buffer_device": "cpu"})


if __name__ == "__main__":
    sys.argv[1:] = with_cpu_defaults(sys.argv[1:])
    if "--enforce-eager" in sys.argv:
        # Even then the first request for log probabilities would stop the engine for a minute, to compile C++.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from vllm.entrypoints.cli.main import main

    main()
