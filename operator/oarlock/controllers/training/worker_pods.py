"""A worker's pod: the user's template, with the agent put in front of its command.

The agent comes from the operator's image through an init container. Its only credential is a token that no one but the
coordinator accepts, so a job needs no Secret, Service or role of its own.
"""

import orjson

from oarlock.api.base import GROUP
from oarlock.api.catalog import AdapterCatalog
from oarlock.api.storage import Storage
from oarlock.api.training import Recipe, TrainingJob
from oarlock.controllers.locations import claim_of, grant, grant_catalog
from oarlock.controllers.settings import Settings
from oarlock.controllers.templates import USER_ID, digest_of, laid_over, restricted_container, restricted_pod
from oarlock.kube.kinds import Json
from oarlock.scheduler.resources import is_gpu, parse_amount
from oarlock_workers.agent.command import is_python
from oarlock_workers.agent.protocol import TOKEN_AUDIENCE

INJECTOR = "oarlock-agent"
DIGEST_ANNOTATION = f"{GROUP}/spec-digest"

_NOTICE_SECONDS = 120
_HOME = "/oarlock"
_DATA_FOLDER = "/mnt/oarlock/data"
_RECIPE_COMMAND = ["python", "-m", "oarlock_workers.training.recipes"]
_POD_FIELDS = {"template", "recipe", "runtime", "processes_per_worker", "checkpoint", "publish"}


def spec_digest(job: TrainingJob) -> str:
    """Of all that a pod is made from, apart from the operator's settings: an upgrade replaces no worker."""
    return digest_of(job.spec.model_dump_json(include=_POD_FIELDS, exclude_defaults=True))


def trainer_name(job: TrainingJob) -> str:
    containers = _template_spec(job).get("containers")
    return str(containers[0]["name"]) if containers else "train"


def notice_seconds(job: TrainingJob) -> int:
    return int(_template_spec(job).get("terminationGracePeriodSeconds", _NOTICE_SECONDS))


def worker_pod(job: TrainingJob, settings: Settings, catalog: AdapterCatalog | None) -> Json:
    """The same for every worker, but for its name."""
    pod = laid_over(_defaults(job, settings, catalog), {}, job.spec.template)
    spec = pod["spec"]
    spec["restartPolicy"] = "Never"
    trainer, injector = spec["containers"][0], spec["initContainers"][0]
    trainer["command"] = [*_agent_command(job, settings, trainer), "--", *trainer["command"]]
    # With the trainer's own amounts the pod asks for no more than before, keeps its QoS class and satisfies quotas.
    injector["resources"] = {
        kind: {name: amount for name, amount in amounts.items() if name in ("cpu", "memory")}
        for kind, amounts in trainer.get("resources", {}).items()
        if kind != "claims"
    }
    pod["metadata"]["annotations"] = pod["metadata"].get("annotations", {}) | {DIGEST_ANNOTATION: spec_digest(job)}
    return pod


def _template_spec(job: TrainingJob) -> Json:
    spec: Json = (job.spec.template or {}).get("spec", {})
    return spec


def _defaults(job: TrainingJob, settings: Settings, catalog: AdapterCatalog | None) -> Json:
    images, home = settings.images, {"name": "oarlock", "mountPath": _HOME}
    injector = restricted_container(
        INJECTOR, images.operator, images, ["python", "-m", "oarlock_workers.agent.inject", _HOME]
    )
    injector["volumeMounts"] = [home]
    hardened = {"securityContext": injector["securityContext"]}
    trainer: Json = hardened | {
        "name": trainer_name(job),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "env": [{"name": "OARLOCK_JOB", "value": job.name}, {"name": "OARLOCK_JOB_UID", "value": job.uid}],
        "volumeMounts": [
            home,
            {"name": "oarlock-token", "mountPath": f"{_HOME}/token", "readOnly": True},
            {"name": "oarlock-shm", "mountPath": "/dev/shm"},  # the runtime's 64 MiB is too little for NCCL
        ],
    }
    theirs = _template_spec(job)
    spec = restricted_pod() | {
        "terminationGracePeriodSeconds": _NOTICE_SECONDS,
        "initContainers": [injector, *(hardened | {"name": each["name"]} for each in theirs.get("initContainers", ()))],
        "containers": [trainer, *(hardened | {"name": each["name"]} for each in theirs.get("containers", ())[1:])],
    }
    token = {"serviceAccountToken": {"audience": TOKEN_AUDIENCE, "path": "token"}}
    spec["volumes"] = [
        {"name": "oarlock", "emptyDir": {}},
        {"name": "oarlock-token", "projected": {"sources": [token]}},
        {"name": "oarlock-shm", "emptyDir": {"medium": "Memory"}},
    ]
    if theirs.get("hostNetwork"):
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"  # or the agent couldn't find the operator
    if job.spec.recipe:
        trainer |= {"image": images.training, "imagePullPolicy": images.pull_policy, "command": _RECIPE_COMMAND}
        # With no request it would get the least CPU of all pods on its node, and be evicted first.
        trainer["resources"] = {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"nvidia.com/gpu": 1}}
        _add_recipe(spec, trainer, job.spec.recipe)
    _add_outputs(spec, trainer, job, catalog)
    return spec


def _add_recipe(spec: Json, trainer: Json, recipe: Recipe) -> None:
    _set_json(trainer, "OARLOCK_RECIPE", recipe.to_json())
    grant(spec, trainer, "MODEL", recipe.model)
    if recipe.data.uri:
        grant(spec, trainer, "DATA", Storage(uri=recipe.data.uri, secret_ref=recipe.data.secret_ref))
    elif file := recipe.data.config_map:
        source = {"name": file.name, "items": [{"key": file.key, "path": file.key}]}
        spec["volumes"].append({"name": "oarlock-data", "configMap": source})
        trainer["volumeMounts"].append({"name": "oarlock-data", "mountPath": _DATA_FOLDER, "readOnly": True})
        trainer["env"].append({"name": "OARLOCK_DATA_URI", "value": f"{_DATA_FOLDER}/{file.key}"})


def _add_outputs(spec: Json, trainer: Json, job: TrainingJob, catalog: AdapterCatalog | None) -> None:
    export = job.spec.recipe.export if job.spec.recipe else None
    for role, place in (("CHECKPOINT", job.spec.checkpoint), ("EXPORT", export)):
        if place:
            grant(spec, trainer, role, place, write=True)
    if catalog and job.spec.publish:
        grant_catalog(spec, trainer, catalog, write=True)
        _set_json(trainer, "OARLOCK_PUBLISH", job.spec.publish.to_json())
    if any(place and claim_of(place.uri) for place in (job.spec.checkpoint, export, catalog and catalog.spec.storage)):
        spec["securityContext"] |= {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}


def _set_json(container: Json, name: str, value: Json) -> None:
    container["env"].append({"name": name, "value": orjson.dumps(value).decode().replace("$", "$$")})


def _agent_command(job: TrainingJob, settings: Settings, trainer: Json) -> list[str]:
    program = trainer["command"][0]
    start = [program, "-S", f"{_HOME}/agent.py"] if is_python(program) else ["/bin/sh", f"{_HOME}/start"]
    limits = trainer.get("resources", {}).get("limits", {})
    gpus = sum(parse_amount(name, amount) for name, amount in limits.items() if is_gpu(name))
    options = [f"{settings.coordinator_host}:{settings.coordinator_port}", f"--gpus={gpus}"]
    if job.spec.processes_per_worker:
        options.append(f"--processes={job.spec.processes_per_worker}")
    return [*start, *options, *(["--ray"] if job.spec.runtime == "ray" else [])]
