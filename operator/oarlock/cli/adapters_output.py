"""How `oarlock adapters` shows things. Long results are streamed, so a million names take little memory."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import click

from oarlock_workers.adapters import Entry, State
from oarlock_workers.adapters.records import SHORT_DIGEST

_PAGE = 10_000
_STATE_FIELDS = {"current", "canary", "staged", "earlier", "deleted", "failure"}
T = TypeVar("T")
Json = dict[str, Any]


def as_json(name: str, entry: Entry) -> Json:
    shown = entry.model_dump(mode="json", by_alias=True, exclude={"state", "upload", "lineage"})
    lineage = entry.lineage.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return {"name": name, **shown, "lineage": lineage, **entry.state.model_dump(mode="json", include=_STATE_FIELDS)}


def echo_items(items: Iterable[Json]) -> None:
    """An object with `items`, as kubectl prints a list."""
    click.echo('{"items": [', nl=False)
    for number, item in enumerate(items):
        click.echo(f"{',' if number else ''}\n  {json.dumps(item)}", nl=False)
    click.echo("\n]}")


def echo_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, ordered: bool = False) -> bool:
    """Returns whether there was a row. `ordered` sorts each page."""
    rows, widths = iter(rows), list[int]()
    while page := [*itertools.islice(rows, _PAGE)]:
        page = [*([] if widths else [header]), *(sorted(page, key=list) if ordered else page)]
        widths = widths or [max(map(len, column)) for column in zip(*page, strict=True)]
        lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in page)
        click.echo("\n".join(map(printable, lines)))
    return bool(widths)


def printable(text: str) -> str:
    """Causes and lineage quote what others wrote, whose control characters must not reach the terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def short(digest: str | None) -> str:
    return digest[:SHORT_DIGEST] if digest else "-"


def canary_of(state: State) -> str:
    return f"{short(state.canary.revision)} ({state.canary.share:g}%)" if state.canary else "-"


def failure_of(state: State) -> str:
    return f"{short(state.failure.revision)} failed: {state.failure.cause}" if state.failure else ""


def when(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%SZ")


def details_of(entry: Entry) -> str:
    if entry.action == "reject":
        return failure_of(entry.state)
    lineage = entry.lineage
    loss = None if lineage.loss is None else f"{lineage.loss:.4g}"
    parts = {"job": lineage.job, "generation": lineage.generation, "step": lineage.step, "loss": loss}
    return ", ".join(
        f"{label} {value}" for label, value in (parts | {"from": lineage.source}).items() if value is not None
    )


def summary_of(name: str, entry: Entry) -> str:
    state = entry.state
    if state.deleted:
        return f"{name} is deleted; until gc removes its files, `oarlock adapters rollback {name}` brings it back"
    parts = [f"{short(state.current)} is current"] if state.current else []
    if state.canary:
        parts.append(f"{short(state.canary.revision)} gets {state.canary.share:g}%")
    if state.staged:
        parts.append(f"{short(state.staged)} is staged")
    return f"{name}: {', '.join(parts)}" + (" (unchanged)" if entry.action == "unchanged" else "")


def with_progress(items: Iterable[T], total: int | None, describe: Callable[[], str]) -> Iterator[T]:
    """On a terminal, one line that is redrawn. In a log, a line now and then."""
    live, started, done = sys.stderr.isatty(), time.monotonic(), 0
    shown_at = started

    def show() -> None:
        rate = done / max(time.monotonic() - started, 1e-3)
        count = f"{done:,}" if total is None else f"{done:,} of {total:,}"
        left = f", {(total - done) / rate:,.0f} s left" if total and 0 < done < total else ""
        line = f"{count} ({rate:,.0f} a second{left}): {describe()}"
        click.echo(f"\r\x1b[K{line}" if live else line, nl=not live, err=True)

    for item in items:
        yield item
        done += 1
        if time.monotonic() - shown_at >= (0.2 if live else 5):
            shown_at = time.monotonic()
            show()
    show()
    click.echo(nl=live, err=True)


def echo_problem(text: str) -> None:
    click.echo(("\r\x1b[K" if sys.stderr.isatty() else "") + printable(text), err=True)
