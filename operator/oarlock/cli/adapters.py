"""`oarlock adapters`: the calls of `oarlock.adapters.Catalog`, as commands."""

import contextlib
import functools
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import click

from oarlock.adapters import AdapterError, Catalog, Entry, Retention, StorageError, connect
from oarlock.cli import adapters_output as show
from oarlock.cli.options import cluster_errors, kubectl_options
from oarlock_workers.adapters import Collected
from oarlock_workers.adapters.parallel import THREADS, each
from oarlock_workers.adapters.records import check_name

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
R = TypeVar("R")


@dataclass(frozen=True)
class _Place:
    catalog: str | None
    storage: str | None
    namespace: str | None
    context: str | None
    kubeconfig: Path | None
    output: str

    @contextlib.contextmanager
    def opened(self, *, urgent: bool = False) -> Iterator[Catalog]:
        if self.storage and self.catalog:
            raise click.UsageError("give --catalog or --storage, not both")
        if self.storage:
            yield Catalog.open(self.storage)
            return
        cluster: dict[str, Any] = {"namespace": self.namespace, "context": self.context, "kubeconfig": self.kubeconfig}
        with connect(self.catalog, urgent=urgent, **cluster) as catalog:
            yield catalog

    def echo(self, name: str, entry: Entry) -> None:
        as_json = self.output == "json"
        click.echo(json.dumps(show.as_json(name, entry), indent=2) if as_json else show.summary_of(name, entry))


