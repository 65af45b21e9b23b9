"""Carries out a rollout's plan as gangs of pods."""

from collections import defaultdict

from oarlock.api.serving import ServingDeployment
from oarlock.controllers.causes import cause_of
from oarlock.controllers.gangs import Gang, GangSpec, NewPod, Part
from oarlock.controllers.pod import Problem
from oarlock.controllers.runtime import Context
from oarlock.controllers.serving.replicas import PodGroup, pod_groups
from oarlock.controllers.serving.revisions import Revision
from oarlock.controllers.serving.rollout import Bounds, Goal, Plan, bounds_of, plan
from oarlock.controllers.statuses import Finding
from oarlock.scheduler import Reason

REPLICA_FAILED = "ReplicaFailed"
NO_ROOM = (Reason.NO_ROOM, Reason.QUOTA, Reason.PODS_LEAVING, "ResourceQuota")


def pool_bounds(deployment: ServingDeployment) -> dict[str, Bounds]:
    sizes, rollout = {pool: deployment.size_of(pool) for pool in deployment.pools}, deployment.spec.rollout
    return bounds_of(sizes, rollout.max_surge, rollout.max_unavailable)


class Engines:
    """One deployment's engines during one reconcile. Making it declares their gangs.

    With no `target`, the stable revision is kept up. With neither, what exists is left as it is.
    """

    def __init__(
        self, context: Context, deployment: ServingDeployment, target: Revision | None, stable: Revision | None
    ) -> None:
        self._context, self._deployment = context, deployment
        self._revisions = {each.name: each for each in (stable, target) if each}
        self._groups = pod_groups(context, deployment)
        leaving = {uid for gang in context.gangs.of(deployment) for uid in (*gang.leaving, *gang.discarded)}
        whole = [each for each in self._groups if each.whole and not any(pod.uid in leaving for pod in each.pods)]
        replicas = {group.as_replica(context): group for group in whole}
        goal = target or stable
        self.plan = plan([*replicas], self._goal(goal, stable)) if goal else Plan()
        retired = set(self.plan.retire)
        self._staying = {replica: group for replica, group in replicas.items() if replica not in retired}
        self.gangs = self._declare()

    async def apply(self) -> Problem | None:
        """Returns why a replica had to be started afresh, if one had.

        Deleting a pod drains it: routers stop at its SIGTERM, and vLLM lives until its last request has ended.
        """
        failure = None
        staying = {id(group) for group in self._staying.values()}
        for group in self._groups:
            if id(group) not in staying:
                failure = await self._report_failure(group) or failure
                for pod in group.pods:
                    await self._context.pods.delete(pod)
        new: dict[str, list[NewPod]] = defaultdict(list)
        for slot, gang in self.plan.start.items():
            pods = self._revisions[slot.revision].pods(self._deployment, slot.pool, slot.number)
            new[gang] += [NewPod(slot.pool, rank, manifest) for rank, manifest in enumerate(pods)]
        for gang, members in new.items():
            await self._context.gangs.create_pods(self.gangs[gang], members)
        return failure

    def _goal(self, revision: Revision, stable: Revision | None) -> Goal:
        no_room = {
            part.name
            for gang in self._context.gangs.of(self._deployment)
            if gang.spec.name.startswith(revision.name) and gang.scheduled and gang.scheduled.reason in NO_ROOM
            for part in gang.spec.parts
        }
        wanted = pool_bounds(self._deployment)
        # The spec may have lost a pool that the stable revision has.
        bounds = {pool: wanted.get(pool, Bounds(1, 1, 0)) for pool in revision.templates}
        stable_pools = frozenset(stable.templates if stable else ())
        return Goal(revision.name, bounds, stable.name if stable else None, stable_pools, no_room)

    async def _report_failure(self, group: PodGroup) -> Problem | None:
        lost = next((pod for pod in group.pods if pod.finished and not pod.terminating), None)
        if lost:
            cause = f"pod {lost.name}: {lost.disruption.message if lost.disruption else 'it ended'}"
        elif group.crashed and not any(pod.terminating for pod in group.pods):
            found = await cause_of(self._context.pods, group.crashed)
            cause = found.message if found else f"vLLM stopped in pod {group.crashed.name}"
        else:
            return None
        problem = Problem(REPLICA_FAILED, f"A {group.slot.pool} replica is started afresh: {cause}")
        self._context.events.record(self._deployment, *problem, warning=True)
        if gang := self.gangs.get(self.plan.start.get(group.slot, "")):
            self._context.gangs.back_off(gang, Finding("Scheduled", False, *problem, warning=True))
        return problem

    def _declare(self) -> dict[str, Gang]:
        gangs, spec = self._context.gangs, self._deployment.spec
        parts: dict[str, dict[str, int]] = defaultdict(dict)
        nodes_of: dict[str, set[str]] = defaultdict(set)
        waiting = {gang: slot.revision for slot, gang in self.plan.start.items()}
        for replica, group in self._staying.items():
            parts[replica.gang][replica.slot.pool] = group.nodes
            nodes_of[replica.slot.revision].update(pod.node for pod in group.pods if pod.node)
            if not replica.bound:
                waiting[replica.gang] = replica.slot.revision
        for slot, name in self.plan.start.items():
            parts[name][slot.pool] = self._revisions[slot.revision].nodes(slot.pool)
        for gang in gangs.of(self._deployment):
            if gang.spec.name not in parts:
                gangs.withdraw(gang)

        def gang_spec(name: str) -> GangSpec:
            members = tuple(Part(pool, nodes, nodes) for pool, nodes in sorted(parts[name].items()))
            # KV moves between any prefill and decode of a revision. With one pool, nothing is gained by being close.
            near = frozenset(nodes_of[waiting[name]] if spec.prefill and name in waiting else ())
            if name in waiting and (warm := self._deployment.status.warm_nodes):
                near |= frozenset(warm.nodes)
            return GangSpec(name, members, spec.queue, spec.topology, preemptible=False, endless=True, near_nodes=near)

        return {name: gangs.declare(self._deployment, gang_spec(name)) for name in parts}
