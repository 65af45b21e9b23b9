"""`python -m oarlock_workers.router`"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import uvloop

from oarlock_workers.adapters import Catalog
from oarlock_workers.engine.protocol import ROUTER_METRICS_PORT, ROUTER_PORT, SIDECAR_PORT
from oarlock_workers.engine.web import KeyRing, prepare_process, termination
from oarlock_workers.router.fleet import Fleet, dns
from oarlock_workers.router.names import Limits, Names
from oarlock_workers.router.server import Router
from oarlock_workers.router.settings import Settings
from oarlock_workers.storage import StorageError

_LINGER_SECONDS = 5
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.option("--model", required=True, help="The name that picks the base model.")
@click.option("--engines", required=True, help="A DNS name that lists the engine pods.")
@click.option("--catalog", help="The catalog's address as engines report it; OARLOCK_CATALOG_URI opens it.")
@click.option("--keys", type=_FOLDER, required=True, help="The mounted Secret of API keys.")
@click.option("--tokens", type=_FOLDER, required=True, help="The mounted Secret that engines hold too.")
@click.option("--drain-seconds", type=float, required=True)
@click.option("--hold-seconds", default=Settings.hold_seconds, help="How long a request waits for a first engine.")
@click.option("--share-prefix-cache", is_flag=True, help="Let API keys use each other's cached prompts.")
def main(engines: str, keys: Path, tokens: Path, drain_seconds: float, **settings: Any) -> None:
    prepare_process()
    try:
        store = Catalog.from_env()
    except StorageError as error:
        raise click.ClickException(str(error)) from None

    async def serve() -> None:
        stop = termination()
        fleet = Fleet(dns(engines, SIDECAR_PORT), KeyRing(tokens))
        router = Router(Settings(**settings), KeyRing(keys), fleet, Names(store, Limits()) if store else None)
        async with router.serving(None, ROUTER_PORT, ROUTER_METRICS_PORT):
            await stop.wait()
            await router.drain(drain_seconds, _LINGER_SECONDS)

    uvloop.run(serve())


if __name__ == "__main__":
    main()
