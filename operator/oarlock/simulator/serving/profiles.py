"""Reads measured engine timings, in the forms of Splitwise and of Dynamo's planner, and fits a model to them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from oarlock.simulator.serving.timing import BUILT_IN, LLAMA_70B_A100, DecodeTime, EngineTiming, Fit, PrefillTime, fit
from oarlock.simulator.table import Row, TraceError, read_table

_SETUP = ("model", "hardware", "tensor_parallel")
_RUNS = (*_SETUP, "prompt_size", "batch_size", "token_size", "prompt_time", "token_time")
_PREFILLS = ("prompt_tokens", "ttft_ms")
_DECODES = ("kv_usage", "context_tokens", "inter_token_ms", "tokens_per_s")
_LEAST_MS = 1e-3


def engine_timing(paths: Sequence[Path], name: str | None, kv_tokens: int | None) -> tuple[EngineTiming, str]:
    """Fitted to the files, with a remark on the fit, or else built in."""
    if paths:
        timing, prefill_error, decode_error = read_profile(paths, name, kv_tokens)
        return timing, f" (fitted to within {prefill_error:.0%} for prefill and {decode_error:.0%} for decode)"
    if not (known := BUILT_IN.get((name or LLAMA_70B_A100.name).lower())):
        raise TraceError(f"{name} is not built in: choose {' or '.join(BUILT_IN)}, or give --profile")
    return replace(known, kv_tokens=kv_tokens or known.kv_tokens), ""


def read_profile(paths: Sequence[Path], setup: str | None = None, kv_tokens: int | None = None) -> Fit:
    """One file of whole runs, of which `setup` picks MODEL/HARDWARE/GPUS, or a prefill file and a decode file."""
    if len(paths) == 1:
        return _from_runs(paths[0], setup, kv_tokens)
    if len(paths) != 2:
        raise TraceError("give one profile of whole runs, or two: one of prefill and one of decode")
    prefill, decode = paths if _has(paths[0], _PREFILLS) or _has(paths[1], _DECODES) else reversed(paths)
    prefills = [
        PrefillTime(row.number("prompt_tokens", least=1), 1, _seconds(row, "ttft_ms"))
        for row in read_table(prefill, _PREFILLS)
    ]
    points = [
        (row.number("kv_usage", most=1), row.number("context_tokens", least=1), _seconds(row, "inter_token_ms"), row)
        for row in read_table(decode, _DECODES)
    ]
    _require_enough(prefills, prefill)
    _require_enough(points, decode)
    if kv_tokens is None:
        # Throughput times latency is the batch, which at a known share of the cache gives the cache's size.
        sizes = sorted(
            row.number("tokens_per_s") * step * context / used for used, context, step, row in points if used
        )
        kv_tokens = round(sizes[len(sizes) // 2]) if sizes else 0
    if kv_tokens <= 0:
        raise TraceError(f"{decode} doesn't show how many tokens the KV cache holds: give --kv-tokens")
    decodes = [DecodeTime(used * kv_tokens / context, used * kv_tokens, step) for used, context, step, _ in points]
    return fit(decode.stem, 1, kv_tokens, prefills, decodes)


def _from_runs(path: Path, setup: str | None, kv_tokens: int | None) -> Fit:
    if _has(path, _PREFILLS) or _has(path, _DECODES):
        raise TraceError(f"{path} covers one phase: give --profile twice, with the prefill file and the decode file")
    setups: dict[str, list[Row]] = defaultdict(list)
    for row in read_table(path, _RUNS):
        if "pcap" not in row.cells["hardware"].lower():  # Derived from other rows, not measured.
            name = f"{row.cells['model']}/{row.cells['hardware']}/{row.integer('tensor_parallel', least=1)}"
            setups[name.lower()].append(row)
    name = (setup or (next(iter(setups)) if len(setups) == 1 else LLAMA_70B_A100.name)).lower()
    if name not in setups:
        raise TraceError(f"{path} has no {name}: choose with --engine from {', '.join(setups) or 'a file with rows'}")
    prefills, decodes = [], []
    for row in setups[name]:
        prompt, batch, output = (row.number(key, least=1) for key in ("prompt_size", "batch_size", "token_size"))
        prefills.append(PrefillTime(prompt, batch, _seconds(row, "prompt_time")))
        decodes.append(DecodeTime(batch, batch * (prompt + output / 2), _seconds(row, "token_time")))
    _require_enough(prefills, path)
    if kv_tokens is None and name not in BUILT_IN:
        raise TraceError(f"{path} doesn't say how many tokens the KV cache of {name} holds: give --kv-tokens")
    return fit(name, int(name.rpartition("/")[2]), kv_tokens or BUILT_IN[name].kv_tokens, prefills, decodes)


def _seconds(row: Row, column: str) -> float:
    return row.number(column, least=_LEAST_MS) / 1000


def _has(path: Path, columns: Sequence[str]) -> bool:
    try:
        next(read_table(path, columns), None)
    except TraceError:
        return False
    return True


def _require_enough(rows: Sequence[object], path: Path) -> None:
    if len(rows) < 3:
        raise TraceError(f"{path} has {len(rows)} measurements, and a fit needs at least 3")
