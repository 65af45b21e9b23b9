"""What stands in front of the engines: the routers, the Services, and the policies that protect them."""

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.locations import grant_catalog
from oarlock.controllers.ownership import owner_labels
from oarlock.controllers.serving import names
from oarlock.controllers.serving.engine_pods import GRACE_SECONDS
from oarlock.controllers.serving.rollout import Bounds
from oarlock.controllers.settings import Images, Settings
from oarlock.controllers.templates import helper_container, laid_over, mount_secret, restricted_pod
from oarlock.kube.kinds import Json
from oarlock_workers.engine.protocol import ROUTER_METRICS_PORT, ROUTER_PORT, SIDECAR_PORT

_SHUTDOWN_SECONDS = 10
_COLD_START_SECONDS = 600


def url(deployment: ServingDeployment) -> str:
    return f"http://{deployment.name}.{deployment.namespace}.svc/v1"


def service(deployment: ServingDeployment) -> Json:
    port = {"name": "http", "port": 80, "targetPort": ROUTER_PORT, "appProtocol": "http"}
    spec = {"selector": names.selector(deployment, names.ROUTER), "ports": [port]}
    return {"metadata": {"name": deployment.name}, "spec": spec}


def engines_service(deployment: ServingDeployment) -> Json:
    """Lists engines from the moment that they have an address, so DNS caches have caught up when they are ready."""
    return _headless(names.engines_name(deployment), names.selector(deployment, names.ENGINE))


def nodes_service(deployment: ServingDeployment) -> Json:
    """Gives each pod of a replica a name by which the others find it."""
    return _headless(names.nodes_name(deployment), names.every_vllm_pod(deployment))


def _headless(name: str, selector: dict[str, str]) -> Json:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return {"metadata": {"name": name}, "spec": spec | {"ports": [{"name": "http", "port": SIDECAR_PORT}]}}


def network_policy(deployment: ServingDeployment, settings: Settings) -> Json:
    """Engines reach each other on any port, since NIXL picks its own. The operator and Prometheus read metrics."""
    engines = {"matchLabels": names.every_vllm_pod(deployment)}
    routers = {"podSelector": {"matchLabels": names.selector(deployment, names.ROUTER)}}
    operator = _namespace(settings.namespace) | {
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "oarlock", names.COMPONENT_LABEL: "operator"}},
    }
    callers = [
        routers,
        operator,
        *([_namespace(settings.prometheus_namespace)] if settings.prometheus_namespace else []),
    ]
    ingress = [{"from": [{"podSelector": engines}]}, {"from": callers, "ports": [{"port": SIDECAR_PORT}]}]
    spec = {"podSelector": engines, "policyTypes": ["Ingress"], "ingress": ingress}
    return {"metadata": {"name": names.engines_name(deployment)}, "spec": spec}


def _namespace(name: str) -> Json:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}


def pool_budget(deployment: ServingDeployment, pool: str, bounds: Bounds) -> Json:
    """Evicting any pod takes a whole replica down, so only as many pods may go as replicas may."""
    pods = bounds.size * deployment.pools[pool].nodes_per_replica
    selector = names.every_vllm_pod(deployment) | {names.POOL_LABEL: pool}
    return _budget(f"{deployment.name}-{pool}", selector, {"minAvailable": max(pods - bounds.unavailable, 0)})


def router_budget(deployment: ServingDeployment) -> Json:
    return _budget(names.router_name(deployment), names.selector(deployment, names.ROUTER), {"maxUnavailable": 1})


def _budget(name: str, selector: dict[str, str], bound: Json) -> Json:
    spec = {"selector": {"matchLabels": selector}, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return {"metadata": {"name": name}, "spec": spec | bound}


def routers(deployment: ServingDeployment, catalog: AdapterCatalog | None, images: Images) -> Json:
    theirs = deployment.spec.router.template or {}
    grace = theirs.get("spec", {}).get("terminationGracePeriodSeconds", GRACE_SECONDS)
    container = helper_container(
        "router",
        images,
        "router",
        f"--model={deployment.model_name}",
        f"--engines={names.engines_name(deployment)}.{deployment.namespace}.svc",
        f"--drain-seconds={max(grace - _SHUTDOWN_SECONDS, 0)}",
        *([f"--catalog={catalog.spec.storage.uri}"] if catalog else []),
        *(["--share-prefix-cache"] if deployment.spec.router.share_prefix_cache else []),
        *([f"--hold-seconds={_COLD_START_SECONDS}"] if deployment.spec.decode.replicas.min == 0 else []),
    )
    container |= {
        "ports": [
            {"name": "http", "containerPort": ROUTER_PORT},
            {"name": "metrics", "containerPort": ROUTER_METRICS_PORT},
        ],
        "readinessProbe": _probe("/readyz", period=2, failures=5),
        "livenessProbe": _probe("/healthz", period=10, failures=12),
    }
    selector = {"matchLabels": names.selector(deployment, names.ROUTER)}
    apart = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    spec = restricted_pod() | {
        "containers": [container],
        "terminationGracePeriodSeconds": grace,
        "topologySpreadConstraints": [apart | {"labelSelector": selector}],
    }
    mount_secret(spec, container, "keys", names.api_key_secret(deployment))
    mount_secret(spec, container, "tokens", names.token_secret(deployment))
    if catalog:
        grant_catalog(spec, container, catalog, write=True)  # to record failed revisions, and those in use
    return {
        "metadata": {"name": names.router_name(deployment)},
        "spec": {
            "replicas": deployment.spec.router.replicas,
            "selector": selector,
            "strategy": {"rollingUpdate": {"maxUnavailable": 0}},
            "revisionHistoryLimit": 1,
            "template": laid_over(spec, owner_labels(deployment) | selector["matchLabels"], theirs),
        },
    }


def _probe(path: str, period: int, failures: int) -> Json:
    check = {"httpGet": {"path": path, "port": ROUTER_METRICS_PORT}}
    return check | {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
