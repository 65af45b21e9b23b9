"""The short-lived pods that do a catalog's work, in the user's namespace and with the user's credentials."""

from collections.abc import Sequence

from oarlock.api.base import GROUP
from oarlock.api.catalog import AdapterCatalog, DeclaredAdapter, HelperImage
from oarlock.api.storage import ModelSource
from oarlock.controllers.locations import grant, grant_catalog
from oarlock.controllers.ownership import owned
from oarlock.controllers.settings import Images
from oarlock.controllers.templates import USER_ID, digest_of, helper_container, laid_over, restricted_pod
from oarlock.kube.kinds import Json

CONTAINER = "catalog"
TASK_LABEL = f"{GROUP}/task"
ACCESS_IDLE_SECONDS = 600


def check_pod(catalog: AdapterCatalog, images: Images, pins: Sequence[str] = ()) -> Json:
    spec = catalog.spec
    base = ModelSource(uri=f"hf://{spec.base_model}", secret_ref=spec.token_secret_ref)
    options = f"--base-model={spec.base_model}", f"--max-rank={spec.max_rank}"
    return _task(catalog, images, base, "check", *options, *pins)


def pin_pod(catalog: AdapterCatalog, images: Images, pins: Sequence[str]) -> Json:
    return _task(catalog, images, None, "pin", *pins)


def access_pod(catalog: AdapterCatalog, image: HelperImage) -> Json:
    """Made by a user, with their own rights. Its name follows from what it is, so all who need one share it."""
    images = Images(operator=image.name, training="", vllm="", pull_policy=image.pull_policy)
    pod = catalog_pod(catalog, images, None, "linger", f"--idle-seconds={ACCESS_IDLE_SECONDS}")
    pod["spec"]["restartPolicy"] = "Never"
    pod["metadata"]["name"] = f"{catalog.name}-access-{digest_of([catalog.uid, pod])}"
    return owned(catalog, pod)


def publish_pod(catalog: AdapterCatalog, adapter: DeclaredAdapter, images: Images) -> Json:
    spec = catalog.spec
    assert adapter.source
    secret = adapter.secret_ref or (
        spec.token_secret_ref if adapter.source.startswith("hf://") else spec.storage.secret_ref
    )
    source = ModelSource(uri=adapter.source, secret_ref=secret)
    return _task(catalog, images, source, "publish", f"--name={adapter.name}", f"--source={adapter.source}")


def task_of(manifest: Json) -> str:
    """Equal for pods that do the same."""
    return str(manifest["metadata"]["labels"][TASK_LABEL])


def catalog_pod(catalog: AdapterCatalog, images: Images, model: ModelSource | None, *arguments: str) -> Json:
    """A pod that runs a command of `oarlock_workers.adapters` with write access to the catalog."""
    container = helper_container(CONTAINER, images, "adapters", *arguments)
    container["volumeMounts"].append({"name": "oarlock-tmp", "mountPath": "/tmp"})
    spec: Json = restricted_pod() | {"containers": [container], "terminationGracePeriodSeconds": 1}
    spec["volumes"].append({"name": "oarlock-tmp", "emptyDir": {}})
    spec["securityContext"] |= {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    grant_catalog(spec, container, catalog, write=True)
    if model:
        grant(spec, container, "MODEL", model)
    return laid_over(spec, {}, catalog.spec.template)


def _task(catalog: AdapterCatalog, images: Images, model: ModelSource | None, command: str, *arguments: str) -> Json:
    pod = catalog_pod(catalog, images, model, command, *arguments)
    pod["spec"]["restartPolicy"] = "OnFailure"  # The kubelet tries again with backoff, reading Secrets anew.
    task = digest_of(pod)
    pod["metadata"]["labels"][TASK_LABEL] = task
    pod["metadata"]["generateName"] = f"{catalog.name}-{command}-"
    return pod
