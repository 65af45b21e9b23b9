"""Queue: a team's share of the cluster."""

from datetime import datetime
from typing import Annotated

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


class Usage(Model):
    """Past use, in which each day counts half as much as the day after it."""

    average_gpus: float
    """The average number of GPUs in use."""
    at: datetime
    """When the average was taken."""


class QueueStatus(Status):
    allocated: dict[str, str] = {}
    """What the queue's pods hold now."""
    gpus: int | None = None
    """The GPUs among that, of all kinds."""
    usage: Usage | None = None
    """What its fair share is judged by."""


class Queue(Resource):
    """A share of the cluster's GPUs for some namespaces. Queues are optional."""

    plural = "queues"
    namespaced = False
    rules = (name_rule(63),)
    columns = (
        Column("GPUs", ".status.gpus", "integer"),
        Column("Quota", ".spec.quota"),
        Column("Weight", ".spec.weight", "number"),
        Column("Namespaces", ".spec.namespaces", wide=True),
    )

    spec: QueueSpec = QueueSpec()
    status: QueueStatus = QueueStatus()
