"""Queue: a team's share of the cluster."""

from typing import Annotated, ClassVar

from pydantic import Field

from oarlock.api.base import Column, Model, ObjectName, Quantity, Resource, Status, name_rule

Resources = Annotated[dict[str, Quantity], Field(max_length=32)]


class QueueSpec(Model):
    quota: Resources = {}
    """What the queue is guaranteed, such as `nvidia.com/gpu: 16`. It reclaims that from queues that borrowed it."""
    borrowing_limit: Resources = {}
    """How much of a resource it may use beyond its quota. For a resource that isn't listed there is no limit."""
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    """Its share of what no quota covers, relative to other queues."""
    namespaces: Annotated[list[ObjectName], Field(max_length=1024)] = []
    """The namespaces that may use it. If there are none, all may."""


class Queue(Resource):
    """A share of the cluster's GPUs for some namespaces. Queues are optional."""

    plural = "queues"
    namespaced = False
    rules = (name_rule(63),)
    columns: ClassVar[tuple[Column, ...]] = (Column("Weight", ".spec.weight", "number"),)

    spec: QueueSpec = QueueSpec()
    status: Status = Status()
