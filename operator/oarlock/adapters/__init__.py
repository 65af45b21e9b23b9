"""An AdapterCatalog's adapters, from anywhere that has a kubeconfig.

with connect("support", namespace="team") as catalog:
    catalog.publish("billing", "out/billing")
"""

from oarlock.adapters.access import connect
from oarlock_workers.adapters import AdapterError, Catalog, Entry, Lineage, Retention, UnknownAdapter
from oarlock_workers.storage import StorageError

__all__ = ["AdapterError", "Catalog", "Entry", "Lineage", "Retention", "StorageError", "UnknownAdapter", "connect"]
