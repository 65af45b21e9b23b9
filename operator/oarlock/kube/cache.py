"""A watched copy of all objects of a kind.

Objects are reduced as they arrive, so memory holds only what is read. Unlike kopf's indexes, a cache that lists again
after a gap reports what was deleted meanwhile, and takes in the replies to our own writes so that no reader acts on a
state older than what it wrote.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

from oarlock.kube.client import Api, ApiError
from oarlock.kube.kinds import Json, Kind

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]  # namespace and name
Listener = Callable[[T | None, T | None], None]  # before and after, always of one uid

_RETRY_SECONDS = 1.0


def key_of(raw: Json) -> Key:
    return raw["metadata"].get("namespace", ""), raw["metadata"]["name"]


def whole(raw: Json) -> Json:
    """The reduction for kinds that have few objects."""
    raw["metadata"].pop("managedFields", None)
    return raw


def _version_of(raw: Json) -> int:
    return int(raw["metadata"]["resourceVersion"])


class Cache(Generic[T]):
    def __init__(
        self,
        api: Api,
        kind: Kind,
        reduce: Callable[[Json], T | None],
        selectors: Mapping[str, str] = {},
        namespace: str = "",
    ) -> None:
        self.kind = kind
        self.synced = asyncio.Event()
        self.heard_at = time.monotonic()
        self.failing = False
        self._api = api
        self._reduce = reduce
        self._selectors = selectors
        self._namespace = namespace
        self._entries: dict[Key, tuple[int, str, T]] = {}  # resource version, uid, object
        self._listeners: list[Listener[T]] = []
        self._complete_to = 0  # every change up to this resource version has been applied

    def get(self, namespace: str, name: str) -> T | None:
        entry = self._entries.get((namespace, name))
        return entry[2] if entry else None

    def __iter__(self) -> Iterator[T]:
        return (entry[2] for entry in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def listen(self, listener: Listener[T]) -> None:
        """The listener is first told of what is there already."""
        self._listeners.append(listener)
        for each in self:
            listener(None, each)

    def put(self, raw: Json) -> None:
        """Takes in an object, unless something newer is known of it."""
        key, version, uid = key_of(raw), _version_of(raw), raw["metadata"]["uid"]
        known = self._entries.get(key)
        if known and version <= known[0]:
            return
        if known and known[1] != uid:
            self.remove(key)
            known = None
        try:
            reduced = self._reduce(raw)
        except Exception:
            log.exception("cannot read %s %s/%s", self.kind.name, *key)
            return
        if reduced is None:
            self.remove(key)
            return
        self._entries[key] = (version, uid, reduced)
        self._tell(known[2] if known else None, reduced)

    def wrote(self, reply: Json) -> None:
        """Takes in the reply to a request, unless the watch is past it and may have seen the object go."""
        known = self._entries.get(key_of(reply))
        if _version_of(reply) > self._complete_to or (known and known[1] == reply["metadata"]["uid"]):
            self.put(reply)

    async def refresh(self, namespace: str, name: str) -> None:
        known = self._entries.get((namespace, name))
        if raw := await self._api.get(self.kind, namespace, name):
            self.wrote(raw)
        elif self._entries.get((namespace, name)) is known:
            self.remove((namespace, name))

    def remove(self, key: Key) -> None:
        if known := self._entries.pop(key, None):
            self._tell(known[2], None)

    def apply(self, type: str | None, raw: Json) -> None:
        """Takes in a watch event; kopf gives no type to objects that it listed."""
        if type == "DELETED":
            known = self._entries.get(key_of(raw))
            if known and known[1] == raw["metadata"]["uid"]:
                self.remove(key_of(raw))
        elif type != "BOOKMARK":
            self.put(raw)
        if type is not None:
            self._complete_to = max(self._complete_to, _version_of(raw))

    async def relist(self, *, only_deletions: bool = False) -> None:
        present: set[Key] = set()
        version = 0
        async for page in self._api.pages(self.kind, self._namespace, self._selectors, metadata_only=only_deletions):
            version = _version_of(page)
            for raw in page["items"]:
                present.add(key_of(raw))
                if not only_deletions:
                    self.wrote(raw)
            self.heard_at = time.monotonic()
        for key in [key for key, entry in self._entries.items() if key not in present and entry[0] <= version]:
            self.remove(key)
        if not only_deletions:
            self._complete_to = max(self._complete_to, version)
            self.synced.set()

    async def sync(self) -> None:
        while True:
            try:
                return await self.relist()
            except ApiError as error:
                await self._pause(error)

    async def run(self) -> None:
        if not self.synced.is_set():
            await self.sync()
        while True:
            try:
                await self._follow()
            except ApiError as error:
                if error.status == 410:
                    await self.sync()
                else:
                    await self._pause(error)

    async def _pause(self, error: ApiError) -> None:
        self.failing = True
        log.warning("cannot follow %s: %s", self.kind.plural, error)
        await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self) -> None:
        async for events in self._api.watch(self.kind, self._namespace, str(self._complete_to), self._selectors):
            self.heard_at, self.failing = time.monotonic(), False
            for event in events:
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                self.apply(event["type"], event["object"])

    def _tell(self, before: T | None, after: T | None) -> None:
        for listener in self._listeners:
            try:
                listener(before, after)
            except Exception:
                log.exception("a listener to %s failed", self.kind.plural)
