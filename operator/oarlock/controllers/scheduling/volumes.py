"""What a pod's volumes mean for where, and whether, it can run."""

from collections import Counter
from collections.abc import Callable

from oarlock.controllers.demand import Demand
from oarlock.controllers.runtime import Context
from oarlock.kube.cache import Cache, whole
from oarlock.kube.kinds import CSI_NODE, STORAGE_CLASS, VOLUME, VOLUME_CLAIM, Json


class Volumes:
    def __init__(self, context: Context, on_change: Callable[[], None]) -> None:
        self._claims = Cache(context.api, VOLUME_CLAIM, whole)
        self._volumes = Cache(context.api, VOLUME, whole)
        self._waits_for_pod = Cache(context.api, STORAGE_CLASS, _waits_for_pod)
        self._limits = Cache(context.api, CSI_NODE, _limited_drivers)
        self.limited_drivers: Counter[str] = Counter()
        self._limits.listen(self._count_limits)
        for cache in (self._claims, self._volumes, self._waits_for_pod, self._limits):
            cache.listen(lambda *_: on_change())
            context.watched.append(cache)

    def claims(self, namespace: str, demand: Demand) -> dict[str, Json]:
        return {name: claim for name in claim_names(demand) if (claim := self._claims.get(namespace, name))}

    def bound(self, claims: dict[str, Json]) -> dict[str, Json]:
        names = (claim["spec"].get("volumeName", "") for claim in claims.values())
        return {name: volume for name in names if (volume := self._volumes.get("", name))}

    def obstacle(self, namespace: str, demand: Demand) -> str | None:
        """Why no choice of node could help, so that the gang should wait without holding any."""
        for name in claim_names(demand):
            claim = self._claims.get(namespace, name)
            if claim is None:
                return f"PersistentVolumeClaim {name} does not exist."
            if "deletionTimestamp" in claim["metadata"]:
                return f"PersistentVolumeClaim {name} is being deleted."
            storage_class = claim["spec"].get("storageClassName", "")
            if claim.get("status", {}).get("phase") != "Bound" and not self._waits_for_pod.get("", storage_class):
                return f"PersistentVolumeClaim {name} is not bound to a volume."
        return None

    def _count_limits(self, before: frozenset[str] | None, after: frozenset[str] | None) -> None:
        self.limited_drivers += Counter(after or ())
        self.limited_drivers -= Counter(before or ())


def claim_names(demand: Demand) -> list[str]:
    return [claim["claimName"] for volume in demand.spec["volumes"] if (claim := volume.get("persistentVolumeClaim"))]


def _waits_for_pod(storage_class: Json) -> bool:
    return storage_class.get("volumeBindingMode") == "WaitForFirstConsumer"


def _limited_drivers(csi_node: Json) -> frozenset[str]:
    drivers = csi_node["spec"].get("drivers") or ()
    return frozenset(driver["name"] for driver in drivers if "count" in driver.get("allocatable", {}))
