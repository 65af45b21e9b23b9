"""Ready says whether requests are answered; Progressing says how far a change has come, or what is in its way."""

from dataclasses import dataclass

from oarlock.api.serving import PoolStatus, ServingDeployment
from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.serving.engines import slot_of
from oarlock.controllers.statuses import Finding
from oarlock.kube.kinds import Json


@dataclass(frozen=True)
class Observation:
    deployment: ServingDeployment
    revision: str | None
    engines: list[Pod]
    routers: list[Pod]
    router_deployment: Json | None
    problem: Problem | None

    def pool(self, name: str) -> PoolStatus | None:
        if name not in self.deployment.pools:
            return None
        ready = [slot_of(pod) for pod in self.engines if pod.active and pod.ready and slot_of(pod).pool == name]
        updated = sum(slot.revision == self.revision for slot in ready)
        return PoolStatus(desired=self.deployment.pools[name].replicas.min, ready=len(ready), updated=updated)

    def findings(self) -> list[Finding]:
        pools = {name: status for name in self.deployment.pools if (status := self.pool(name))}
        counts = ", ".join(f"{each.updated} of {each.desired} {name} engines" for name, each in pools.items())
        older = any(slot_of(pod).revision != self.revision for pod in self.engines if pod.active)
        settled = all(each.updated == each.desired for each in pools.values()) and all(
            pod.active and pod.ready for pod in self.engines
        )
        if self.problem:
            progressing = Finding("Progressing", False, self.problem.reason, self.problem.message, warning=True)
        elif settled and not older and self._routers_are_current():
            progressing = Finding("Progressing", False, "Complete", f"Revision {self.revision} is rolled out")
        else:
            reason = "RollingOut" if older else "Scaling" if self.deployment.status.is_true("Ready") else "Starting"
            draining = sum(pod.terminating for pod in self.engines)
            message = f"Ready at revision {self.revision}: {counts}" + (f"; {draining} draining" if draining else "")
            progressing = Finding("Progressing", True, reason, message)
        return [self._ready(pools), progressing]

    def _ready(self, pools: dict[str, PoolStatus]) -> Finding:
        decode = pools["decode"]
        if not decode.ready:
            lacking = "No decode engine is ready"
        elif not any(pod.active and pod.ready for pod in self.routers):
            lacking = "No router is ready"
        elif decode.ready == decode.updated and "prefill" in pools and not pools["prefill"].updated:
            lacking = "No prefill engine is ready, so decode engines do both phases"
        else:
            return Finding("Ready", True, "Serving", f"Serving {self.deployment.model_name}")
        if self.problem:
            return Finding("Ready", False, self.problem.reason, f"{lacking}: {self.problem.message}", warning=True)
        return Finding("Ready", False, "Unavailable", lacking)

    def _routers_are_current(self) -> bool:
        if self.router_deployment is None:
            return False
        status, wanted = self.router_deployment.get("status", {}), self.deployment.spec.router.replicas
        counts = {status.get(field, 0) for field in ("replicas", "updatedReplicas", "readyReplicas")}
        return counts == {wanted} and status["observedGeneration"] >= self.router_deployment["metadata"]["generation"]
