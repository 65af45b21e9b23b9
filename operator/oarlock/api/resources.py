"""Every kind in the API."""

from oarlock.api.base import Resource
from oarlock.api.queue import Queue

RESOURCES: tuple[type[Resource], ...] = (Queue,)
