"""Every kind in the API."""

from oarlock.api.base import Resource
from oarlock.api.catalog import AdapterCatalog
from oarlock.api.queue import Queue
from oarlock.api.serving import ServingDeployment

RESOURCES: tuple[type[Resource], ...] = (ServingDeployment, AdapterCatalog, Queue)
