"""A catalog of LoRA adapters in storage. The layout is described in docs/adapters.md."""

from oarlock_workers.adapters.catalog import Catalog
from oarlock_workers.adapters.records import (
    AdapterError,
    CatalogInfo,
    CorruptRevision,
    Entry,
    Lineage,
    UnknownAdapter,
)

__all__ = ["AdapterError", "Catalog", "CatalogInfo", "CorruptRevision", "Entry", "Lineage", "UnknownAdapter"]
