"""Pods that Oarlock builds, with a user's partial template laid over them. They pass the restricted security level."""

import copy
import hashlib
from typing import Any

import orjson

from oarlock.controllers.settings import Images
from oarlock.kube.kinds import Json

USER_ID = 65532

_MERGED_BY_NAME = ("containers", "initContainers")
_REPLACED_BY_KEY = {"env": "name", "volumes": "name", "volumeMounts": "mountPath", "ports": "name"}
_APPENDED = ("envFrom", "tolerations")


def restricted_pod() -> Json:
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would otherwise set VLLM_PORT.
        "securityContext": {
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [],
    }


def restricted_container(name: str, image: str, images: Images, command: list[str]) -> Json:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": images.pull_policy,
        "command": command,
        "env": [],
        "volumeMounts": [],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def helper_container(name: str, images: Images, *module_and_arguments: str) -> Json:
    """A container that runs a module of `oarlock_workers` from the operator's image."""
    module, *arguments = module_and_arguments
    command = ["python", "-m", f"oarlock_workers.{module}", *(each.replace("$", "$$") for each in arguments)]
    resources = {"requests": {"cpu": "100m", "memory": "256Mi"}}
    return restricted_container(name, images.operator, images, command) | {"resources": resources}


def mount_secret(spec: Json, container: Json, option: str, secret: str) -> None:
    """Mounts a Secret for a helper's `--option`. Files follow changes of the Secret, as variables would not."""
    path = f"/run/oarlock/{option}"
    spec["volumes"].append({"name": f"oarlock-{option}", "secret": {"secretName": secret}})
    container["volumeMounts"].append({"name": f"oarlock-{option}", "mountPath": path, "readOnly": True})
    container["command"].append(f"--{option}={path}")


def laid_over(spec: Json, labels: dict[str, str], template: Json | None) -> Json:
    """A pod template: the user's wins, except in `labels`. Lists merge by name, as with `kubectl apply`."""
    result: Json = _merged({"metadata": {}, "spec": spec}, copy.deepcopy(template or {}), "")
    result["metadata"]["labels"] = result["metadata"].get("labels", {}) | labels
    for container in (*result["spec"]["containers"], *result["spec"].get("initContainers", ())):
        security = container.get("securityContext", {})
        if security.get("runAsUser", result["spec"]["securityContext"]["runAsUser"]) == 0:
            container["securityContext"] = security | {"runAsNonRoot": False}
        if security.get("privileged"):
            security.pop("allowPrivilegeEscalation", None)
    return result


def _merged(ours: Any, theirs: Any, field: str) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict) and field != "resources":
        return ours | {key: _merged(ours.get(key), value, key) for key, value in theirs.items()}
    if not isinstance(ours, list):
        return theirs
    if field in _MERGED_BY_NAME:
        named = {item["name"]: item for item in ours}
        return [*(named | {item["name"]: _merged(named.get(item["name"]), item, "") for item in theirs}).values()]
    if key := _REPLACED_BY_KEY.get(field):
        replaced = {item.get(key) for item in theirs}
        return [*(item for item in ours if item[key] not in replaced), *theirs]
    return [*ours, *theirs] if field in _APPENDED else theirs


def digest_of(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]
