"""A catalog of LoRA adapters in storage. The layout is described in docs/adapters.md."""

from oarlock_workers.adapters.catalog import Catalog
from oarlock_workers.adapters.collect import Collected, Retention
from oarlock_workers.adapters.records import (
    AdapterError,
    CatalogInfo,
    CorruptRevision,
    Entry,
    Fenced,
    Lineage,
    State,
    UnknownAdapter,
)

__all__ = [
    "AdapterError",
    "Catalog",
    "CatalogInfo",
    "Collected",
    "CorruptRevision",
    "Entry",
    "Fenced",
    "Lineage",
    "Retention",
    "State",
    "UnknownAdapter",
]
