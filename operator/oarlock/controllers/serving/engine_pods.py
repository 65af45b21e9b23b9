"""An engine's pod. The `vllm` container needs nothing of Oarlock's in its image, so any vLLM image will do."""

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.api.storage import ModelSource
from oarlock.controllers.locations import claim_of, grant, grant_catalog
from oarlock.controllers.serving import arguments, model_cache, names
from oarlock.controllers.settings import Images
from oarlock.controllers.templates import (
    helper_container,
    laid_over,
    mount_secret,
    restricted_container,
    restricted_pod,
)
from oarlock.kube.kinds import Json
from oarlock_workers.engine.launcher import RAY_GPUS_VARIABLE
from oarlock_workers.engine.protocol import SIDECAR_PORT, EngineIdentity

GPU = "nvidia.com/gpu"
GRACE_SECONDS = 600
_SHUTDOWN_SECONDS = 15  # the end of the grace period, kept for vLLM's own exit
_LOST_NODE_SECONDS = 60
_SHARED = "/oarlock"


def engine_template(
    deployment: ServingDeployment,
    pool: str,
    revision: str,
    model: ModelSource,
    catalog: AdapterCatalog | None,
    images: Images,
    *,
    leader: bool,
) -> Json:
    """The `leader` is the pod that takes a replica's requests."""
    theirs, nodes = deployment.pools[pool].template or {}, deployment.pools[pool].nodes_per_replica
    grace = theirs.get("spec", {}).get("terminationGracePeriodSeconds", GRACE_SECONDS)
    users_arguments = arguments.users_arguments(deployment, pool)
    identity = EngineIdentity(
        pool="prefill" if pool == "prefill" else "decode",
        model=deployment.model_name,
        revision=revision,
        catalog=catalog and catalog.spec.storage.uri,
        kv_lease_seconds=arguments.kv_lease_seconds(users_arguments),
    )
    download = helper_container("download", images, "engine", "download", f"--shared={_SHARED}")
    download["env"].append({"name": "HF_HOME", "value": f"{_SHARED}/huggingface"})
    sidecar = _sidecar(identity, images, max(grace - _SHUTDOWN_SECONDS, grace / 2), deployment.spec.stuck_after_seconds)
    vllm = _vllm(images, with_adapters=catalog is not None)
    spec: Json = restricted_pod() | {
        "initContainers": [download],
        "containers": [vllm, sidecar],
        "terminationGracePeriodSeconds": grace,
        "tolerations": _tolerations(),
    }
    spec["volumes"] += [
        {"name": "oarlock", "emptyDir": {}},
        {"name": "oarlock-tmp", "emptyDir": {}},
        {"name": "oarlock-shm", "emptyDir": {"medium": "Memory"}},
    ]
    for container in (download, vllm, sidecar):
        container["volumeMounts"].append({"name": "oarlock", "mountPath": _SHARED, "readOnly": container is vllm})
    mount_secret(spec, sidecar, "tokens", names.token_secret(deployment))
    grant(spec, download, "MODEL", model)
    if claim_of(model.uri):
        grant(spec, vllm, "MODEL", model)
    if catalog:
        grant_catalog(spec, sidecar, catalog)
    model_cache.attach(deployment, spec, theirs, images)

    labels = names.every_vllm_pod(deployment) | {
        names.COMPONENT_LABEL: names.ENGINE if leader else names.ENGINE_WORKER,
        names.POOL_LABEL: pool,
        names.REVISION_LABEL: revision,
        names.NODES_LABEL: str(nodes),
    }
    template = laid_over(spec, labels, theirs)
    template["spec"]["restartPolicy"] = "Always"
    vllm = template["spec"]["containers"][0]
    gpus = _settle_gpus(vllm, max((arguments.gpus_asked_for(users_arguments) or 1) // nodes, 1))
    flags = arguments.vllm_arguments(deployment, pool, catalog, gpus, leader=leader)
    vllm["args"] = ["vllm", "serve", f"{_SHARED}/model", *flags]
    if nodes > 1 and arguments.runs_on_ray(users_arguments):
        token = {"secretKeyRef": {"name": names.token_secret(deployment), "key": "token"}}
        vllm["env"] += [
            {"name": RAY_GPUS_VARIABLE, "value": str(gpus)},
            {"name": "RAY_AUTH_MODE", "value": "token"},  # Ray runs the code of whoever can reach it.
            {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
        ]
    if not leader:  # The leader's probes speak for the whole replica.
        del vllm["startupProbe"], vllm["livenessProbe"]
    return template


def _settle_gpus(vllm: Json, default: int) -> int:
    """Adds GPUs unless the template names a device of its own, such as a MIG slice, or a claim on one."""
    resources = vllm.setdefault("resources", {})
    asked = resources.get("requests", {}) | resources.get("limits", {})
    if GPU in asked or not (resources.get("claims") or any("gpu" in name or "/mig-" in name for name in asked)):
        count = asked.get(GPU, default)
        resources["limits"] = resources.get("limits", {}) | {GPU: count}
        return int(count) if str(count).isdecimal() else 1
    return 1


def _vllm(images: Images, *, with_adapters: bool) -> Json:
    container = restricted_container("vllm", images.vllm, images, ["python3", f"{_SHARED}/launcher.py"])
    pod_ip = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    variables = {
        "HOME": "/tmp",
        "USER": "oarlock",  # torch asks for a user name, and a stock image has none for our user id
        "VLLM_CACHE_ROOT": f"{_SHARED}/compiled",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "120",  # longer than the sidecar keeps a connection
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(with_adapters)),
    }
    container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    container["env"] += [{"name": name} | pod_ip for name in ("VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST")]
    container["volumeMounts"] += [
        {"name": "oarlock-tmp", "mountPath": "/tmp"},
        {"name": "oarlock-shm", "mountPath": "/dev/shm"},
    ]
    return container | {
        # Loading and compiling a large model can take most of an hour.
        "startupProbe": _probe(period=1, failures=3600),
        "livenessProbe": _probe(period=5, failures=4) | {"terminationGracePeriodSeconds": 5},
        "lifecycle": {"preStop": {"httpGet": {"path": "/drained", "port": SIDECAR_PORT}}},
    }


def _sidecar(identity: EngineIdentity, images: Images, drain_seconds: float, stuck_seconds: int) -> Json:
    container = helper_container(
        "sidecar",
        images,
        "engine",
        "sidecar",
        f"--identity={identity.model_dump_json()}",
        f"--shared={_SHARED}",
        f"--stuck-seconds={stuck_seconds}",
        f"--drain-seconds={drain_seconds}",
    )
    return container | {
        "ports": [{"name": "http", "containerPort": SIDECAR_PORT}],
        "readinessProbe": _probe(period=1, failures=3),
    }


def _probe(period: int, failures: int) -> Json:
    """vLLM listens on loopback, so its health is asked of the sidecar."""
    check = {"httpGet": {"path": "/health", "port": SIDECAR_PORT}}
    return check | {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}


def _tolerations() -> list[Json]:
    lost = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
    return [
        {"key": GPU, "operator": "Exists", "effect": "NoSchedule"},
        {"key": "node.kubernetes.io/not-ready"} | lost,
        {"key": "node.kubernetes.io/unreachable"} | lost,
    ]
