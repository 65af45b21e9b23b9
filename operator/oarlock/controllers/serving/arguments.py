"""The command line of `vllm serve`: Oarlock's defaults, each left out where the user sets that flag."""

import json
import re

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock_workers.engine.protocol import VLLM_PORT

KV_LEASE_SECONDS = 60
_VLLM_KV_LEASE_SECONDS = 30
_PARALLEL_FLAGS = {
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--data-parallel-size": "-dp",
    "--prefill-context-parallel-size": "-pcp",
}


def users_arguments(deployment: ServingDeployment, pool: str) -> list[str]:
    return [*deployment.spec.args, *deployment.pools[pool].args]


def gpus_asked_for(arguments: list[str]) -> int | None:
    """The product of the parallel sizes, or None if there is none."""
    product = None
    for names in _PARALLEL_FLAGS.items():
        if (value := _value_of(arguments, *names)) is not None:
            product = (product or 1) * (int(value) if value.isdecimal() else 1)
    return product


def kv_lease_seconds(arguments: list[str]) -> int:
    if _value_of(arguments, "--kv-transfer-config") is None:
        return KV_LEASE_SECONDS
    stated = re.search(r"kv_lease_duration\W+(\d+)", " ".join(arguments))
    return int(stated[1]) if stated else _VLLM_KV_LEASE_SECONDS


def runs_on_ray(arguments: list[str]) -> bool:
    return _value_of(arguments, "--distributed-executor-backend") == "ray"


def vllm_arguments(
    deployment: ServingDeployment, pool: str, catalog: AdapterCatalog | None, gpus: int, *, leader: bool
) -> list[str]:
    """`gpus` is of one pod. The launcher adds the flags that tell a replica's nodes apart."""
    theirs, nodes = users_arguments(deployment, pool), deployment.pools[pool].nodes_per_replica
    defaults: dict[str, str | None] = {
        "--host": "127.0.0.1",
        "--port": str(VLLM_PORT),
        "--served-model-name": deployment.model_name,
        "--disable-uvicorn-access-log": None,
        # Otherwise an image_url in a prompt makes the engine fetch from any address inside the cluster.
        "--allowed-media-domains": "none.invalid",
    }
    if gpus * nodes > 1 and gpus_asked_for(theirs) is None:
        # Between nodes a pipeline needs the least bandwidth, but NIXL can't deliver KV to one.
        stages = 1 if deployment.spec.prefill and pool == "decode" else nodes
        defaults |= {"--tensor-parallel-size": str(gpus * nodes // stages), "--pipeline-parallel-size": str(stages)}
    if nodes > 1:
        defaults["--distributed-executor-backend"] = "mp"
    if catalog and leader:
        defaults["--api-server-count"] = "1"  # With several, as data parallelism starts, vLLM loads no adapter.
    if deployment.spec.prefill:
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if pool == "prefill" else "kv_consumer",
            "kv_connector_extra_config": {"kv_lease_duration": KV_LEASE_SECONDS},
        }
        defaults["--kv-transfer-config"] = json.dumps(transfer)
    if catalog:
        rank = str(catalog.spec.max_rank)
        defaults |= {"--enable-lora": None, "--max-lora-rank": rank, "--max-loras": "4"}
    ours = [
        flag if value is None else f"{flag}={value}"
        for flag, value in defaults.items()
        if _value_of(theirs, flag, f"--no-{flag[2:]}") is None
    ]
    return [*ours, *theirs]


def _value_of(arguments: list[str], *names: str) -> str | None:
    """The last value given under any of `names`. vLLM also takes `--a_b` for `--a-b`, and `--flag.key value`."""
    found = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, has_value, value = argument.partition("=")
        if flag.partition(".")[0].replace("_", "-") in names:
            found = value if has_value else following
    return found
