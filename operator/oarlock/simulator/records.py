"""Reading JSON objects, in a list or one on each line, as rows like those of a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from oarlock.simulator.table import MAX_BYTES, Row, TraceError


def json_records(path: Path) -> Iterator[Row]:
    """The objects of a JSON list, or those that follow one another. `Row.line` is where each begins."""
    if path.stat().st_size > MAX_BYTES:
        raise TraceError(f"{path} is larger than {MAX_BYTES >> 20} MiB: replay a part of it")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is not UTF-8 text") from error
    decoder, between = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str), re.compile(r"[\s,\[\]]*")
    line, place, end = 1, 0, 0
    while (start := (gap.end() if (gap := between.match(text, end)) else end)) < len(text):
        line, place = line + text.count("\n", place, start), start
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise TraceError(f"{path}, line {line}: not JSON ({error})") from None
        if not isinstance(record, dict):
            raise TraceError(f"{path}, line {line}: expected a JSON object")
        yield Row(path, line, {key.strip().lower(): _as_text(value) for key, value in record.items()})


def _as_text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value).strip()


def require(row: Row, *keys: str) -> None:
    if missing := [key for key in keys if key not in row.cells]:
        raise TraceError(f"{row.path}, line {row.line}: no {', '.join(missing)}; each object needs {', '.join(keys)}")
