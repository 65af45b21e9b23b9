"""A loop for each deployment whose size may vary: scrape, decide, and write the decision if it is news.

A decision is stored in the status before anything acts on it, so a restarted operator goes on from the same sizes.
"""

import asyncio
import logging
import time
from contextlib import suppress

import aiohttp

from oarlock.api.autoscaling import AutoscalingStatus, seconds_of
from oarlock.api.serving import ServingDeployment
from oarlock.autoscaler.autoscaler import Autoscaler
from oarlock.autoscaler.decision import Decision, Reason
from oarlock.autoscaler.model import Bounds, Goal, PoolState, Snapshot
from oarlock.controllers.autoscaling.memory import packed, unpacked
from oarlock.controllers.autoscaling.metrics import engine_sample, router_sample
from oarlock.controllers.autoscaling.scraper import new_session, scrape
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.serving import names
from oarlock.controllers.serving.replicas import pod_groups
from oarlock.controllers.serving.revisions import Revision
from oarlock.controllers.statuses import Finding, GoneError
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import Json
from oarlock.scheduler import parse_amounts
from oarlock.scheduler.resources import gpus_in
from oarlock_workers.engine.protocol import ROUTER_METRICS_PORT, SIDECAR_PORT

log = logging.getLogger(__name__)

CONDITION = "Autoscaled"
_ASLEEP_INTERVAL = 1.0
_FIRST_SAVE, _SLOWEST_SAVE = 6, 120  # in steps
_LONGEST_GPU_WAIT = 60
"""A longer wait for GPUs is a full cluster, which starting earlier wouldn't help."""


class Autoscalers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._loops: dict[str, tuple[_Loop, asyncio.Task[None]]] = {}

    async def reconcile(self, deployment: ServingDeployment, revision: Revision | None) -> None:
        if deployment.is_autoscaled:
            if deployment.uid not in self._loops:
                loop = _Loop(self._context, deployment)
                self._loops[deployment.uid] = loop, asyncio.create_task(loop.run())
            if revision:
                self._loops[deployment.uid][0].gpus = _gpus_by_pool(revision)
            return
        self.forget(deployment)
        if deployment.spec.slo or deployment.spec.autoscaling or deployment.status.condition(CONDITION):
            hint = "Each pool has replicas.min replicas. Set replicas.max above that to size it for its load."
            await self._context.statuses.update(
                deployment, [Finding(CONDITION, False, "FixedSize", hint)], autoscaling=None
            )

    def forget(self, deployment: ServingDeployment) -> None:
        if running := self._loops.pop(deployment.uid, None):
            running[1].cancel()


def _gpus_by_pool(revision: Revision) -> dict[str, int]:
    def of_pod(template: Json) -> int:
        limits = (each.get("resources", {}).get("limits") for each in template["spec"]["containers"])
        return max(sum(gpus_in(tuple(parse_amounts(each).items())) for each in limits), 1)

    return {pool: of_pod(templates[0]) * revision.nodes(pool) for pool, templates in revision.templates.items()}


