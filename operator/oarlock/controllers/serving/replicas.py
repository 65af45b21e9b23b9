"""A deployment's pods, seen as replicas."""

from collections import defaultdict
from dataclasses import dataclass

from oarlock.api.serving import ServingDeployment
from oarlock.controllers.gangs import GANG_LABEL, rank_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.controllers.serving import names
from oarlock.controllers.serving.rollout import Replica, Slot
from oarlock.kube.kinds import Json

# Node autoscalers mark the node that they are about to remove with these, and don't cordon it.
_DRAIN_TAINTS = ("karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler")


@dataclass(frozen=True)
class PodGroup:
    """The pods of one start of a replica, by rank."""

    pods: list[Pod]

    @property
    def slot(self) -> Slot:
        labels = self.pods[0].labels
        return Slot(labels[names.REVISION_LABEL], labels[names.POOL_LABEL], int(labels[names.REPLICA_LABEL]))

    @property
    def nodes(self) -> int:
        return int(self.pods[0].labels[names.NODES_LABEL])

    @property
    def crashed(self) -> Pod | None:
        """The kubelet restarts a lone vLLM in place. One of several can't rejoin the others, so all start afresh."""
        if self.nodes == 1:
            return None
        vllms = ((pod, pod.container("vllm")) for pod in self.pods if pod.active)
        return next((pod for pod, vllm in vllms if vllm and (vllm.exit or vllm.restarts)), None)

    @property
    def whole(self) -> bool:
        return len(self.pods) == self.nodes and all(pod.active for pod in self.pods) and not self.crashed

    @property
    def ready(self) -> bool:
        return self.whole and all(pod.ready for pod in self.pods)

    def as_replica(self, context: Context) -> Replica:
        nodes = [pod.node for pod in self.pods if pod.node]
        cordoned = any(_must_leave(pod, context.nodes.get("", pod.node)) for pod in self.pods if pod.node)
        leader = self.pods[0]
        return Replica(
            leader.name, self.slot, leader.labels[GANG_LABEL], len(nodes) == self.nodes, self.ready, cordoned
        )


def drain_taints(node: Json | None) -> set[str]:
    spec = node["spec"] if node else {}
    cordon = {"node.kubernetes.io/unschedulable"} if spec.get("unschedulable") else set()
    return cordon | {taint["key"] for taint in spec.get("taints", ()) if taint["key"] in _DRAIN_TAINTS}


def _must_leave(pod: Pod, node: Json | None) -> bool:
    """Not if it tolerates the taints: its successor could land on the same node, and so on for ever."""
    tolerations = pod.demand.spec.get("tolerations", ())
    tolerated = {each.get("key", "") for each in tolerations if each.get("effect", "") in ("", "NoSchedule")}
    return "" not in tolerated and bool(drain_taints(node) - tolerated)


def pod_groups(context: Context, deployment: ServingDeployment) -> list[PodGroup]:
    groups: dict[str, list[Pod]] = defaultdict(list)
    for pod in sorted(context.pods.of(deployment), key=lambda pod: (rank_of(pod), pod.name)):
        if pod.controller_uid == deployment.uid and names.LEADER_LABEL in pod.labels:
            groups[pod.labels[names.LEADER_LABEL]].append(pod)
    return [PodGroup(pods) for pods in groups.values()]
