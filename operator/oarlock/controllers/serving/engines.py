"""Carries out a rollout's plan as gangs of pods."""

from collections import defaultdict

from oarlock.api.serving import ServingDeployment
from oarlock.controllers.gangs import GANG_LABEL, Gang, GangSpec, NewPod, Part, rank_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.serving import names
from oarlock.controllers.serving.engine_pods import Revision
from oarlock.controllers.serving.rollout import Engine, Plan, Slot, plan
from oarlock.controllers.statuses import Finding


def slot_of(pod: Pod) -> Slot:
    return Slot(pod.labels.get(names.REVISION_LABEL, ""), pod.labels.get(names.POOL_LABEL, ""), rank_of(pod))


class Engines:
    """One deployment's engines during one reconcile. With no `revision`, those that exist are only kept."""

    def __init__(self, context: Context, deployment: ServingDeployment, revision: Revision | None) -> None:
        self._context, self._deployment, self._revision = context, deployment, revision
        active = [
            Engine(pod.uid, slot_of(pod), pod.labels[GANG_LABEL], pod.node is not None, pod.ready)
            for pod in self.pods()
            if pod.active
        ]
        wanted = {name: pool.replicas.min for name, pool in deployment.pools.items()}
        self._plan = plan(active, revision.name, wanted) if revision else Plan({}, [])
        retired = set(self._plan.retire)
        self.gangs = self._declare({each.slot: each.gang for each in active if each not in retired} | self._plan.start)

    def pods(self) -> list[Pod]:
        ours = (pod for pod in self._context.pods.of(self._deployment) if pod.controller_uid == self._deployment.uid)
        return sorted((pod for pod in ours if GANG_LABEL in pod.labels), key=lambda pod: (pod.created_at, pod.name))

    async def apply(self) -> None:
        """Deleting a pod drains it: routers stop at its SIGTERM, and vLLM lives until its last request has ended."""
        context = self._context
        going = {engine.id for engine in self._plan.retire}
        going |= {uid for gang in self.gangs.values() for uid in gang.leaving}
        for pod in self.pods():
            if pod.finished and not pod.terminating:
                cause = pod.disruption.message if pod.disruption else "it ended"
                finding = Finding("Scheduled", False, "EngineLost", f"pod {pod.name} is replaced: {cause}", True)
                context.events.record(self._deployment, finding.reason, finding.message, warning=True)
                if gang := self.gangs.get(self._plan.start.get(slot_of(pod), "")):
                    context.gangs.back_off(gang, finding)  # A node may reject each new pod at once.
            if pod.finished or pod.uid in going:
                await context.pods.delete(pod)
        if self._revision:
            new: dict[str, list[NewPod]] = defaultdict(list)
            for slot, name in self._plan.start.items():
                manifest = self._revision.pod(self._deployment, slot.pool, slot.number)
                new[name].append(NewPod(slot.pool, slot.number, manifest))
            for name, pods in new.items():
                await context.gangs.create_pods(self.gangs[name], pods)

    def _declare(self, slots: dict[Slot, str]) -> dict[str, Gang]:
        gangs, spec = self._context.gangs, self._deployment.spec
        parts: dict[str, list[Part]] = defaultdict(list)
        for slot, name in sorted(slots.items()):
            parts[name].append(Part(slot.pool, 1, 1))
        for gang in gangs.of(self._deployment):
            if gang.spec.name not in parts:
                gangs.withdraw(gang)
        return {
            name: gangs.declare(
                self._deployment,
                GangSpec(name, tuple(members), spec.queue, spec.topology, preemptible=False, endless=True),
            )
            for name, members in parts.items()
        }
