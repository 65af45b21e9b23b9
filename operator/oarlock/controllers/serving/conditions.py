"""Ready says whether requests are answered; Progressing says how far a change has come, or what is in its way."""

from dataclasses import dataclass

from oarlock.api.serving import PoolStatus, ServingDeployment
from oarlock.controllers.causes import cause_of
from oarlock.controllers.gangs import Gang
from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.pods import Pods
from oarlock.controllers.serving.engines import NO_ROOM, REPLICA_FAILED
from oarlock.controllers.serving.replicas import PodGroup
from oarlock.controllers.statuses import Finding
from oarlock.kube.kinds import Json
from oarlock.scheduler import Reason

COMPLETE = "Complete"
_MAX_DIAGNOSED = 8
_ON_ITS_WAY = ("Binding", "WaitingForPods", Reason.PODS_LEAVING)


@dataclass(frozen=True)
class Observation:
    deployment: ServingDeployment
    revision: str | None
    """None while the spec can't be turned into pods."""
    replicas: list[PodGroup]
    gangs: list[Gang]
    routers: list[Pod]
    router_deployment: Json | None

    def pool(self, name: str) -> PoolStatus | None:
        if name not in self.deployment.pools:
            return None
        ready = [each.slot for each in self.replicas if each.ready and each.slot.pool == name]
        updated = sum(slot.revision == self.revision for slot in ready)
        return PoolStatus(desired=self.deployment.size_of(name), ready=len(ready), updated=updated)

    @property
    def has_older(self) -> bool:
        return any(each.whole and each.slot.revision != self.revision for each in self.replicas)

    async def problem(self, pods: Pods) -> Problem | None:
        current = [pod for each in self.replicas if each.slot.revision == self.revision for pod in each.pods]
        unready = [pod for pod in current if pod.node and pod.active and not pod.ready]
        for pod in [*unready[:_MAX_DIAGNOSED], *(pod for pod in self.routers if pod.active and not pod.ready)]:
            if problem := await cause_of(pods, pod):
                return problem
        for gang in self.gangs:
            verdict = gang.scheduled
            waits = verdict and not verdict.holds and verdict.reason not in _ON_ITS_WAY
            if verdict and waits and gang.spec.name.startswith(self.revision or ""):
                cramped = self.has_older and verdict.reason in NO_ROOM
                hint = " The old engines serve meanwhile, and give way as far as rollout.maxUnavailable allows."
                return Problem(verdict.reason, verdict.message + hint * cramped)
        for condition in (self.router_deployment or {}).get("status", {}).get("conditions", ()):
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
                return Problem("PodRefused", f"The API server refuses the router's pods: {condition['message']}")
        # The pods that failed are gone, so only the condition remembers why, until their successors are ready.
        known = self.deployment.status.condition("Progressing")
        if unready and known and known.reason == REPLICA_FAILED and self.deployment.status.revision == self.revision:
            return Problem(known.reason, known.message)
        return None

    def findings(self, problem: Problem | None) -> list[Finding]:
        pools = {name: status for name in self.deployment.pools if (status := self.pool(name))}
        return [self._ready(pools, problem), self._progressing(pools, problem)]

    def _progressing(self, pools: dict[str, PoolStatus], problem: Problem | None) -> Finding:
        if problem:
            return Finding("Progressing", False, *problem, warning=True)
        if self.revision is None:
            return Finding("Progressing", True, "PinningModel", f"A pod looks up {self.deployment.spec.model.uri}")
        settled = all(each.updated == each.desired for each in pools.values())
        if settled and all(each.ready for each in self.replicas) and not self.has_older and self._routers_are_current():
            return Finding("Progressing", False, COMPLETE, f"Revision {self.revision} is rolled out")
        reason = "RollingOut" if self.has_older else "Scaling" if pools["decode"].ready else "Starting"
        counts = ", ".join(f"{each.updated} of {each.desired} {name}" for name, each in pools.items())
        draining = sum(not each.whole for each in self.replicas)
        message = f"Engines ready at revision {self.revision}: {counts}" + f"; {draining} stopping" * bool(draining)
        return Finding("Progressing", True, reason, message)

    def _ready(self, pools: dict[str, PoolStatus], problem: Problem | None) -> Finding:
        decode, prefill = pools["decode"], pools.get("prefill")
        if not decode.ready and decode.desired:
            lacking = "No decode engine is ready"
        elif not any(pod.active and pod.ready for pod in self.routers):
            lacking = "No router is ready"
        elif not decode.desired:
            return Finding("Ready", True, "ScaledToZero", "Routers hold requests until an engine has started")
        elif decode.ready == decode.updated and prefill and prefill.desired and not prefill.updated:
            lacking = "No prefill engine is ready, so decode engines do both phases"
        else:
            return Finding("Ready", True, "Serving", f"Serving {self.deployment.model_name}")
        if problem:
            return Finding("Ready", False, problem.reason, f"{lacking}: {problem.message}", warning=True)
        return Finding("Ready", False, "Unavailable", lacking)

    def _routers_are_current(self) -> bool:
        if self.router_deployment is None:
            return False
        status, wanted = self.router_deployment.get("status", {}), self.deployment.spec.router.replicas
        counts = {status.get(field, 0) for field in ("replicas", "updatedReplicas", "readyReplicas")}
        return counts == {wanted} and status["observedGeneration"] >= self.router_deployment["metadata"]["generation"]
