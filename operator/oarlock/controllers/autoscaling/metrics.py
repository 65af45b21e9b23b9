"""Reads the few series that the autoscaler needs from an engine's or a router's /metrics.

A page comes from a tenant's container, so nothing in it is trusted: what is wrong with it raises ValueError.
"""

import math
import re
from itertools import pairwise

from oarlock.autoscaler.model import PROMPT_BUCKETS, EngineCounters, EngineSample, RouterSample

_MOST = 1e30
_LINE = re.compile(rb"^((?:vllm:|oarlock_)[\w:]{1,100})(?:\{([^\n]{0,8192})\})? ([^ \n]{1,40})", re.MULTILINE)
_PROMPTS = "vllm:request_prefill_kv_computed_tokens"
_OFFERED = "oarlock_router_offered_prompt_tokens"


class _Page:
    def __init__(self, text: bytes) -> None:
        self._series: dict[bytes, list[tuple[bytes, bytes]]] = {}
        for name, labels, value in _LINE.findall(text):
            self._series.setdefault(name, []).append((labels, value))

    def series(self, name: str) -> list[tuple[bytes, bytes]]:
        if name.encode() not in self._series:
            raise ValueError(f"no series {name}")
        return self._series[name.encode()]

    def total(self, name: str, label: str = "") -> float:
        return sum(_number(value) for labels, value in self.series(name) if label.encode() in labels)

    def buckets(self, name: str) -> list[tuple[float, float]]:
        """Upper bounds, each with the count of its own bucket alone."""
        totals: dict[float, float] = {0: 0}
        for labels, value in self.series(f"{name}_bucket"):
            bound = _label(labels, "le") or b""
            key = math.inf if bound == b"+Inf" else _number(bound)
            totals[key] = totals.get(key, 0) + _number(value)
        return [(bound, max(count - below, 0)) for (_, below), (bound, count) in pairwise(sorted(totals.items()))]


def _number(text: bytes) -> float:
    if not 0 <= (value := float(text)) <= _MOST:
        raise ValueError(f"{value} is not a count")
    return value


def _label(labels: bytes, name: str) -> bytes | None:
    found = re.search(rb'(?:^|,)%s="([^"]*)"' % name.encode(), labels)
    return found[1] if found else None


def engine_sample(text: bytes) -> EngineSample:
    page = _Page(text)
    # With data parallelism a replica is several engines, which step side by side.
    cores = len(page.series("vllm:iteration_tokens_total_count"))
    counters = EngineCounters(
        busy_seconds=page.total("oarlock_engine_busy_seconds_total"),
        steps=page.total("vllm:iteration_tokens_total_count") / cores,
        prompt_tokens=page.total("vllm:prompt_tokens_by_source_total", 'source="local_compute"'),
        first_tokens=page.total("vllm:time_to_first_token_seconds_count"),
        generated_tokens=page.total("vllm:generation_tokens_total"),
        finished=page.total("vllm:request_prefill_time_seconds_count"),
        finished_prefill_seconds=page.total("vllm:request_prefill_time_seconds_sum"),
        finished_prompt_tokens=page.total(f"{_PROMPTS}_sum"),
        finished_prompt_squares=_squares(page.buckets(_PROMPTS)),
        finished_output_tokens=page.total("vllm:request_generation_tokens_sum"),
    )
    capacity = _kv_capacity(page.series("vllm:cache_config_info")[0][0])
    return EngineSample(
        counters,
        running=page.total("vllm:num_requests_running"),
        # The others wait for an adapter's slot or for KV on its way, which more replicas wouldn't change.
        waiting=page.total("vllm:num_requests_waiting_by_reason", 'reason="capacity"'),
        kv_tokens=page.total("vllm:kv_cache_usage_perc") / cores * capacity,
        kv_capacity=capacity,
    )


def _squares(buckets: list[tuple[float, float]]) -> float:
    """Each value is taken as the geometric middle of its bucket."""
    return sum(count * low * min(high, 2.5 * low) for (low, _), (high, count) in pairwise([(0, 0), *buckets]))


def _kv_capacity(labels: bytes) -> float:
    def setting(name: str) -> float:
        text = _label(labels, name)
        return _number(text) if text and text.isdigit() else 0

    return setting("kv_cache_size_tokens") or setting("num_gpu_blocks") * setting("block_size")


def router_sample(text: bytes) -> RouterSample:
    page = _Page(text)
    buckets = page.buckets(_OFFERED)
    if [bound for bound, _ in buckets] != [*PROMPT_BUCKETS, math.inf]:
        raise ValueError(f"{_OFFERED} has other buckets than expected")
    return RouterSample(
        tuple(count for _, count in buckets),
        page.total(f"{_OFFERED}_sum"),
        queued=page.total("oarlock_router_requests_queued"),
        in_flight=page.total("oarlock_router_requests_in_flight"),
    )
