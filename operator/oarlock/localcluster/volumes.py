"""The default StorageClass. A volume is a folder of the host, which every node sees."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import httpx

STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "oarlock.dev/local",
}
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
VOLUMES = "/api/v1/persistentvolumes"
CLAIMS = "/api/v1/persistentvolumeclaims"

log = logging.getLogger(__name__)


def provision(api: httpx.Client, root: Path, claim: dict[str, Any]) -> None:
    metadata, spec = claim["metadata"], claim["spec"]
    wanted = metadata.get("annotations", {}).get("volume.kubernetes.io/storage-provisioner")
    if wanted != STORAGE_CLASS["provisioner"] or spec.get("volumeName") or "deletionTimestamp" in metadata:
        return
    folder = root / f"pvc-{metadata['uid']}"
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o777)  # a kubelet doesn't apply fsGroup to a host's folder
    volume = {
        "metadata": {"name": folder.name, "annotations": {PROVISIONED_BY: wanted}},
        "spec": {
            "accessModes": spec["accessModes"],
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(folder), "type": "Directory"},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": spec["storageClassName"],
        },
    }
    response = api.post(VOLUMES, json=volume)
    if response.status_code != httpx.codes.CONFLICT:
        response.raise_for_status()


def reclaim(api: httpx.Client, root: Path, volume: dict[str, Any]) -> None:
    metadata = volume["metadata"]
    ours = metadata.get("annotations", {}).get(PROVISIONED_BY) == STORAGE_CLASS["provisioner"]
    if ours and volume["status"]["phase"] == "Released" and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
        shutil.rmtree(root / metadata["name"], ignore_errors=True)
        response = api.delete(f"{VOLUMES}/{metadata['name']}")
        if response.status_code != httpx.codes.NOT_FOUND:
            response.raise_for_status()


def follow(api: httpx.Client, path: str, handle: Callable[[dict[str, Any]], None]) -> NoReturn:
    """Each new watch begins with every object, so whatever failed is tried again."""
    while True:
        try:
            watch = {"watch": "true", "resourceVersion": "0", "timeoutSeconds": "60"}
            with api.stream("GET", path, params=watch, timeout=90) as events:
                for line in events.raise_for_status().iter_lines():
                    if (event := json.loads(line))["type"] in ("ADDED", "MODIFIED"):
                        handle(event["object"])
        except (httpx.HTTPError, OSError, ValueError):
            log.exception("following %s", path)
            time.sleep(1)
