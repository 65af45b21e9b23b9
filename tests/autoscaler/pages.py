"""Pages of /metrics as vLLM and the router write them. The end-to-end test reads the real ones."""

from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

from oarlock.autoscaler.model import PROMPT_BUCKETS


def engine_page(busy=0.0, requests=0, batch=1.0, prompt=100, output=50, waiting=0):
    """Prompts take 0.1 ms a token."""
    prefill = requests * prompt * 1e-4
    labels = 'engine="0",model_name="smol"'
    series = {
        "iteration_tokens_total_count": requests * output / batch,
        "time_to_first_token_seconds_count": requests,
        "generation_tokens_total": requests * output,
        "request_prefill_time_seconds_count": requests,
        "request_prefill_time_seconds_sum": prefill,
        "request_prefill_kv_computed_tokens_sum": requests * prompt,
        "request_generation_tokens_sum": requests * output,
        "num_requests_running": batch if requests else 0,
        "kv_cache_usage_perc": batch * prompt / 16_000,
    }
    lines = [f"vllm:{name}{{{labels}}} {value}" for name, value in series.items()]
    lines += [
        f'vllm:request_prefill_kv_computed_tokens_bucket{{engine="0",le="{bound}",model_name="smol"}} {count}'
        for bound, count in (("50.0", 0), ("200.0", requests), ("+Inf", requests))
    ]
    lines += [
        f'vllm:prompt_tokens_by_source_total{{{labels},source="local_compute"}} {requests * prompt}',
        f'vllm:prompt_tokens_by_source_total{{{labels},source="local_cache_hit"}} 999',
        f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} {waiting}',
        f'vllm:num_requests_waiting_by_reason{{{labels},reason="deferred"}} 7',
        'vllm:cache_config_info{block_size="16",engine="0",mamba_block_size="None",num_gpu_blocks="1000"} 1.0',
        f"oarlock_engine_busy_seconds_total {busy}",
    ]
    return "\n".join(["# HELP vllm:num_requests_running Requests.", *lines, ""]).encode()


def router_page(requests=0, in_flight=0, prompt=100):
    registry = CollectorRegistry()
    offered = Histogram("oarlock_router_offered_prompt_tokens", "", buckets=PROMPT_BUCKETS, registry=registry)
    for _ in range(requests):
        offered.observe(prompt)
    Gauge("oarlock_router_requests_queued", "", registry=registry)
    Gauge("oarlock_router_requests_in_flight", "", registry=registry).set(in_flight)
    return generate_latest(registry)
