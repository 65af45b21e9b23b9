"""Gives a container access to storage that a user named. The pod opens it, never the operator.

The other half is `oarlock_workers.storage.Location.from_env(role)`.
"""

import hashlib
from typing import Any

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.storage import ModelSource, Storage

Json = dict[str, Any]


def grant(pod_spec: Json, container: Json, role: str, place: Storage | ModelSource, *, write: bool = False) -> None:
    """Sets OARLOCK_<role>_URI in `container`, and adds the volume, mount and Secret that it needs, in place."""
    uri = place.uri
    if claim := claim_of(uri):
        mount_path = f"/mnt/oarlock/{role.lower()}"
        mount = {"name": volume_for(pod_spec, claim), "mountPath": mount_path, "readOnly": not write}
        container.setdefault("volumeMounts", []).append(mount)
        uri = mount_path + uri.removeprefix(f"pvc://{claim}")
    # Kubernetes would expand $(NAME) in a value.
    container.setdefault("env", []).append({"name": f"OARLOCK_{role}_URI", "value": uri.replace("$", "$$")})
    if place.secret_ref and not claim:
        source = {"prefix": f"OARLOCK_{role}_", "secretRef": {"name": place.secret_ref.name}}
        container.setdefault("envFrom", []).append(source)


def grant_catalog(pod_spec: Json, container: Json, catalog: AdapterCatalog, *, write: bool = False) -> None:
    """The other half is `oarlock_workers.adapters.Catalog.from_env()`."""
    grant(pod_spec, container, "CATALOG", catalog.spec.storage, write=write)


def claim_of(uri: str) -> str | None:
    return uri.removeprefix("pvc://").partition("/")[0] if uri.startswith("pvc://") else None


def volume_for(pod_spec: Json, claim: str) -> str:
    """A pod that lists one claim as two volumes can hang while mounting, so a claim's volume is shared."""
    volumes = pod_spec.setdefault("volumes", [])
    for volume in volumes:
        if volume.get("persistentVolumeClaim", {}).get("claimName") == claim:
            return str(volume["name"])
    name = f"oarlock-{hashlib.sha256(claim.encode()).hexdigest()[:10]}"
    volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim}})
    return name
