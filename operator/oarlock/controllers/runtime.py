"""What a controller is, and what it is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

from oarlock.api.base import Resource
from oarlock.controllers.children import Children
from oarlock.controllers.events import Events
from oarlock.controllers.gangs import Gangs
from oarlock.controllers.pods import Pods
from oarlock.controllers.resources import Resources
from oarlock.controllers.settings import Settings
from oarlock.controllers.statuses import Statuses
from oarlock.controllers.workqueue import WorkQueue
from oarlock.kube.cache import Cache
from oarlock.kube.client import Api
from oarlock.kube.kinds import NODE, Json, Kind

R = TypeVar("R", bound=Resource)


class Context:
    def __init__(
        self, api: Api, settings: Settings, resource_types: Iterable[type[Resource]], child_kinds: Iterable[Kind]
    ) -> None:
        self.api = api
        self.settings = settings
        self.queue = WorkQueue()
        self.queue.accepts = lambda uid: self.resources.by_uid(uid) is not None  # a standby knows none
        self.resources = Resources(api, resource_types, settings.watched_namespaces)
        self.nodes = Cache(api, NODE, _reduce_node)
        self.pods = Pods(api, self.queue.add)
        self.gangs = Gangs(self.pods, self.queue.add)
        self.children = Children(api, child_kinds, self.queue.add)
        self.events = Events(api)
        self.statuses = Statuses(api, self.resources, self.events, self.queue.add)
        # Each is kept current from the start, also in a standby. A controller's __init__ may add its own.
        self.watched: list[Cache[Any]] = [self.nodes, self.pods.cache, *self.children.caches.values()]

    def wake(self, resource: Resource, after: float = 0) -> None:
        self.queue.add(resource.uid, after)

    def node_is_ready(self, name: str) -> bool:
        node = self.nodes.get("", name)
        return node is not None and any(each["status"] == "True" for each in node["status"]["conditions"])


class Controller(ABC, Generic[R]):
    """Brings the cluster in line with one kind of resource.

    A resource is reconciled when its spec, one of its pods, children or gangs changes, and on `Context.wake`; a change
    of its status alone does not wake it. An exception means another try, with backoff. No finalizers are used: all
    that a resource makes is owned by it, and Kubernetes deletes that.
    """

    resource: type[R]
    owns: ClassVar[tuple[Kind, ...]] = ()  # the kinds that it passes to `Context.children`

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    async def reconcile(self, resource: R) -> None: ...

    def forget(self, resource: R) -> None:
        """Drops what is kept in memory for a deleted resource. Its gangs are already withdrawn."""

    async def run(self) -> None:
        """Work beside reconciling. It starts when this operator leads and every resource was reconciled once."""


def _reduce_node(raw: Json) -> Json:
    metadata, status = raw["metadata"], raw.get("status", {})
    ready = [
        {"type": "Ready", "status": each["status"]} for each in status.get("conditions", ()) if each["type"] == "Ready"
    ]
    return {
        "metadata": {"name": metadata["name"], "labels": metadata.get("labels", {})},
        "spec": raw.get("spec", {}),
        "status": {"allocatable": status.get("allocatable", {}), "conditions": ready},
    }
