"""Checks a safetensors file without torch or numpy, and without holding it in memory."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, BinaryIO

from oarlock_workers.adapters.records import WEIGHTS_FILE, AdapterError

MAX_WEIGHTS_BYTES = 16 << 30
_MAX_HEADER_BYTES = 32 << 20
_CHUNK_BYTES = 1 << 20
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
# The top bytes of NaN and the infinities. In the wider types they also mean values above 1e38, which are no better.
_NOT_FINITE = {"F32": b"\x7f\xff", "BF16": b"\x7f\xff", "F16": b"\x7c\x7d\x7e\x7f\xfc\xfd\xfe\xff"}


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise AdapterError(f"{what} is not a JSON object")
    return value


def checked_shapes(weights: Path) -> dict[str, list[int]]:
    size = weights.stat().st_size
    if size > MAX_WEIGHTS_BYTES:
        raise AdapterError(f"{WEIGHTS_FILE} has {size} bytes; the limit is {MAX_WEIGHTS_BYTES >> 30} GiB")
    with weights.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            hint = ": it is a Git LFS pointer, so run git lfs pull" if start == b"version " else ""
            raise AdapterError(f"{WEIGHTS_FILE} is not a safetensors file{hint}")
        header = parse_object(file.read(length), f"the header of {WEIGHTS_FILE}")
        header.pop("__metadata__", None)
        try:
            tensors = dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"]))
            expected = 8 + length + _check_layout(tensors)
        except (KeyError, TypeError):
            raise AdapterError(f"the header of {WEIGHTS_FILE} is damaged") from None
        if expected != size:
            raise AdapterError(f"{WEIGHTS_FILE} is cut short or damaged: {size} bytes, not {expected}")
        for name, tensor in tensors.items():
            if not _is_finite(file, tensor["dtype"], math.prod(tensor["shape"])):
                raise AdapterError(f"{name} holds NaN or infinite values: an adapter that diverged is not published")
    return {name: tensor["shape"] for name, tensor in tensors.items()}


def _check_layout(tensors: dict[str, Any]) -> int:
    end = 0
    for name, tensor in tensors.items():
        shape = tensor["shape"]
        if tensor["dtype"] not in _ITEM_BYTES:
            raise AdapterError(f"{name} is {tensor['dtype']}; expected one of {', '.join(_ITEM_BYTES)}")
        if len(shape) > 8 or not all(type(width) is int and width > 0 for width in shape):
            raise AdapterError(f"{name} has the shape {shape[:8]}: were the shards gathered before saving?")
        span = [end, end + math.prod(shape) * _ITEM_BYTES[tensor["dtype"]]]
        if tensor["data_offsets"] != span:
            raise AdapterError(f"{WEIGHTS_FILE} is damaged: the bytes of {name} don't match its shape")
        end = span[1]
    return end


def _is_finite(file: BinaryIO, dtype: str, count: int) -> bool:
    item = _ITEM_BYTES[dtype]
    for done in range(0, count * item, _CHUNK_BYTES):
        top_bytes = file.read(min(_CHUNK_BYTES, count * item - done))[item - 1 :: item]
        if any(byte in top_bytes for byte in _NOT_FINITE[dtype]):
            return False
    return True
