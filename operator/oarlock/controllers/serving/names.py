"""The names and labels that tie a deployment's objects together."""

from oarlock.api.base import GROUP
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.ownership import OWNER_LABEL

COMPONENT_LABEL = "app.kubernetes.io/component"
POOL_LABEL = f"{GROUP}/pool"
REVISION_LABEL = f"{GROUP}/revision"
REPLICA_LABEL = f"{GROUP}/replica"  # its number in the pool
LEADER_LABEL = f"{GROUP}/leader"  # the name of the replica's first pod, which is new each time that it is started
NODES_LABEL = f"{GROUP}/nodes"  # how many pods the replica has
VLLM_LABEL = f"{GROUP}/vllm"  # on every pod of every replica
ENGINE, ENGINE_WORKER, ROUTER, PIN = "engine", "engine-worker", "router", "pin"


def selector(deployment: ServingDeployment, component: str) -> dict[str, str]:
    return {OWNER_LABEL: deployment.uid, COMPONENT_LABEL: component}


def decode_selector(deployment: ServingDeployment) -> str:
    return ",".join(f"{key}={value}" for key, value in (selector(deployment, ENGINE) | {POOL_LABEL: "decode"}).items())


def every_vllm_pod(deployment: ServingDeployment) -> dict[str, str]:
    return {OWNER_LABEL: deployment.uid, VLLM_LABEL: "true"}


def nodes_name(deployment: ServingDeployment) -> str:
    return f"{deployment.name}-engine-nodes"


def engines_name(deployment: ServingDeployment) -> str:
    return f"{deployment.name}-engines"


def router_name(deployment: ServingDeployment) -> str:
    return f"{deployment.name}-router"


def token_secret(deployment: ServingDeployment) -> str:
    return f"{deployment.name}-engine-token"


def api_key_secret(deployment: ServingDeployment) -> str:
    own = deployment.spec.api_key_secret_ref
    return own.name if own else f"{deployment.name}-api-key"
