"""Metrics of the cluster's GPUs and of Oarlock's resources, read from the caches. Only the leader reports them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oarlock.api.autoscaling import seconds_of
from oarlock.api.catalog import AdapterCatalog
from oarlock.api.queue import Queue
from oarlock.api.serving import ServingDeployment
from oarlock.api.training import TrainingJob
from oarlock.controllers.gpu_use import USES, gpus_among, gpus_held, use_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.kube.kinds import Json

_DEPLOYMENT = ("namespace", "serving_deployment")


class StateMetrics(Collector):
    def __init__(self, context: Context) -> None:
        self._resources = context.resources
        self._gpus: Counter[str] = Counter()  # kept in step with the watches, so that a scrape walks no pods
        context.pods.cache.listen(self._pod_changed)
        context.nodes.listen(self._node_changed)

    def collect(self) -> Iterator[Metric]:
        used = {use: self._gpus[use] for use in USES}
        used["free"] = max(self._gpus["all"] - sum(used.values()), 0)
        yield _gauge("gpus", "The cluster's GPUs, by what holds them.", ["use"], used.items())
        jobs = Counter(job.status.state or "Pending" for job in self._resources.cache(TrainingJob))
        yield _gauge("training_jobs", "TrainingJobs, by state.", ["state"], jobs.items())
        yield from self._queues()
        yield from self._deployments()
        catalogs = (
            (each.namespace, each.name, each.status.is_true("Ready")) for each in self._resources.cache(AdapterCatalog)
        )
        yield _gauge("catalog_ready", "Whether a catalog is Ready.", ["namespace", "adapter_catalog"], catalogs)

    def _queues(self) -> Iterator[Metric]:
        queues = [*self._resources.cache(Queue)]
        held = ((queue.name, queue.status.gpus or 0) for queue in queues)
        yield _gauge("queue_gpus", "GPUs that a queue's pods hold.", ["queue"], held)
        quotas = ((queue.name, gpus_among(queue.spec.quota)) for queue in queues)
        yield _gauge("queue_quota_gpus", "GPUs that a queue is guaranteed.", ["queue"], quotas)

    def _deployments(self) -> Iterator[Metric]:
        ready, replicas, objectives, decisions = [], [], [], []
        for deployment in self._resources.cache(ServingDeployment):
            where, status, slo = (deployment.namespace, deployment.name), deployment.status, deployment.spec.slo
            ready.append((*where, status.is_true("Ready")))
            for name, pool in (("prefill", status.prefill), ("decode", status.decode)):
                replicas += [(*where, name, state, count) for state, count in pool or ()]
            objectives += [(*where, name, seconds_of(duration)) for name, duration in slo or () if duration]
            if decision := status.condition("Autoscaled"):
                decisions.append((*where, decision.reason, 1))
        yield _gauge("serving_ready", "Whether a deployment is Ready.", _DEPLOYMENT, ready)
        yield _gauge(
            "serving_replicas", "Desired, ready and updated replicas.", [*_DEPLOYMENT, "pool", "state"], replicas
        )
        yield _gauge("serving_slo_seconds", "The stated objectives.", [*_DEPLOYMENT, "objective"], objectives)
        yield _gauge("serving_autoscaler_decision", "1 for the present reason.", [*_DEPLOYMENT, "reason"], decisions)

    def _pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        for pod, sign in ((before, -1), (after, 1)):
            if pod and pod.node:
                self._gpus[use_of(pod)] += sign * gpus_held(pod)

    def _node_changed(self, before: Json | None, after: Json | None) -> None:
        for node, sign in ((before, -1), (after, 1)):
            if node:
                self._gpus["all"] += sign * gpus_among(node["status"]["allocatable"])


def _gauge(name: str, text: str, labels: Iterable[str], rows: Iterable[tuple[object, ...]]) -> Metric:
    """Each row is label values, then the number."""
    gauge = GaugeMetricFamily(f"oarlock_{name}", text, labels=[*labels])
    for *values, number in rows:
        assert isinstance(number, int | float)
        gauge.add_metric([*map(str, values)], number)
    return gauge
