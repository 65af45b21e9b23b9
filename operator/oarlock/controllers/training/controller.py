"""Keeps a TrainingJob's pods in being. The scheduler says where they run, and the coordinator which of them train."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence

from prometheus_client import REGISTRY

from oarlock.api.base import Service
from oarlock.api.catalog import AdapterCatalog
from oarlock.api.training import TrainingJob
from oarlock.controllers.gangs import Gang, GangSpec, NewPod, Part, rank_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context, Controller
from oarlock.controllers.training.catalogs import Catalogs
from oarlock.controllers.training.cleanup import finish, remove_pods
from oarlock.controllers.training.identity import identify
from oarlock.controllers.training.metrics import TrainingMetrics
from oarlock.controllers.training.pod_fates import departure_of
from oarlock.controllers.training.reporting import report
from oarlock.controllers.training.run import Run
from oarlock.controllers.training.worker_pods import DIGEST_ANNOTATION, spec_digest, worker_pod
from oarlock.coordinator.failures import DEADLINE_EXCEEDED, Outcome, nodes_to_avoid
from oarlock.coordinator.policy import Departure
from oarlock.coordinator.server import RefusedError, serve
from oarlock.coordinator.session import Session

PART = "worker"
_CONCURRENT_REVIEWS = 16  # callers can't crowd out the operator's other requests

_SUSPENDED = Departure("Suspended", "The job was suspended", disruptive=False)
_SURPLUS = Departure("Shrunk", "spec.workers was lowered", disruptive=False)
_OUTDATED = Departure("Updated", "The job's spec was changed", disruptive=False)


class TrainingController(Controller[TrainingJob]):
    resource = TrainingJob

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._runs: dict[str, Run] = {}
        self._catalogs = Catalogs(context)
        self._reviews = asyncio.Semaphore(_CONCURRENT_REVIEWS)

    async def run(self) -> None:
        REGISTRY.register(TrainingMetrics(self._runs))
        settings = self.context.settings
        with contextlib.closing(await serve(self._authenticate, settings.listen_address, settings.coordinator_port)):
            await asyncio.Event().wait()

    def forget(self, resource: TrainingJob) -> None:
        self._catalogs.forget(resource)
        self._end_run(resource)

    async def reconcile(self, resource: TrainingJob) -> None:
        pods = [pod for pod in self.context.pods.of(resource) if pod.controller_uid == resource.uid]
        if resource.finished:
            self._withdraw(resource)
            if all(pod.finished or pod.terminating for pod in pods):
                self._end_run(resource)
            else:
                self._observe(resource, None, pods)
            await finish(self.context, resource, pods)
            return
        catalog, obstacle = self._catalogs.find(resource, started=any(pod.active for pod in pods))
        gang = service = None
        if resource.spec.suspend or (obstacle and not any(pod.active for pod in pods)):
            service = self._withdraw(resource)
        else:
            gang = self.context.gangs.declare(resource, self._gang_spec(resource, pods), resource.status.service)
        run, departures = self._observe(resource, gang, pods)
        if self._is_overdue(resource):
            run = self._run_of(resource)
            message = f"It did not end within {resource.spec.active_deadline_seconds} s"
            run.job.outcome = run.job.outcome or Outcome(False, DEADLINE_EXCEEDED, message)
        if run and run.job.outcome:
            await run.write()
            self.context.wake(resource)
            return
        await remove_pods(self.context, resource, run, pods, departures)
        if gang and not obstacle:
            await self._create_pods(resource, gang, run, catalog)
        scheduled = gang.scheduled if gang and not obstacle else obstacle
        await report(self.context, resource, run, pods, scheduled, gang.service if gang else service)
        if run and run.is_spent() and not any(pod.node and not pod.finished for pod in pods):
            self._end_run(resource)

    def _gang_spec(self, resource: TrainingJob, pods: Sequence[Pod]) -> GangSpec:
        spec, membership, failures = resource.spec, resource.status.membership, resource.status.failures
        saves = membership.saves if membership else False
        avoided = nodes_to_avoid(failures)
        if run := self._runs.get(resource.uid):
            # A frozen node counts as ready for most of a minute, and must not get the replacement meanwhile.
            silent = {pod.node for pod in pods if pod.name in run.job.lost and pod.node and not pod.finished}
            saves, avoided = run.job.saves, nodes_to_avoid(run.job.ledger.history) | silent
        return GangSpec(
            name="workers",
            parts=(Part(PART, spec.workers.min, spec.workers.max or spec.workers.min, spec.workers.multiple_of),),
            queue=spec.queue,
            topology=spec.topology,
            gpu_models=tuple(spec.gpu_models),
            can_yield=saves or spec.saves_on_sigterm,
            avoid_nodes=avoided,
        )

    def _withdraw(self, resource: TrainingJob) -> Service | None:
        for gang in self.context.gangs.of(resource):
            self.context.gangs.withdraw(gang)
            return gang.service
        return resource.status.service

    def _observe(
        self, resource: TrainingJob, gang: Gang | None, pods: Sequence[Pod]
    ) -> tuple[Run | None, dict[str, Departure]]:
        """Works out which pods must go, and tells the coordinator if any pod has got as far as a kubelet."""
        departures = {pod.uid: departure for pod in pods if (departure := departure_of(pod, gang))}
        staying = [pod for pod in pods if pod.active and pod.uid not in departures]
        if resource.spec.suspend:
            departures |= dict.fromkeys((pod.uid for pod in staying), _SUSPENDED)
        elif resource.metadata.generation > 1:
            departures |= self._unwanted(resource, staying)
        membership = resource.status.membership
        if (
            resource.uid in self._runs
            or (membership and membership.pods)
            or any(p.containers or p.finished for p in pods)
        ):
            run = self._run_of(resource)
            placing = bool(gang and gang.granted)
            run.observe(resource, [pod for pod in pods if pod.node or (placing and pod.active)], departures)
            return run, departures
        return None, departures

    def _unwanted(self, resource: TrainingJob, staying: Sequence[Pod]) -> dict[str, Departure]:
        run, digest = self._runs.get(resource.uid), spec_digest(resource)
        trainers = run.job.trainers if run else {}
        outdated = {pod.uid: _OUTDATED for pod in staying if pod.annotations.get(DIGEST_ANNOTATION) != digest}
        if outdated and not trainers:
            return outdated
        by_merit = sorted(staying, key=lambda pod: (not pod.node, pod.name not in trainers, rank_of(pod)))
        return {pod.uid: _SURPLUS for pod in by_merit[resource.spec.workers.max or resource.spec.workers.min :]}

    def _is_overdue(self, resource: TrainingJob) -> bool:
        limit, started = resource.spec.active_deadline_seconds, resource.status.start_time
        if not limit or not started or resource.spec.suspend:
            return False
        left = started.timestamp() + limit - time.time()
        if left > 0:
            self.context.wake(resource, left)
        return left <= 0

    async def _create_pods(
        self, resource: TrainingJob, gang: Gang, run: Run | None, catalog: AdapterCatalog | None
    ) -> None:
        missing = gang.missing(PART)
        if not missing:
            return
        if run and (backoff := run.job.ledger.launch_after - time.time()) > 0:
            self.context.wake(resource, backoff)
            return
        taken = {rank_of(pod) for pod in gang.members(PART)}
        ranks = itertools.islice((rank for rank in itertools.count() if rank not in taken), missing)
        pod = worker_pod(resource, self.context.settings, catalog)
        # A new name each time, since a pod on a dead node may never go away.
        named = ((rank, pod["metadata"] | {"generateName": f"{resource.name}-{rank}-"}) for rank in ranks)
        await self.context.gangs.create_pods(
            gang, [NewPod(PART, rank, pod | {"metadata": meta}) for rank, meta in named]
        )

    def _run_of(self, resource: TrainingJob) -> Run:
        if resource.uid not in self._runs:
            self._runs[resource.uid] = Run(self.context, resource)
        return self._runs[resource.uid]

    def _end_run(self, resource: TrainingJob) -> None:
        if run := self._runs.pop(resource.uid, None):
            run.session.close()

    async def _authenticate(self, token: str) -> tuple[Session, str]:
        async with self._reviews:
            pod = await identify(self.context, token)
        resource = self.context.resources.by_uid(pod.controller_uid or "")
        if not isinstance(resource, TrainingJob) or resource.namespace != pod.namespace:
            raise RefusedError("this pod belongs to no TrainingJob")
        if resource.metadata.deletion_timestamp or (resource.finished and resource.uid not in self._runs):
            raise RefusedError("the job is over")
        run = self._run_of(resource)
        if pod.name not in run.job.members:
            self.context.wake(resource)
        return run.session, pod.name
