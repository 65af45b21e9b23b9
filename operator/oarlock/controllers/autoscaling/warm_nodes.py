"""Shortens start-ups: remembers the nodes whose cache holds the model, and fills that of the likeliest next nodes."""

import copy

from oarlock.api.autoscaling import WarmNodes
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.serving import names
from oarlock.controllers.serving.pinning import INHERITED
from oarlock.controllers.serving.revisions import Revision
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import Json
from oarlock.scheduler import node_from, requests_of, shape_from
from oarlock.scheduler.ledger import Ledger
from oarlock.scheduler.nodes import bits
from oarlock.scheduler.resources import gpus_in

PREFETCH = "prefetch"
_NODE_ANNOTATION = "oarlock.dev/prefetch-node"
_SPARE_NODES = 2
_REMEMBERED = 128


async def keep_warm(context: Context, deployment: ServingDeployment, revision: Revision | None) -> WarmNodes | None:
    """Returns what the status should say."""
    known = deployment.status.warm_nodes
    if revision is None:
        return known
    ours = [pod for pod in context.pods.of(deployment) if pod.controller_uid == deployment.uid]
    current = [pod for pod in ours if pod.labels.get(names.REVISION_LABEL) == revision.name]
    filled = [pod.node for pod in current if pod.node and (pod.ready or pod.phase == "Succeeded") and _has_model(pod)]
    earlier = known.nodes if known and known.revision == revision.name else []
    warm = [node for node in dict.fromkeys([*earlier, *sorted(filled)]) if context.nodes.get("", node)][-_REMEMBERED:]

    room = sum(
        (pool.replicas.most - deployment.size_of(name)) * pool.nodes_per_replica
        for name, pool in deployment.pools.items()
    )
    wanted = min(room, _SPARE_NODES) if deployment.spec.model.cache else 0
    fetching = []
    for pod in ours:
        if pod.labels.get(names.COMPONENT_LABEL) == PREFETCH and not pod.terminating:
            node = pod.annotations.get(_NODE_ANNOTATION, "")
            # One that is done stays until the status says so. One that failed stays, and so isn't tried for ever.
            if wanted and pod in current and node not in earlier and context.nodes.get("", node):
                fetching.append(node)
            else:
                await context.pods.delete(pod)
    in_use = {pod.node for pod in current if pod.active and names.VLLM_LABEL in pod.labels}
    missing = wanted - len({*warm, *fetching} - in_use)
    if missing > 0 and revision.name == deployment.status.stable_revision and None not in in_use:
        template = revision.templates["decode"][0]
        for node in _likeliest(context, template, {*warm, *fetching, *filter(None, in_use)})[:missing]:
            try:
                await context.pods.create(deployment, _prefetch_pod(deployment, template, revision.name, node))
            except ApiError as error:
                if not error.is_refusal:  # A quota may have no room for it. Replicas then start as they would have.
                    raise
    return WarmNodes(revision=revision.name, nodes=warm) if deployment.spec.model.cache else None


def _has_model(pod: Pod) -> bool:
    return names.VLLM_LABEL in pod.labels or pod.labels.get(names.COMPONENT_LABEL) == PREFETCH


def _likeliest(context: Context, template: Json, excluded: set[str]) -> list[str]:
    """Nodes that suit an engine, first those with the most GPUs that no other serving holds."""
    ledger, gpus = Ledger(), {}
    for raw in context.nodes:
        node = node_from(raw)
        if node.name not in excluded and (count := gpus_in(tuple(node.allocatable.items()))):
            ledger.set_node(node.name, node)
            gpus[node.name] = float(count)
    if not gpus:
        return []
    for pod in context.pods.cache:
        if pod.node and pod.node in gpus and pod.active:
            yields = "oarlock.dev/trainingjob" in pod.labels
            gpus[pod.node] -= gpus_in(requests_of(pod.as_json())) * (0.5 if yields else 1)
    eligible = {*bits(ledger.index.judge(shape_from(template).rules)[0])}
    suitable = (name for name in gpus if ledger.index.numbers[name] in eligible and gpus[name] > 0)
    return sorted(suitable, key=lambda name: (-gpus[name], name))


def _prefetch_pod(deployment: ServingDeployment, engine: Json, revision: str, node: str) -> Json:
    """The engine's init containers, and then its image, so that the node has that too. It takes no GPU."""
    engine = copy.deepcopy(engine)
    vllm, first = engine["spec"]["containers"][0], engine["spec"]["initContainers"]
    first = first[: 1 + next(place for place, each in enumerate(first) if each["name"] == "download")]
    pull = {key: vllm[key] for key in ("name", "image", "imagePullPolicy", "securityContext") if key in vllm}
    mounted = {mount["name"] for container in first for mount in container.get("volumeMounts", ())}
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    spec = {field: engine["spec"][field] for field in INHERITED if field in engine["spec"]} | {
        "initContainers": first,
        "containers": [pull | {"command": ["python3", "-c", ""], "resources": first[-1].get("resources", {})}],
        "volumes": [volume for volume in engine["spec"]["volumes"] if volume["name"] in mounted],
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}}
        },
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
    }
    theirs = (deployment.spec.decode.template or {}).get("metadata", {})
    metadata = {
        "generateName": f"{deployment.name}-prefetch-",
        "labels": theirs.get("labels", {}) | {names.COMPONENT_LABEL: PREFETCH, names.REVISION_LABEL: revision},
        "annotations": theirs.get("annotations", {}) | {_NODE_ANNOTATION: node},
    }
    return {"metadata": metadata, "spec": spec}
