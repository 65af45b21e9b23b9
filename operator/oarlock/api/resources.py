"""Every kind in the API."""

from oarlock.api.base import Resource
from oarlock.api.catalog import AdapterCatalog
from oarlock.api.queue import Queue
from oarlock.api.serving import ServingDeployment
from oarlock.api.training import TrainingJob

RESOURCES: tuple[type[Resource], ...] = (TrainingJob, ServingDeployment, AdapterCatalog, Queue)
