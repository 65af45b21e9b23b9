"""Oarlock's own resources, parsed once for each change."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

from oarlock.api.base import Resource
from oarlock.kube.cache import Cache
from oarlock.kube.client import Api
from oarlock.kube.kinds import Json, kind_of

R = TypeVar("R", bound=Resource)


class Resources:
    def __init__(self, api: Api, types: Iterable[type[Resource]], namespaces: frozenset[str]) -> None:
        def parse(type: type[Resource], raw: Json) -> Resource | None:
            is_watched = not (namespaces and type.namespaced) or raw["metadata"]["namespace"] in namespaces
            return type.model_validate(raw) if is_watched else None

        self.caches: dict[type[Resource], Cache[Any]] = {
            each: Cache(api, kind_of(each), partial(parse, each)) for each in types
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