def _with_place(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("-c", "--catalog", help="The AdapterCatalog. Defaults to the namespace's only one.")
    @click.option("--storage", metavar="URI", help="Open a catalog's folder or s3:// address, with no cluster.")
    @kubectl_options
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        place = _Place(**{field: arguments.pop(field) for field in _Place.__dataclass_fields__})
        try:
            with cluster_errors():
                command(place, **arguments)
        except (AdapterError, StorageError) as error:
            raise click.ClickException(show.printable(str(error))) from None

    return wrapper


def percent(text: str) -> float:
    if not 0 <= (share := float(text.removesuffix("%"))) <= 100:
        raise ValueError("a share is a percentage from 0 to 100")
    return share


def duration(text: str) -> timedelta:
    if not re.fullmatch(r"0|(\d{1,5}[smhd]){1,4}", text):
        raise ValueError(f"{text!r} is not a duration such as 30m, 24h or 7d")
    parts = (
        timedelta(**{_UNITS[unit]: int(count)}) for count, unit in re.findall(r"(\d+)(\w)", text) if unit in _UNITS
    )
    return sum(parts, timedelta())


def _split(reference: str, revision: str | None = None) -> tuple[str, str | None]:
    """Answers name their revision as NAME@REVISION, so that is taken too."""
    name, at, inline = reference.partition("@")
    check_name(name)
    if at and revision:
        raise click.UsageError("name the revision once")
    return name, inline if at else revision


@click.group()
def adapters() -> None:
    """Publish, promote and roll back the adapters of a catalog.

    The commands reach the storage through a small pod that they start in the catalog's namespace, with your rights.
    """


@adapters.command()
@click.argument("pairs", nargs=-1, metavar="[NAME SOURCE]...")
@click.option(
    "--all",
    "parent",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Publish each subfolder of this folder under its own name.",
)
@click.option("--share", type=percent, default="100", help="Its traffic in percent: less makes a canary, 0 stages it.")
@click.option("--base-model", help="The model that it was trained on, where its own record names a copy.")
@click.option("--parallel", type=click.IntRange(1, 256), default=THREADS, show_default=True)
@_with_place
def publish(
    place: _Place, pairs: tuple[str, ...], parent: Path | None, share: float, base_model: str | None, parallel: int
) -> None:
    """Add a revision from a PEFT folder, hf://ORG/REPO[/FOLDER][@REVISION] or s3://BUCKET/PREFIX.

    Publishing what is there already changes nothing, so a bulk run that was interrupted can be repeated.
    """
    if len(pairs) % 2 or not (pairs or parent):
        raise click.UsageError("give a NAME and a SOURCE, or --all FOLDER")
    sources = [*zip(pairs[::2], pairs[1::2], strict=True)]
    for name, _ in sources:
        check_name(name)
    if parent:
        sources += sorted((path.name, str(path)) for path in parent.iterdir() if path.is_dir() and path.name[0] != ".")
    if not sources:
        raise click.UsageError(f"{parent} has no subfolders; for one adapter, give a NAME and the folder")
    if (most := Counter(name for name, _ in sources).most_common(1)[0])[1] > 1:
        raise click.UsageError(f"{most[0]} is named {most[1]} times")
    with place.opened() as catalog:
        if len(sources) == 1 and not parent:
            place.echo(sources[0][0], catalog.publish(*sources[0], share=share, base_model=base_model))
            return
        results = catalog.publish_many(sources, share=share, base_model=base_model, threads=parallel)
        counts = Counter({"published": 0, "unchanged": 0, "refused": 0})

        def describe(name: str, result: Entry) -> show.Json:
            counts["unchanged" if result.action == "unchanged" else "published"] += 1
            return show.as_json(name, result)

        _in_bulk(place, results, len(sources), counts, describe)


@adapters.command("list")
@click.argument("prefix", default="")
@click.option("--limit", type=click.IntRange(1), help="Stop after this many.")
@_with_place
def list_(place: _Place, prefix: str, limit: int | None) -> None:
    """Show the adapters, or those whose names start with PREFIX."""
    with place.opened() as catalog:
        found = itertools.islice(catalog.names(prefix), limit)
        if place.output == "json":
            show.echo_items(itertools.starmap(show.as_json, found))
            return

        def row(name: str, last: Entry) -> tuple[str, ...]:
            state = last.state
            revisions = show.short(state.current), show.canary_of(state), show.short(state.staged)
            return name, *revisions, show.when(last.time), show.failure_of(state)

        header = "NAME", "CURRENT", "CANARY", "STAGED", "CHANGED", "FAILURE"
        if not show.echo_table(header, itertools.starmap(row, found), ordered=True):
            click.echo("No adapters found.", err=True)


@adapters.command()
@click.argument("name")
@click.option("--limit", type=click.IntRange(1), help="Stop after this many.")
@_with_place
def history(place: _Place, name: str, limit: int | None) -> None:
    """Show an adapter's changes, newest first, with their lineage and what served after each."""
    check_name(name)
    with place.opened() as catalog:
        entries = itertools.islice(catalog.history(name), limit)
        if place.output == "json":
            show.echo_items(show.as_json(name, entry) for entry in entries)
            return

        def row(entry: Entry) -> tuple[str, ...]:
            change = str(entry.sequence), show.when(entry.time), entry.action, show.short(entry.revision)
            current = show.short(next(iter(entry.state.serving), None))
            return *change, current, show.canary_of(entry.state), show.details_of(entry)

        show.echo_table(("ENTRY", "TIME", "ACTION", "REVISION", "CURRENT", "CANARY", "DETAILS"), map(row, entries))


@adapters.command()
@click.argument("name")
@click.argument("revision", required=False)
@click.option("--share", type=percent, default="100", help="Its traffic in percent: less makes it a canary.")
@_with_place
def promote(place: _Place, name: str, revision: str | None, share: float) -> None:
    """Give traffic to REVISION: by default the canary, or else the staged one. Engines load it first."""
    name, revision = _split(name, revision)
    with place.opened() as catalog:
        place.echo(name, catalog.promote(name, revision, share=share))


@adapters.command()
@click.argument("name")
@click.option("--to", metavar="REVISION")
@_with_place
def rollback(place: _Place, name: str, to: str | None) -> None:
    """End the canary, or else return to the revision before the current one. It also undoes a deletion."""
    name, to = _split(name, to)
    with place.opened(urgent=True) as catalog:
        place.echo(name, catalog.rollback(name, to))


@adapters.command()
@click.argument("names", nargs=-1, required=True)
@_with_place
def delete(place: _Place, names: tuple[str, ...]) -> None:
    """Stop serving adapters. Their files stay until gc removes them."""
    for name in names:
        check_name(name)
    with place.opened() as catalog:
        if len(names) == 1:
            place.echo(names[0], catalog.delete(names[0]))
            return
        counts = Counter({"deleted": 0, "refused": 0})

        def describe(name: str, entry: Entry) -> show.Json:
            counts["deleted"] += 1
            return show.as_json(name, entry)

        _in_bulk(place, each(catalog.delete, names), len(names), counts, describe)


@adapters.command()
@click.argument("names", nargs=-1)
@click.option("--keep", type=click.IntRange(0), default=Retention.keep, show_default=True, help="Old revisions a name.")
@click.option("--grace", type=duration, default="24h", show_default=True, help="Keep all that was in use this lately.")
@click.option("--dry-run", is_flag=True, help="Only count what would go.")
@_with_place
def gc(place: _Place, names: tuple[str, ...], keep: int, grace: timedelta, dry_run: bool) -> None:
    """Remove old revisions, deleted adapters' files and abandoned uploads, of all adapters or of NAMES.

    It is safe beside publishers and traffic. Current, canary and staged revisions always stay.
    """
    retention, removed = Retention(keep, grace), "revisions to remove" if dry_run else "revisions removed"
    counts = Counter({removed: 0, "kept": 0} | ({} if dry_run else {"bytes freed": 0}))

    def describe(name: str, result: Collected) -> show.Json | None:
        counts.update({removed: len(result.revisions), "kept": result.kept})
        counts.update({} if dry_run else {"bytes freed": result.freed_bytes})
        shown = {"name": name, "removed": result.revisions, "freedBytes": result.freed_bytes, "kept": result.kept}
        return shown if result.revisions else None

    with place.opened() as catalog:
        _in_bulk(place, catalog.gc(retention, names or None, dry_run=dry_run), len(names) or None, counts, describe)


def _in_bulk(
    place: _Place,
    results: Iterator[tuple[str, R | AdapterError]],
    total: int | None,
    counts: Counter[str],
    describe: Callable[[str, R], show.Json | None],
) -> None:
    """`describe` keeps `counts`. A refusal is shown and the rest go on; the exit status tells of it."""

    def tally() -> str:
        return ", ".join(f"{count:,} {what}" for what, count in counts.items())

    def items() -> Iterator[show.Json]:
        for name, result in show.with_progress(results, total, tally):
            if isinstance(result, AdapterError):
                counts["refused"] += 1
                show.echo_problem(f"{name}: {result}")
                yield {"name": name, "error": str(result)}
            elif item := describe(name, result):
                yield item

    if place.output == "json":
        show.echo_items(items())
    else:
        deque(items(), maxlen=0)
    if counts["refused"]:
        raise click.exceptions.Exit(1)
