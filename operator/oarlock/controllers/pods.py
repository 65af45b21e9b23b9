"""The cluster's pods, found by owner. Writes show in the cache as soon as they return."""

import time
from collections.abc import Callable

from oarlock.api.base import Resource
from oarlock.controllers.ownership import OWNER_LABEL, owned
from oarlock.controllers.pod import Pod, Problem, reduce_pod
from oarlock.kube.cache import Cache
from oarlock.kube.client import Api
from oarlock.kube.kinds import EVENT, POD, Json

SILENT_START_SECONDS = 5


class Pods:
    def __init__(self, api: Api, wake: Callable[[str], None]) -> None:
        self._api = api
        self._wake = wake
        self._by_owner: dict[tuple[str, str], dict[str, Pod]] = {}
        self.cache = Cache(api, POD, reduce_pod)
        self.cache.listen(self._index)

    def of(self, owner: Resource) -> list[Pod]:
        """Pods with the owner's labels. Those made by `create` also have `controller_uid == owner.uid`."""
        return [*self._by_owner.get((owner.namespace, owner.uid), {}).values()]

    async def create(self, owner: Resource, manifest: Json) -> Json:
        """For pods that need no GPU, which kube-scheduler places. Members of a gang go through `Gangs`."""
        reply = await self._api.create(POD, owned(owner, manifest))
        self.cache.wrote(reply)
        return reply

    async def delete(self, pod: Pod, grace_seconds: int | None = None) -> None:
        if pod.terminating and grace_seconds is None:
            return
        reply = await self._api.delete(POD, pod.namespace, pod.name, uid=pod.uid, grace_seconds=grace_seconds)
        if reply and "deletionTimestamp" in reply["metadata"]:
            self.cache.wrote(reply)

    async def patch(self, pod: Pod, patch: Json, subresource: str = "") -> None:
        """A strategic merge patch, which never lands on a later pod of the same name."""
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": pod.uid}}
        self.cache.wrote(await self._api.patch(POD, pod.namespace, pod.name, patch, subresource, "strategic-merge"))

    async def diagnose(self, pod: Pod) -> Problem | None:
        """`Pod.problem`, or else the kubelet's warning: a volume that can't be mounted shows only in events.

        That costs a request, made only for a pod that a kubelet has had for some seconds without starting it.
        """
        if problem := pod.problem():
            return problem
        if pod.unschedulable:
            return Problem("Unschedulable", f"pod {pod.name}: {pod.unschedulable}")
        stuck = pod.phase == "Pending" and pod.containers and not any(each.running for each in pod.containers)
        if not stuck or time.time() - (pod.bound_at or 0) < SILENT_START_SECONDS:
            return None
        selector = {"fieldSelector": f"involvedObject.uid={pod.uid},type=Warning,reason!=FailedScheduling"}
        events = await self._api.list_all(EVENT, pod.namespace, selector)
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return Problem(latest["reason"], f"pod {pod.name}: {latest['message']}") if latest else None

    def _index(self, before: Pod | None, after: Pod | None) -> None:
        if before and (owner := before.labels.get(OWNER_LABEL)):
            siblings = self._by_owner[before.namespace, owner]
            del siblings[before.uid]
            if not siblings:
                del self._by_owner[before.namespace, owner]
            self._wake(owner)
        if after and (owner := after.labels.get(OWNER_LABEL)):
            self._by_owner.setdefault((after.namespace, owner), {})[after.uid] = after
            self._wake(owner)
