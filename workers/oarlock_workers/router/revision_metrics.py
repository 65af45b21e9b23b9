"""Metrics by revision, for a bounded number of revisions. Canaries and pinned adapters always get a place."""

from __future__ import annotations

import time
from collections import OrderedDict
from contextlib import suppress

from prometheus_client import Counter, Gauge, Histogram

from oarlock_workers.adapters.records import SHORT_DIGEST

MAX_REVISIONS = 128
_IDLE_SECONDS = 600
_OUTCOMES = ("ok", "error")
_LABELS = ("adapter", "revision")

LOOKUPS = Counter("oarlock_router_adapter_lookups", "Names read from the catalog's storage.", ["outcome"])
REJECTIONS = Counter("oarlock_router_adapter_rejections", "Revisions that this router found to be failing.")
CATALOG_READ_AT = Gauge("oarlock_router_catalog_read_timestamp_seconds", "When the catalog's storage last answered.")
_REQUESTS = Counter("oarlock_router_revision_requests", "Attempts on a revision.", [*_LABELS, "outcome"])
_FIRST_CHUNK = Histogram(
    "oarlock_router_revision_first_chunk_seconds",
    "From a streamed request to its first chunk.",
    _LABELS,
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)

_counted_at: OrderedDict[tuple[str, str], float] = OrderedDict()


def count(name: str, digest: str, first_chunk_seconds: float | None, *, error: bool, matters: bool) -> None:
    labels, now = (name, digest[:SHORT_DIGEST]), time.monotonic()
    if labels not in _counted_at and len(_counted_at) >= MAX_REVISIONS:
        oldest = next(iter(_counted_at))
        if not matters and now - _counted_at[oldest] < _IDLE_SECONDS:
            return
        _forget(oldest)
    _counted_at[labels] = now
    _counted_at.move_to_end(labels)
    _REQUESTS.labels(*labels, _OUTCOMES[error]).inc()
    if first_chunk_seconds is not None:
        _FIRST_CHUNK.labels(*labels).observe(first_chunk_seconds)


def _forget(labels: tuple[str, str]) -> None:
    del _counted_at[labels]
    for metric, values in ((_FIRST_CHUNK, labels), *((_REQUESTS, (*labels, each)) for each in _OUTCOMES)):
        with suppress(KeyError):
            metric.remove(*values)
