"""Oarlock's own resources, parsed once for each change."""

from collections.abc import Iterable
from typing import Any, TypeVar

from oarlock.api.base import Resource
from oarlock.kube.cache import Cache
from oarlock.kube.client import Api
from oarlock.kube.kinds import kind_of

R = TypeVar("R", bound=Resource)


class Resources:
    def __init__(self, api: Api, types: Iterable[type[Resource]]) -> None:
        self.caches: dict[type[Resource], Cache[Any]] = {
            each: Cache(api, kind_of(each), each.model_validate) for each in types
        }
        self._by_uid: dict[str, Resource] = {}
        for cache in self.caches.values():
            cache.listen(self._index)

    def cache(self, type: type[R]) -> Cache[R]:
        """`get` reads one; `listen` tells of changes, so that a controller can wake what refers to them."""
        return self.caches[type]

    def by_uid(self, uid: str) -> Resource | None:
        return self._by_uid.get(uid)

    def _index(self, before: Resource | None, after: Resource | None) -> None:
        if after:
            self._by_uid[after.uid] = after
        elif before:
            del self._by_uid[before.uid]