class _Loop:
    def __init__(self, context: Context, deployment: ServingDeployment) -> None:
        self.gpus: dict[str, int] = {}
        self._context, self._uid = context, deployment.uid
        stored = deployment.status.autoscaling
        self._autoscaler = Autoscaler(unpacked(stored.memory if stored else None))
        self._revision = stored.revision if stored else None
        self._starting: set[str] = set()
        self._requests, self._unsaved, self._save_after = 0.0, 0, _FIRST_SAVE

    async def run(self) -> None:
        async with new_session() as session:
            while isinstance(deployment := self._context.resources.by_uid(self._uid), ServingDeployment):
                interval = self._context.settings.autoscaler_interval_seconds
                if not any(deployment.size_of(pool) for pool in deployment.pools):
                    interval = min(interval, _ASLEEP_INTERVAL)  # Whoever comes first waits for this, too.
                began = time.monotonic()
                try:
                    with suppress(GoneError):
                        await self._step(session, deployment)
                except ApiError as error:
                    log.warning("cannot scale %s/%s: %s", deployment.namespace, deployment.name, error)
                except Exception:
                    log.exception("the autoscaler of %s/%s starts afresh", deployment.namespace, deployment.name)
                    self._autoscaler = Autoscaler()
                await asyncio.sleep(max(began + interval - time.monotonic(), interval / 5))

    async def _step(self, session: aiohttp.ClientSession, deployment: ServingDeployment) -> None:
        snapshot = await self._snapshot(session, deployment)
        latest = self._context.resources.by_uid(self._uid)
        if not isinstance(latest, ServingDeployment) or latest.metadata.generation != deployment.metadata.generation:
            return
        if latest.status.stable_revision != self._revision:
            self._revision = latest.status.stable_revision
            self._autoscaler.engines_changed()
        decision = self._autoscaler.step(snapshot, self._goal(latest))
        requests = sum(sum(router.prompts) for router in snapshot.routers.values() if router)
        self._unsaved += requests > self._requests  # So an idle deployment writes nothing.
        self._requests = requests
        # Until the serving controller has seen this generation, a write would claim that it had.
        if latest.status.observed_generation == latest.metadata.generation:
            await self._publish(latest, decision, has_routers=bool(snapshot.routers))

    def _goal(self, deployment: ServingDeployment) -> Goal:
        slo, limits = deployment.spec.slo, deployment.spec.autoscaling
        return Goal(
            {
                name: Bounds(pool.replicas.min, pool.replicas.most, self.gpus.get(name, 1))
                for name, pool in deployment.pools.items()
            },
            seconds_of(slo.time_to_first_token if slo else None),
            seconds_of(slo.time_per_output_token if slo else None),
            limits.gpu_budget if limits else None,
            seconds_of(limits.scale_down_after if limits else None),
        )

    async def _snapshot(self, session: aiohttp.ClientSession, deployment: ServingDeployment) -> Snapshot:
        now, groups = time.time(), [group for group in pod_groups(self._context, deployment) if group.whole]
        leaders = [group.pods[0] for group in groups if group.ready]
        start_ups = [_start_up(pod, now) for pod in leaders if pod.uid in self._starting]
        # A replica that turns unready and ready again hasn't started.
        known = {group.pods[0].uid for group in groups if not group.ready}
        young = {group.pods[0].uid for group in groups if now - group.pods[0].created_at < 30}
        self._starting = known & (self._starting | young)
        routers = [
            pod
            for pod in self._context.pods.of(deployment)
            if pod.labels.get(names.COMPONENT_LABEL) == names.ROUTER and pod.ready and pod.active
        ]
        engines, fronts = await asyncio.gather(
            asyncio.gather(*(scrape(session, pod, SIDECAR_PORT, engine_sample) for pod in leaders)),
            asyncio.gather(*(scrape(session, pod, ROUTER_METRICS_PORT, router_sample) for pod in routers)),
        )
        pools = {
            pool: PoolState(
                deployment.size_of(pool),
                {
                    pod.uid: sample
                    for pod, sample in zip(leaders, engines, strict=True)
                    if pod.labels[names.POOL_LABEL] == pool
                },
            )
            for pool in deployment.pools
        }
        return Snapshot(now, pools, {pod.uid: each for pod, each in zip(routers, fronts, strict=True)}, start_ups)

    async def _publish(self, deployment: ServingDeployment, decision: Decision, has_routers: bool) -> None:
        before = {pool: deployment.size_of(pool) for pool in deployment.pools}
        told = deployment.status.condition(CONDITION)
        is_current = told and (told.reason, told.observed_generation) == (
            decision.reason,
            deployment.metadata.generation,
        )
        if is_current and before == decision.sizes and self._unsaved < self._save_after:
            return
        memory, reason = self._autoscaler.memory, decision.reason
        status = AutoscalingStatus(
            replicas=dict(decision.sizes),
            revision=self._revision,
            start_up_seconds=round(memory.capacity.start_up) if memory.capacity.start_ups else None,
            memory=packed(memory),
        )
        warning = reason.is_trouble and (has_routers or reason is not Reason.NO_METRICS)
        finding = Finding(CONDITION, not reason.is_trouble, reason.value, decision.message, warning)
        await self._context.statuses.update(deployment, [finding], autoscaling=status)
        if self._unsaved >= self._save_after:
            self._save_after = min(2 * self._save_after, _SLOWEST_SAVE)
        self._unsaved = 0
        if changes := [
            f"{pool} {before[pool]} to {size}" for pool, size in decision.sizes.items() if size != before[pool]
        ]:
            self._context.wake(deployment)
            self._context.events.record(deployment, "Scaled", f"Scaled {' and '.join(changes)}. {decision.message}")


def _start_up(pod: Pod, now: float) -> float:
    return now - max(pod.created_at, (pod.bound_at or now) - _LONGEST_GPU_WAIT)
