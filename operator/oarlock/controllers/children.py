"""The Deployments, Services and other objects that a resource owns, written only when they would change."""

import hashlib
from collections.abc import Callable, Iterable

import orjson

from oarlock.api.base import GROUP, Resource
from oarlock.controllers.ownership import MANAGED_SELECTOR, controller_uid, owned
from oarlock.kube.cache import Cache, whole
from oarlock.kube.client import Api, ApiError
from oarlock.kube.kinds import Json, Kind

_DIGEST_ANNOTATION = f"{GROUP}/digest"


class Children:
    def __init__(self, api: Api, kinds: Iterable[Kind], wake: Callable[[str], None]) -> None:
        self._api = api
        self._wake = wake
        self.caches = {kind: Cache(api, kind, whole, MANAGED_SELECTOR) for kind in kinds}
        for cache in self.caches.values():
            cache.listen(self._wake_owner)

    def get(self, owner: Resource, kind: Kind, name: str) -> Json | None:
        child = self.caches[kind].get(owner.namespace, name)
        return child if child and controller_uid(child) == owner.uid else None

    async def ensure(self, owner: Resource, kind: Kind, manifest: Json) -> Json:
        """Creates or updates the child. Another's object of that name is never taken over: that raises a 409."""
        manifest = owned(owner, manifest)
        metadata = manifest["metadata"]
        digest = hashlib.sha256(orjson.dumps(manifest, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
        metadata["annotations"] = metadata.get("annotations", {}) | {_DIGEST_ANNOTATION: digest}
        current = self.get(owner, kind, metadata["name"])
        if current is None:
            reply = await self._create(kind, manifest)
        elif current["metadata"].get("annotations", {}).get(_DIGEST_ANNOTATION) != digest:
            reply = await self._api.replace(kind, manifest | {"metadata": _merged(current["metadata"], metadata)})
        else:
            return current
        self.caches[kind].wrote(reply)
        return reply

    async def delete(self, owner: Resource, kind: Kind, name: str) -> None:
        if child := self.get(owner, kind, name):
            await self._api.delete(kind, owner.namespace, name, uid=child["metadata"]["uid"])

    async def _create(self, kind: Kind, manifest: Json) -> Json:
        try:
            return await self._api.create(kind, manifest)
        except ApiError as error:
            if error.status == 409:
                taken = f"{kind.name} {manifest['metadata']['name']} exists and belongs to something else"
                raise ApiError(409, taken) from error
            raise

    def _wake_owner(self, before: Json | None, after: Json | None) -> None:
        if (child := after or before) and (owner := controller_uid(child)):
            self._wake(owner)


def _merged(current: Json, wanted: Json) -> Json:
    """Keeps the labels, annotations and finalizers that others added."""
    return current | {field: current.get(field, {}) | wanted[field] for field in ("labels", "annotations")}
