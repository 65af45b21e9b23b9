"""`python -m oarlock_workers.adapters`: what a catalog's pods run. The result is their termination message."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import click

from oarlock_workers.adapters import AdapterError, Catalog, CatalogInfo, Lineage
from oarlock_workers.adapters.base_model import layer_widths
from oarlock_workers.models import ModelError, fetch_model, hub_token
from oarlock_workers.storage import Location, StorageError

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
@_result_option
def check(base_model: str, max_rank: int, result: TextIO) -> None:
    """Prove that the storage can hold a catalog, and start one or take over the one that is there."""
    with _catalog() as catalog:
        _check_exclusive_writes(catalog.location)
        try:
            widths, why_unknown = layer_widths(base_model, hub_token("MODEL")), "it has no unquantized layers"
        except ModelError as error:  # The model may be private to a cluster that has no way out.
            widths, why_unknown = {}, str(error)
        info = catalog.initialize(CatalogInfo(base_model=base_model, max_rank=max_rank, modules=widths))
    caveat = "" if info.modules else f"; adapters' shapes are not compared with the base model's ({why_unknown})"
    result.write(f"The storage is writable{caveat}"[:1000])


@main.command()
@click.option("--name", required=True)
@click.option("--source", required=True, help="The address to record; OARLOCK_MODEL_URI opens it.")
@_result_option
def publish(name: str, source: str, result: TextIO) -> None:
    with _catalog() as catalog:
        folder = fetch_model(os.environ["OARLOCK_MODEL_URI"], Path(os.environ.get("TMPDIR", "/tmp"), "downloads"))
        result.write(catalog.publish(name, folder, Lineage(source=source)).revision)


def _check_exclusive_writes(location: Location) -> None:
    key = f"checks/{uuid.uuid4().hex}"
    try:
        if not location.create(key, b"first") or location.create(key, b"second") or location.read(key) != b"first":
            raise StorageError(f"{location.uri} ignores conditional writes, so publishers could undo each other")
    finally:
        location.delete(key)


if __name__ == "__main__":
    main()
