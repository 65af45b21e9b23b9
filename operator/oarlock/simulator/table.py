"""Reading columns of numbers from a CSV file, as people and spreadsheets save one."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 512 * 2**20
_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_REMARK = re.compile(r"#|```|\s*(grand |sub)?(totals?|sum|average|mean)\W*$", re.IGNORECASE)
"""How a row begins that holds no record."""
_DECIMAL_COMMA = re.compile(r"[+-]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SPACED = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(\D|$))")


class TraceError(ValueError):
    """A trace can't be read. The message names the file, the line and the cause."""


class Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, str]
    """The columns that were asked for. An optional one that the file lacks is absent."""

    def error(self, column: str, problem: str) -> TraceError:
        return TraceError(f"{self.path}, line {self.line}: {column} is {self.cells[column][:40]!r}, {problem}")

    def number(self, column: str, least: float = 0.0, most: float = 1e15) -> float:
        text = self.cells[column]
        try:
            value = float(text)
        except ValueError:
            value = self._spelled_out(column, _SPACED.sub("", text))
        if math.isnan(value):
            raise self.error(column, "which is not a number")
        if not least <= value <= most:
            raise self.error(column, f"but it must be from {least:g} to {most:g}")
        return value

    def integer(self, column: str, least: float = 0.0, most: float = 1e15) -> int:
        value = self.number(column, least, most)
        if not value.is_integer():
            raise self.error(column, "which is not a whole number")
        return int(value)

    def _spelled_out(self, column: str, text: str) -> float:
        decimal, grouped = _DECIMAL_COMMA.fullmatch(text), _GROUPED.fullmatch(text)
        if decimal and grouped:
            raise self.error(column, "in which the comma could mark decimals or thousands: save plain numbers")
        try:
            return float(
                text.replace(".", "").replace(",", ".") if decimal else text.replace(",", "") if grouped else text
            )
        except ValueError:
            return math.nan


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows below the first line that names all the columns, in any order, letter case or common separator."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TraceError(f"{path} is larger than {MAX_BYTES >> 20} MiB: replay a part of it")
        with path.open(encoding="utf-8-sig") as file:
            skipped, separator, header = _find_header(path, file, columns)
            for name in (*columns, *optional):
                if header.count(_plain(name)) > 1:
                    raise TraceError(f"{path}, line {skipped}: there are two columns named {name}")
            places = {name: header.index(_plain(name)) for name in (*columns, *optional) if _plain(name) in header}
            first, width = columns[0], max(places.values()) + 1
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            for cells in reader:
                line = skipped + reader.line_num
                if not "".join(cells).strip() or _REMARK.match(cells[0]):
                    continue
                if len(cells) < width or "".join(cells[len(header) :]).strip():
                    raise TraceError(f"{path}, line {line}: {len(cells)} values under a header of {len(header)}")
                row = Row(path, line, {name: cells[place].strip() for name, place in places.items()})
                if row.cells[first][:1].isdigit() or _plain(row.cells[first]) != _plain(first):  # Not the header again.
                    yield row
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
    except (OSError, csv.Error) as error:
        raise TraceError(f"{path} can't be read: {error}") from error


def _find_header(path: Path, lines: Iterator[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    missing = list(columns)
    for number, line in zip(range(1, _LINES_BEFORE_HEADER + 1), lines, strict=False):
        for separator in _SEPARATORS:
            header = [_plain(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            absent = [name for name in columns if _plain(name) not in header]
            if not absent:
                return number, separator, header
            missing = min(missing, absent, key=len)
    raise TraceError(f"{path} has no column {', '.join(missing)}: its header must name {', '.join(columns)}")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
