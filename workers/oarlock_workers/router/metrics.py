"""No label holds an adapter's name or anything else that a client chooses, so the series stay few."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180, 600)

REQUESTS = Counter("oarlock_router_requests", "Inference requests; 499 is a client that left.", ["path", "code"])
IN_FLIGHT = Gauge("oarlock_router_requests_in_flight", "Inference requests that are being served.")
FIRST_BYTE = Histogram(
    "oarlock_router_first_chunk_seconds", "From a streamed request to its first chunk.", buckets=_SECONDS
)
DURATION = Histogram("oarlock_router_request_seconds", "From a request to the end of its answer.", buckets=_SECONDS)
PREFILLS = Counter("oarlock_router_prefills", "Attempts by where the prompt was computed.", ["place"])
FAILED_ATTEMPTS = Counter("oarlock_router_failed_attempts", "Engine failures before the first chunk.", ["pool"])
BROKEN_STREAMS = Counter("oarlock_router_broken_streams", "Streams that ended in an error event.")
ENGINES = Gauge("oarlock_router_ready_engines", "Engines that take requests.", ["pool"])
