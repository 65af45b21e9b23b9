"""Pins a Hugging Face branch to its commit, so that an engine started next month has the same weights as today's.

A pod in the user's namespace asks, with the user's token. A wrong name or token so shows before any GPU is taken.
"""

from oarlock.api.serving import PinnedModel, ServingDeployment
from oarlock.api.storage import ModelSource
from oarlock.controllers.causes import cause_of
from oarlock.controllers.pod import Problem
from oarlock.controllers.runtime import Context
from oarlock.controllers.serving import model_cache, names
from oarlock.controllers.serving.engine_pods import engine_template
from oarlock.controllers.settings import Images
from oarlock.controllers.templates import digest_of
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import Json
from oarlock_workers.models import is_commit, split_hub_uri

# What gives the engine's pod its identity and its way out, and nothing that ties it to GPUs.
INHERITED = (
    "serviceAccountName",
    "automountServiceAccountToken",
    "imagePullSecrets",
    "securityContext",
    "nodeSelector",
    "tolerations",
    "dnsConfig",
    "dnsPolicy",
    "hostAliases",
    "enableServiceLinks",
)


async def pinned_model(context: Context, deployment: ServingDeployment) -> ModelSource | Problem | None:
    """The model as engines fetch it, or why that isn't known, or None while a pod finds out."""
    model, pin = deployment.spec.model, deployment.status.model
    repository, revision = split_hub_uri(model.uri)
    ours = (pod for pod in context.pods.of(deployment) if pod.controller_uid == deployment.uid and not pod.terminating)
    pods = [pod for pod in ours if pod.labels.get(names.COMPONENT_LABEL) == names.PIN]
    result: ModelSource | Problem | None = None
    asking = None
    if not deployment.hub_repository or is_commit(revision):
        result = model
    elif pin and pin.uri == model.uri:
        result = model.model_copy(update={"uri": f"hf://{repository}@{pin.commit}"})
    else:
        manifest = _pin_pod(deployment, context.settings.images)
        task = manifest["metadata"]["labels"][names.REVISION_LABEL]
        asking = next((pod for pod in pods if pod.labels[names.REVISION_LABEL] == task and pod.phase != "Failed"), None)
        container = asking.container("download") if asking else None
        if asking is None:
            result = await _create(context, deployment, manifest)
        elif container and container.exit and is_commit(commit := container.exit.message.strip()):
            pin = PinnedModel(uri=model.uri, commit=commit)
            return await pinned_model(context, await context.statuses.update(deployment, model=pin))
        else:
            result = await cause_of(context.pods, asking)
    for pod in pods:
        if pod is not asking:
            await context.pods.delete(pod)
    return result


async def _create(context: Context, deployment: ServingDeployment, manifest: Json) -> Problem | None:
    try:
        await context.pods.create(deployment, manifest)
    except ApiError as error:
        if not error.is_refusal:
            raise
        return Problem("PodRefused", error.cause)
    return None


def _pin_pod(deployment: ServingDeployment, images: Images) -> Json:
    engine = engine_template(deployment, "decode", "", deployment.spec.model, None, images, leader=True)
    container = next(each for each in engine["spec"]["initContainers"] if each["name"] == "download")
    container["command"] = [*container["command"][:3], "pin"]
    container["volumeMounts"] = [each for each in container["volumeMounts"] if each["mountPath"] != model_cache.MOUNT]
    mounted = {mount["name"] for mount in container["volumeMounts"]}
    spec = {field: engine["spec"][field] for field in INHERITED if field in engine["spec"]} | {
        "containers": [container],
        "volumes": [volume for volume in engine["spec"]["volumes"] if volume["name"] in mounted],
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
    }
    theirs = (deployment.spec.decode.template or {}).get("metadata", {})
    labels = theirs.get("labels", {}) | {names.COMPONENT_LABEL: names.PIN, names.REVISION_LABEL: digest_of(spec)}
    return {"metadata": theirs | {"generateName": f"{deployment.name}-pin-", "labels": labels}, "spec": spec}
