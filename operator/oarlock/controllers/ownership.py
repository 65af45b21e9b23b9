"""How objects say which resource made them."""

from oarlock.api.base import API_VERSION, GROUP, Resource
from oarlock.kube.kinds import Json

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
OWNER_LABEL = f"{GROUP}/owner"  # the owner's uid
MANAGED_SELECTOR = {"labelSelector": f"{MANAGED_BY_LABEL}=oarlock,{OWNER_LABEL}"}


def owner_labels(owner: Resource) -> dict[str, str]:
    """Put these on a Deployment's pod template too, and its pods appear in `Pods.of(owner)`."""
    return {MANAGED_BY_LABEL: "oarlock", OWNER_LABEL: owner.uid, f"{GROUP}/{owner.kind.lower()}": owner.name}


def owned(owner: Resource, manifest: Json) -> Json:
    """The manifest in the owner's namespace, to be deleted with the owner."""
    metadata = manifest.get("metadata", {})
    reference = {
        "apiVersion": API_VERSION,
        "kind": owner.kind,
        "name": owner.name,
        "uid": owner.uid,
        "controller": True,
    }
    labels = metadata.get("labels", {}) | owner_labels(owner)
    return manifest | {
        "metadata": metadata | {"namespace": owner.namespace, "labels": labels, "ownerReferences": [reference]}
    }


def controller_uid(raw: Json) -> str | None:
    references = raw["metadata"].get("ownerReferences", ())
    return next((reference["uid"] for reference in references if reference.get("controller")), None)
