"""The requests of a run: a trace as it is, or its lengths drawn under a rate curve."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.simulator.records import json_records, require
from oarlock.simulator.table import Row, TraceError, read_table

Floats = NDArray[np.float64]

BLOCK_TOKENS = 512
MAX_REQUESTS = 20_000_000
MAX_TOKENS = 10_000_000
DAY = 86_400.0
MAX_SECONDS = 400 * DAY
_BLUR_SECONDS = 30
_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})[ T]+(\d{1,2})(:.*)")


class Request(NamedTuple):
    arrival: float
    prompt: int
    output: int
    blocks: tuple[int, ...] = ()
    """Names for the prompt's blocks of `BLOCK_TOKENS`. Equal names mean an equal prefix."""


@dataclass(frozen=True)
class Workload:
    """Columns, in order of arrival."""

    arrivals: Floats
    prompts: NDArray[np.int64]
    outputs: NDArray[np.int64]
    seconds: float
    blocks: list[tuple[int, ...]] | None = None

    def __len__(self) -> int:
        return len(self.arrivals)

    def until(self, seconds: float) -> "Workload":
        count = int(np.searchsorted(self.arrivals, seconds, side="right"))
        columns = self.arrivals[:count], self.prompts[:count], self.outputs[:count]
        return Workload(*columns, min(seconds, self.seconds), self.blocks and self.blocks[:count])

    def at_peak(self, peak: float, seed: int) -> "Workload":
        """More or fewer requests, each like one that arrived within half a minute of it."""
        busiest = np.bincount((self.arrivals // 60).astype(int)).max() / 60
        random = np.random.default_rng(seed)
        picks = random.integers(len(self), size=_checked(len(self) * peak / busiest))
        arrivals = np.abs(self.arrivals[picks] + random.uniform(-_BLUR_SECONDS, _BLUR_SECONDS, len(picks)))
        arrivals = np.abs(self.seconds - np.abs(self.seconds - arrivals))
        order = np.argsort(arrivals)
        return Workload(arrivals[order], self.prompts[picks[order]], self.outputs[picks[order]], self.seconds)

    def under(self, curve: "RateCurve", peak: float, seed: int) -> "Workload":
        """Independent arrivals that follow the curve, with lengths drawn from this trace."""
        random, totals = np.random.default_rng(seed), curve.totals()
        count = _checked(random.poisson(min(totals[-1] * peak, 10 * MAX_REQUESTS)))
        arrivals = np.interp(np.sort(random.uniform(0, totals[-1], count)), totals, curve.times)
        picks = random.integers(len(self), size=count)
        return Workload(arrivals, self.prompts[picks], self.outputs[picks], float(curve.times[-1]))


class RateCurve(NamedTuple):
    times: Floats
    rates: Floats

    def part(self, first_day: float, days: float) -> "RateCurve":
        """From time 0, in steps of at most 10 s, and with a peak of 1."""
        start, end = first_day * DAY, min((first_day + days) * DAY, self.times[-1])
        if end <= start:
            raise TraceError(f"the rate curve ends on day {self.times[-1] / DAY:.3g}, before day {first_day:g}")
        times = np.linspace(start, end, int((end - start) // 10) + 2)
        rates = np.interp(times, self.times, self.rates)
        if not rates.any():
            raise TraceError(f"the rate is 0 from day {first_day:g} to day {end / DAY:.3g}")
        return RateCurve(times - start, rates / rates.max())

    def totals(self) -> Floats:
        return np.concatenate([[0], np.cumsum(np.diff(self.times) * (self.rates[1:] + self.rates[:-1]) / 2)])


def _checked(requests: float) -> int:
    if not 1 <= requests <= MAX_REQUESTS:
        raise TraceError(f"that makes {requests:,.0f} requests, and a run takes 1 to {MAX_REQUESTS:,}: change --peak")
    return int(requests)


def read_rates(path: Path) -> RateCurve:
    """A row gives the rate until the next. The curve passes through the middle of each such bin."""
    rates: dict[float, float] = {}
    for row in read_table(path, ("time_s", "requests_per_s")):
        rate = row.number("requests_per_s")
        if rates.setdefault(row.number("time_s"), rate) != rate:
            raise row.error("time_s", "for which an earlier line gives another rate")
    if len(rates) < 2:
        raise TraceError(f"{path} needs at least two rows")
    starts, values = np.array(sorted(rates.items())).T
    edges = np.append(starts, 2 * starts[-1] - starts[-2]) - starts[0]
    if edges[-1] > MAX_SECONDS:
        raise TraceError(f"{path} spans more than {MAX_SECONDS / DAY:.0f} days: is time_s in seconds?")
    times = np.concatenate([[0], (edges[1:] + edges[:-1]) / 2, edges[-1:]])
    return RateCurve(times, np.concatenate([values[:1], values, values[-1:]]))


def read_requests(path: Path) -> Workload:
    """Azure's form, a CSV file, or Mooncake's, with a JSON object on each line. The first request is at time 0."""
    with path.open("rb") as file:
        is_json = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"["))
    is_json |= path.suffix.lower() in (".json", ".jsonl")
    requests = sorted(_json_requests(path) if is_json else _table_requests(path), key=lambda request: request.arrival)
    if not requests:
        raise TraceError(f"{path} has no requests")
    arrivals = np.array([request.arrival for request in requests]) - requests[0].arrival
    if arrivals[-1] > MAX_SECONDS:
        raise TraceError(f"{path} spans more than {MAX_SECONDS / DAY:.0f} days: check its first and last times")
    return Workload(
        arrivals.round(6),
        np.array([max(request.prompt, 1) for request in requests]),
        np.array([max(request.output, 1) for request in requests]),
        max(round(float(arrivals[-1]), 6), 1.0),
        [request.blocks for request in requests] if any(request.blocks for request in requests) else None,
    )


def _table_requests(path: Path) -> Iterator[Request]:
    for row in read_table(path, ("TIMESTAMP", "ContextTokens", "GeneratedTokens")):
        tokens = (row.integer(column, most=MAX_TOKENS) for column in ("ContextTokens", "GeneratedTokens"))
        yield Request(_moment(row), next(tokens), next(tokens))


def _moment(row: Row) -> float:
    text = row.cells["TIMESTAMP"].removesuffix(" UTC")
    if date := _DATE.fullmatch(text):
        year, month, day, hour, rest = date.groups()
        if len(day) == 4 and (int(year) > 12 or int(month) > 12 or int(year) == int(month)):
            year, (month, day) = day, sorted((year, month), key=int)
        elif len(year) < 4:
            raise row.error("TIMESTAMP", "whose order of day and month is unknown: write it as 2023-11-16 18:15:46.68")
        text = f"{year}-{month:0>2}-{day:0>2} {hour:0>2}{rest}"
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise row.error("TIMESTAMP", "which is not a date and time such as 2023-11-16 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _json_requests(path: Path) -> Iterator[Request]:
    names: dict[str, int] = {}
    for row in json_records(path):
        require(row, "timestamp", "input_length", "output_length")
        yield Request(
            row.number("timestamp") / 1000,
            row.integer("input_length", most=MAX_TOKENS),
            row.integer("output_length", most=MAX_TOKENS),
            tuple(names.setdefault(name, len(names)) for name in row.cells.get("hash_ids", "").split()),
        )
