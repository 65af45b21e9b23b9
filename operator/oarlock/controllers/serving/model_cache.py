"""The volume that holds an engine's model: the pod's own, or one that outlives it.

A node's disk is not the default, because the restricted and baseline security levels forbid it, and because only an
administrator knows which disk has room.
"""

from oarlock.api.serving import ServingDeployment
from oarlock.controllers.locations import volume_for
from oarlock.controllers.settings import Images
from oarlock.controllers.templates import USER_ID, restricted_container
from oarlock.kube.kinds import Json

MOUNT = "/oarlock-cache"
_VOLUME = "oarlock-cache"


def attach(deployment: ServingDeployment, spec: Json, users_template: Json, images: Images) -> None:
    """Mounts the cache in each container of `spec`, whose last init container is the download."""
    cache, volume = deployment.spec.model.cache, _VOLUME
    download = spec["initContainers"][-1]
    download["command"] += [f"--cache={MOUNT}", f"--cache-bytes={cache.max_gibibytes << 30 if cache else 1 << 62}"]
    if cache is None:
        spec["volumes"].append({"name": volume, "emptyDir": {}})
    elif cache.claim_name:
        volume = volume_for(spec, cache.claim_name)
        spec["securityContext"] |= {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    else:
        # Tenants share no folder, or one could read another's private model or plant weights in its name.
        folder = {"path": f"{cache.host_path}/{deployment.namespace}", "type": "DirectoryOrCreate"}
        spec["volumes"].append({"name": volume, "hostPath": folder})
        user = users_template.get("spec", {}).get("securityContext", {}).get("runAsUser", USER_ID)
        spec["initContainers"].insert(0, _hand_over(user, images))
    for container in (*spec["initContainers"], *spec["containers"]):
        container["volumeMounts"].append({"name": volume, "mountPath": MOUNT})


def _hand_over(user: int, images: Images) -> Json:
    """The kubelet makes the folder as root."""
    container = restricted_container("own-cache", images.operator, images, ["chown", str(user), MOUNT])
    container["securityContext"] |= {"runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["CHOWN"]}}
    return container | {"resources": {"requests": {"cpu": "10m", "memory": "16Mi"}}}
