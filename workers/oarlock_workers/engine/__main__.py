"""`python -m oarlock_workers.engine download | sidecar`: the two containers that Oarlock adds to an engine pod."""

from __future__ import annotations

import asyncio
import os
import shutil
from pathlib import Path

import click
import uvloop

from oarlock_workers.adapters import Catalog
from oarlock_workers.engine import launcher, protocol
from oarlock_workers.engine.protocol import EngineIdentity
from oarlock_workers.engine.shelf import Limits, Shelf
from oarlock_workers.engine.sidecar import Sidecar
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import KeyRing, listening, prepare_process, termination
from oarlock_workers.models import ModelError, fetch_model
from oarlock_workers.storage import StorageError

_PREFILL_LINGER_SECONDS = 5
_PATH = click.Path(path_type=Path)


@click.group()
def main() -> None:
    prepare_process()


@main.command()
@click.option("--link", type=_PATH, required=True, help="Becomes a link to the model's folder.")
def download(link: Path) -> None:
    """Fetch the model that OARLOCK_MODEL_URI names, and put the launcher beside it."""
    uri = os.environ["OARLOCK_MODEL_URI"]
    try:
        folder = fetch_model(uri, link.with_name("downloads"))
    except ModelError as error:
        raise click.ClickException(str(error)) from None
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    shutil.copyfile(launcher.__file__, link.with_name("launcher.py"))


@main.command()
@click.option("--identity", type=EngineIdentity.model_validate_json, required=True, metavar="JSON")
@click.option("--model-link", type=_PATH, required=True)
@click.option("--adapters", type=_PATH, required=True, help="A folder that vLLM sees under the same path.")
@click.option("--tokens", type=_PATH, required=True, help="The mounted Secret that routers hold too.")
@click.option("--drain-seconds", type=float, required=True)
def sidecar(identity: EngineIdentity, model_link: Path, adapters: Path, tokens: Path, drain_seconds: float) -> None:
    """Stand between routers and the vLLM in this pod."""
    # A branch may move between two pods' downloads. The folder is named for the commit, which keeps such pods apart.
    identity = identity.model_copy(update={"revision": f"{identity.revision}/{model_link.readlink().name}"})
    try:
        catalog = Catalog.from_env()
    except StorageError as error:
        raise click.ClickException(str(error)) from None

    async def serve() -> None:
        stop = termination()
        vllm = Vllm(f"http://127.0.0.1:{protocol.VLLM_PORT}")
        server = Sidecar(identity, vllm, Shelf(catalog, vllm, adapters, Limits()) if catalog else None, KeyRing(tokens))
        async with listening(server.app(), None, protocol.SIDECAR_PORT), asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(server.watch_engine())
            await stop.wait()
            await server.drain(drain_seconds, _PREFILL_LINGER_SECONDS if identity.pool == "prefill" else 0)
            watch.cancel()
        await vllm.close()

    uvloop.run(serve())


if __name__ == "__main__":
    main()
