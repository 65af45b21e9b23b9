"""What routing needs from vLLM's metrics."""

from __future__ import annotations

import re

from pydantic import BaseModel


class EngineLoad(BaseModel):
    running: int = 0
    waiting: int = 0
    """For a seat or for KV. Waits for an adapter's slot or a KV transfer aren't counted."""
    kv_usage: float = 0
    kv_tokens: int | None = None
    adapter_slots: int | None = None

    @classmethod
    def of(cls, metrics: bytes) -> EngineLoad:
        """With data parallelism, each rank has its own series."""

        def found(pattern: bytes) -> list[float]:
            return [float(value) for value in re.findall(rb"\nvllm:" + pattern, b"\n" + metrics)]

        usage = found(rb"kv_cache_usage_perc\{.*\} (\S+)")
        return cls(
            running=int(sum(found(rb"num_requests_running\{.*\} (\S+)"))),
            waiting=int(sum(found(rb'num_requests_waiting_by_reason\{.*reason="capacity".*\} (\S+)'))),
            kv_usage=sum(usage) / max(len(usage), 1),
            kv_tokens=int(sum(found(rb'cache_config_info\{.*\bkv_cache_size_tokens="(\d+)"'))) or None,
            adapter_slots=int(max(found(rb'lora_requests_info\{.*\bmax_lora="(\d+)"'), default=0)) or None,
        )
