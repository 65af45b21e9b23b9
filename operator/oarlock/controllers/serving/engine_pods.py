"""An engine's pod. The `vllm` container needs nothing of Oarlock's in its image, so any vLLM image will do."""

from dataclasses import dataclass

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.locations import claim_of, grant, grant_catalog
from oarlock.controllers.serving import arguments, names
from oarlock.controllers.settings import Images
from oarlock.controllers.templates import (
    digest_of,
    helper_container,
    laid_over,
    mount_secret,
    restricted_container,
    restricted_pod,
)
from oarlock.kube.kinds import Json
from oarlock_workers.engine.protocol import SIDECAR_PORT, EngineIdentity

GPU = "nvidia.com/gpu"
GRACE_SECONDS = 600
_SHUTDOWN_SECONDS = 15  # the end of the grace period, kept for vLLM's own exit
_LOST_NODE_SECONDS = 60
_SHARED = "/oarlock"
_MODEL = f"{_SHARED}/model"


@dataclass(frozen=True)
class Revision:
    """The pods of both pools, and a name that changes whenever one of them would."""

    name: str
    templates: dict[str, Json]

    def pod(self, deployment: ServingDeployment, pool: str, index: int) -> Json:
        template = self.templates[pool]
        prefix = f"{deployment.name}-{pool}-{index}-"
        return template | {"metadata": template["metadata"] | {"generateName": prefix}}


def revision_of(deployment: ServingDeployment, catalog: AdapterCatalog | None, images: Images) -> Revision:
    def templates(name: str) -> dict[str, Json]:
        return {pool: _template(deployment, pool, name, catalog, images) for pool in deployment.pools}

    name = digest_of(templates(""))
    return Revision(name, templates(name))


def _template(
    deployment: ServingDeployment, pool: str, revision: str, catalog: AdapterCatalog | None, images: Images
) -> Json:
    theirs = deployment.pools[pool].template or {}
    grace = theirs.get("spec", {}).get("terminationGracePeriodSeconds", GRACE_SECONDS)
    users_arguments = arguments.users_arguments(deployment, pool)
    identity = EngineIdentity(
        pool="prefill" if pool == "prefill" else "decode",
        model=deployment.model_name,
        revision=revision,
        catalog=catalog and catalog.spec.storage.uri,
        kv_lease_seconds=arguments.kv_lease_seconds(users_arguments),
    )
    download = helper_container("download", images, "engine", "download", f"--link={_MODEL}")
    sidecar = _sidecar(identity, images, max(grace - _SHUTDOWN_SECONDS, grace / 2))
    vllm = _vllm(images, with_adapters=catalog is not None)
    spec = restricted_pod() | {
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
    download["env"].append({"name": "HF_HOME", "value": f"{_SHARED}/huggingface"})
    mount_secret(spec, sidecar, "tokens", names.token_secret(deployment))
    grant(spec, download, "MODEL", deployment.spec.model)
    if claim_of(deployment.spec.model.uri):
        grant(spec, vllm, "MODEL", deployment.spec.model)
    if catalog:
        grant_catalog(spec, sidecar, catalog)

    labels = names.selector(deployment, names.ENGINE) | {names.POOL_LABEL: pool, names.REVISION_LABEL: revision}
    template = laid_over(spec, labels, theirs)
    template["spec"]["restartPolicy"] = "Always"
    vllm = template["spec"]["containers"][0]
    gpus = _settle_gpus(vllm, arguments.gpus_asked_for(users_arguments) or 1)
    vllm["args"] = ["vllm", "serve", _MODEL, *arguments.vllm_arguments(deployment, pool, catalog, gpus)]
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
        "livenessProbe": _probe(period=10, failures=6),
        "lifecycle": {"preStop": {"httpGet": {"path": "/drained", "port": SIDECAR_PORT}}},
    }


def _sidecar(identity: EngineIdentity, images: Images, drain_seconds: float) -> Json:
    container = helper_container(
        "sidecar",
        images,
        "engine",
        "sidecar",
        f"--identity={identity.model_dump_json()}",
        f"--model-link={_MODEL}",
        f"--adapters={_SHARED}/adapters",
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
