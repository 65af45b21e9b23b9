"""A revision is the pods of both pools, under a name that changes whenever one of them would.

The last one that was rolled out is kept as a ControllerRevision, so that its engines can still be replaced while a
newer revision fails to come up.
"""

import copy
import secrets
from dataclasses import dataclass

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.api.storage import ModelSource
from oarlock.controllers.children import Children
from oarlock.controllers.serving import names
from oarlock.controllers.serving.engine_pods import engine_template
from oarlock.controllers.settings import Images
from oarlock.controllers.templates import digest_of
from oarlock.kube.kinds import CONTROLLER_REVISION, Json
from oarlock_workers.engine.launcher import NODES_VARIABLE, RANK_VARIABLE

_FORMAT = 1


@dataclass(frozen=True)
class Revision:
    name: str
    templates: dict[str, list[Json]]
    """By pool: the leader's, and then that of the other nodes, if there are any."""

    @classmethod
    def of(
        cls, deployment: ServingDeployment, model: ModelSource, catalog: AdapterCatalog | None, images: Images
    ) -> "Revision":
        def templates(name: str) -> dict[str, list[Json]]:
            return {
                pool: [
                    engine_template(deployment, pool, name, model, catalog, images, leader=leader)
                    for leader in (True, False)[: settings.nodes_per_replica]
                ]
                for pool, settings in deployment.pools.items()
            }

        name = digest_of(templates(""))
        return cls(name, templates(name))

    @classmethod
    def stable(cls, children: Children, deployment: ServingDeployment) -> "Revision | None":
        name = deployment.status.stable_revision
        stored = children.get(deployment, CONTROLLER_REVISION, f"{deployment.name}-{name}")
        usable = stored and stored["data"].get("format") == _FORMAT
        return cls(name, stored["data"]["templates"]) if name and stored and usable else None

    async def store(self, children: Children, deployment: ServingDeployment) -> None:
        name, data = f"{deployment.name}-{self.name}", {"format": _FORMAT, "templates": self.templates}
        await children.ensure(
            deployment, CONTROLLER_REVISION, {"metadata": {"name": name}, "revision": 1, "data": data}
        )

    def nodes(self, pool: str) -> int:
        return int(self.templates[pool][0]["metadata"]["labels"][names.NODES_LABEL])

    def pods(self, deployment: ServingDeployment, pool: str, number: int) -> list[Json]:
        """A new replica's pods. Their names were never used before, so no DNS cache holds an earlier pod's address."""
        leader = f"{deployment.name}-{pool}-{number}-{secrets.token_hex(3)[:5]}"
        pod_names = [leader, *(f"{leader}-{rank}" for rank in range(1, self.nodes(pool)))]
        domain = names.nodes_name(deployment)
        peers = " ".join(f"{name}.{domain}.{deployment.namespace}.svc" for name in pod_names)
        pods = []
        for rank, name in enumerate(pod_names):
            pod = copy.deepcopy(self.templates[pool][min(rank, 1)])
            pod["metadata"]["name"] = name
            pod["metadata"]["labels"] |= {names.LEADER_LABEL: leader, names.REPLICA_LABEL: str(number)}
            if len(pod_names) > 1:
                pod["spec"] |= {"hostname": name, "subdomain": domain}
                place = [{"name": NODES_VARIABLE, "value": peers}, {"name": RANK_VARIABLE, "value": str(rank)}]
                for container in pod["spec"]["containers"][:2]:
                    container["env"] += place
            pods.append(pod)
        return pods
