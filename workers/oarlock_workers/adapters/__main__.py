"""`python -m oarlock_workers.adapters`: what a catalog's pods run. The result is their termination message."""

from __future__ import annotations

import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import click

from oarlock_workers.adapters import AdapterError, Catalog, CatalogInfo, Lineage
from oarlock_workers.adapters.base_model import layer_widths
from oarlock_workers.adapters.tunnel import serve_tunnel
from oarlock_workers.models import ModelError, hub_token
from oarlock_workers.storage import Location, Objects, StorageError

_ACTIVITY = Path(os.environ.get("TMPDIR", "/tmp"), "oarlock-tunnel-used")
_result_option = click.option("--result", type=click.File("w"), default="/dev/termination-log")


@contextmanager
def _catalog() -> Iterator[Catalog]:
    try:
        catalog = Catalog.from_env()
        if catalog is None:
            raise click.ClickException("OARLOCK_CATALOG_URI is not set")
        yield catalog
    except (AdapterError, ModelError, StorageError) as error:
        raise click.ClickException(str(error)) from None


@click.group()
def main() -> None:
    pass


@main.command()
@click.option("--base-model", required=True)
@click.option("--max-rank", type=int, required=True)
@click.argument("pins", nargs=-1)
@_result_option
def check(base_model: str, max_rank: int, pins: tuple[str, ...], result: TextIO) -> None:
    """Prove that the storage can hold a catalog, and start one or take over the one that is there."""
    with _catalog() as catalog:
        _check_exclusive_writes(catalog.location)
        try:
            widths, why_unknown = layer_widths(base_model, hub_token("MODEL")), "it has no layers that LoRA adapts"
        except ModelError as error:  # The model may be private to a cluster that has no way out.
            widths, why_unknown = {}, str(error)
        info = catalog.initialize(CatalogInfo(base_model=base_model, max_rank=max_rank, modules=widths))
        catalog.set_pins(pins)
    caveat = "" if info.modules else f"; adapters' shapes are not compared with the base model's ({why_unknown})"
    result.write(f"The storage is writable{caveat}"[:1000])


@main.command()
@click.option("--name", required=True)
@click.option("--source", required=True, help="The address to record; OARLOCK_MODEL_URI opens it.")
@_result_option
def publish(name: str, source: str, result: TextIO) -> None:
    with _catalog() as catalog:
        result.write(
            catalog.publish(name, os.environ["OARLOCK_MODEL_URI"], Lineage(source=source, declared=True)).revision or ""
        )


@main.command()
@click.argument("names", nargs=-1)
@_result_option
def pin(names: tuple[str, ...], result: TextIO) -> None:
    """Make these the adapters that every engine keeps loaded."""
    with _catalog() as catalog:
        catalog.set_pins(names)
    result.write("Pinned")


@main.command()
def tunnel() -> None:
    """Serve the storage on standard input and output, for `oarlock adapters`."""
    with _catalog() as catalog:
        assert isinstance(catalog.location, Location)
        serve_tunnel(catalog.location, sys.stdin.buffer, sys.stdout.buffer, _note_activity)


@main.command()
@click.option("--idle-seconds", type=float, required=True)
def linger(idle_seconds: float) -> None:
    """Keep a pod up for as long as tunnels are opened in it."""
    _ACTIVITY.touch()
    while (left := _ACTIVITY.stat().st_mtime + idle_seconds - time.time()) > 0:
        time.sleep(left)


def _note_activity() -> None:
    with suppress(OSError):  # A router's pod has nowhere to write, and no need to.
        _ACTIVITY.touch()


def _check_exclusive_writes(location: Objects) -> None:
    key = f"checks/{uuid.uuid4().hex}"
    try:
        if not location.create(key, b"first") or location.create(key, b"second") or location.read(key) != b"first":
            raise StorageError(f"{location.uri} ignores conditional writes, so publishers could undo each other")
    finally:
        location.delete(key)


if __name__ == "__main__":
    main()
