"""What a router and an engine's sidecar say to each other, beyond vLLM's own API."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

from oarlock_workers.engine.load import EngineLoad

ROUTER_PORT = 8000
ROUTER_METRICS_PORT = 9090
SIDECAR_PORT = 8000
VLLM_PORT = 8001
MAX_BODY_BYTES = 32 << 20

CHAT, COMPLETIONS, EMBEDDINGS = INFERENCE_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
STATE_PATH = "/oarlock/state"
"""Streams an `EngineState` as a line of JSON on each change, and at least once in `HEARTBEAT_SECONDS`."""
LOAD_PATH = "/oarlock/load"
"""Loads the adapter that `ADAPTER_HEADER` names, ahead of a request for it."""
DETOKENIZE_PATH = "/detokenize"
"""vLLM's own. A router needs it to resume a stream."""
HEARTBEAT_SECONDS = 1.0

ADAPTER_HEADER = "X-Oarlock-Adapter"
"""The digest that a request needs. The sidecar loads it, and keeps it until the request ends."""
KEEP_HEADER = "X-Oarlock-Keep"
"""On a load: the adapter is pinned, so for `KEEP_SECONDS` every other is evicted before it."""
KEEP_SECONDS = 30
FRESH_FOR_HEADER = "X-Oarlock-Fresh-For"
"""Seconds after which the request's KV transfer parameters must not be given to vLLM any more."""
ELAPSED_HEADER = "X-Oarlock-Elapsed"
"""Seconds that the engine took to answer. For a prefill, its KV lease began then."""

Pool = Literal["prefill", "decode"]


class EngineIdentity(BaseModel):
    model_config = ConfigDict(frozen=True)

    pool: Pool
    model: str
    revision: str
    """Engines may exchange KV only if this is equal: NIXL checks neither the weights nor most settings."""
    catalog: str | None = None
    """Names the storage from which the engine loads adapters."""
    kv_lease_seconds: float = 30


class EngineState(EngineIdentity):
    ready: bool
    load: EngineLoad = EngineLoad()
    adapters: frozenset[str]
    """Those that were loaded since the stream's last line. An engine that isn't ready has none."""
    dropped_adapters: frozenset[str] = frozenset()
