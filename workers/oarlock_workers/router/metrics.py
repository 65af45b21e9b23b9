"""No label holds an adapter's name or anything else that a client chooses, so the series stay few."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (
    *(round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 1.5, 2, 3, 4, 5, 7.5)),
    120,
    300,
    600,
)

REQUESTS = Counter("oarlock_router_requests", "Inference requests; 499 is a client that left.", ["path", "code"])
IN_FLIGHT = Gauge("oarlock_router_requests_in_flight", "Inference requests that are queued or being served.")
FIRST_BYTE = Histogram(
    "oarlock_router_first_chunk_seconds", "From a streamed request to its first chunk.", buckets=_SECONDS
)
DURATION = Histogram("oarlock_router_request_seconds", "From a request to the end of its answer.", buckets=_SECONDS)
PREFILLS = Counter("oarlock_router_prefills", "Attempts by where the prompt was computed.", ["place"])
FAILED_ATTEMPTS = Counter("oarlock_router_failed_attempts", "Requests that an engine failed.", ["pool"])
BROKEN_STREAMS = Counter("oarlock_router_broken_streams", "Streams that ended in an error event.")
ENGINES = Gauge("oarlock_router_ready_engines", "Engines that take requests.", ["pool"])
RESUMED_STREAMS = Counter("oarlock_router_resumed_streams", "Streams completed after their engine failed.", ["way"])
QUEUED = Gauge("oarlock_router_requests_queued", "Requests that wait in the router for an engine.")
QUEUE_SECONDS = Histogram("oarlock_router_queue_seconds", "An attempt's wait in the router.", buckets=_SECONDS)
REFUSED = Counter("oarlock_router_refused", "Requests refused for overload, or for want of an engine.")
OFFERED = Histogram(
    "oarlock_router_offered_prompt_tokens",
    "Estimated prompt lengths, counted on arrival, also for requests that then wait or are refused.",
    buckets=[2**power for power in range(4, 21)],
)
OUTPUT_TOKENS = Counter("oarlock_router_output_tokens", "Tokens of completed answers.")
TOKEN_SECONDS = Histogram("oarlock_router_token_seconds", "A stream's mean time per output token.", buckets=_SECONDS)
