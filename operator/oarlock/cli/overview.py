"""What `oarlock top` shows, as plain data that stays current through watches."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

from oarlock import scheduler as core
from oarlock.api.base import Resource
from oarlock.api.queue import Queue
from oarlock.api.serving import ServingDeployment
from oarlock.api.training import TrainingJob
from oarlock.controllers.gpu_use import USES, gpus_among, gpus_held, use_of
from oarlock.controllers.ownership import OWNER_LABEL
from oarlock.controllers.pod import reduce_pod
from oarlock.kube.cache import Cache
from oarlock.kube.client import Api, ApiError
from oarlock.kube.kinds import NODE, POD, Json, kind_of
from oarlock.scheduler.resources import is_gpu

_HOLDING = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}


class Overview:
    """Nodes and queues are left out for a user who may read only a namespace."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._jobs = Cache(api, kind_of(TrainingJob), TrainingJob.model_validate, namespace=namespace)
        self._deployments = Cache(
            api, kind_of(ServingDeployment), ServingDeployment.model_validate, namespace=namespace
        )
        self._queues = Cache(api, kind_of(Queue), Queue.model_validate)
        self._nodes = Cache(api, NODE, core.node_from)
        self._pods = Cache(api, POD, _holding, _HOLDING)
        self._own_pods = Cache(api, POD, _holding, _HOLDING, namespace)
        self._caches: list[Cache[Any]] = [self._jobs, self._deployments]

    async def load(self) -> None:
        for cache in self._caches:
            await cache.relist()
        if await _may_list(self._queues):
            self._caches.append(self._queues)
        if not await _may_list(self._pods):
            self._pods = self._own_pods
            await self._pods.relist()
        elif await _may_list(self._nodes):
            self._caches.append(self._nodes)
        self._caches.append(self._pods)

    @property
    def is_cut_off(self) -> bool:
        return any(cache.failing for cache in self._caches)

    async def follow(self) -> None:
        await asyncio.gather(*(cache.run() for cache in self._caches))

    def snapshot(self) -> Json:
        by_node: dict[str, Counter[str]] = defaultdict(Counter)
        by_owner: Counter[str] = Counter()
        for node, use, owner, gpus in self._pods:
            by_node[node][use] += gpus
            by_owner[owner] += gpus
        nodes = (_node(node, by_node[node.name]) for node in sorted(self._nodes, key=lambda each: each.name))
        return {
            "nodes": [node for node in nodes if node["gpus"]],
            "queues": [_queue(queue) for queue in sorted(self._queues, key=_order)],
            "jobs": [_job(job, by_owner[job.uid]) for job in sorted(self._jobs, key=_order)],
            "deployments": [_deployment(each, by_owner[each.uid]) for each in sorted(self._deployments, key=_order)],
        }


async def _may_list(cache: Cache[Any]) -> bool:
    try:
        await cache.relist()
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True


def _holding(raw: Json) -> tuple[str, str, str, int] | None:
    pod = reduce_pod(raw)
    gpus = gpus_held(pod)
    return (pod.node or "", use_of(pod), pod.labels.get(OWNER_LABEL, ""), gpus) if gpus else None


def _order(resource: Resource) -> tuple[bool, str, str]:
    return resource.status.is_true("Succeeded") or resource.status.is_true("Failed"), resource.namespace, resource.name


def _node(node: core.Node, used: Counter[str]) -> Json:
    gpus = sum(amount for resource, amount in node.allocatable.items() if is_gpu(resource))
    prefix = "node.kubernetes.io/"
    trouble = [taint.key.removeprefix(prefix) for taint in node.taints if taint.key.startswith(prefix)]
    counts = {use: used[use] for use in USES} | {"free": max(gpus - used.total(), 0)}
    return {"name": node.name, "model": node.gpu_model, "gpus": gpus, "trouble": sorted({*trouble})} | counts


def _queue(queue: Queue) -> Json:
    quota = gpus_among(queue.spec.quota)
    return {"name": queue.name, "gpus": queue.status.gpus or 0, "quota": quota, "weight": queue.spec.weight}


def _job(job: TrainingJob, gpus: int) -> Json:
    status = job.status
    return {
        "namespace": job.namespace,
        "name": job.name,
        "state": status.state or "Pending",
        "workers": status.workers,
        "gpus": gpus,
        "step": status.progress and status.progress.step,
        "loss": status.progress and status.progress.loss,
        "goodput": status.progress and status.progress.goodput,
        "restarts": sum(status.restarts.model_dump().values()),
    }


def _deployment(deployment: ServingDeployment, gpus: int) -> Json:
    status = deployment.status
    ready = status.condition("Ready")
    pools = {"prefill": status.prefill, "decode": status.decode}
    return {
        "namespace": deployment.namespace,
        "name": deployment.name,
        "state": "Ready" if status.is_true("Ready") else ready.reason if ready else "Pending",
        "model": deployment.model_name,
        "gpus": gpus,
    } | {name: pool and {"ready": pool.ready, "desired": pool.desired} for name, pool in pools.items()}
