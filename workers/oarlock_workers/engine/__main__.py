"""`python -m oarlock_workers.engine`: the containers that Oarlock adds to an engine's pods."""

from __future__ import annotations

import asyncio
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

import click
import uvloop

from oarlock_workers.adapters import Catalog
from oarlock_workers.engine import launcher, protocol
from oarlock_workers.engine.followers import Follower, SpreadVllm
from oarlock_workers.engine.model_cache import ModelCache, held
from oarlock_workers.engine.protocol import EngineIdentity
from oarlock_workers.engine.shelf import DISK_GIB, Limits, Shelf
from oarlock_workers.engine.sidecar import Sidecar
from oarlock_workers.engine.vllm import Vllm
from oarlock_workers.engine.web import KeyRing, listening, prepare_process, termination
from oarlock_workers.models import ModelError, commit_of, fetch_model
from oarlock_workers.storage import StorageError

_PREFILL_LINGER_SECONDS = 5
_PATH = click.Path(path_type=Path)
_shared_option = click.option("--shared", type=_PATH, required=True, help="The folder that the pod's containers share.")


@contextmanager
def _causes() -> Iterator[None]:
    try:
        yield
    except (ModelError, StorageError, OSError) as error:
        raise click.ClickException(str(error)) from None


@click.group()
def main() -> None:
    prepare_process()


@main.command()
@click.option("--result", type=click.File("w"), default="/dev/termination-log")
def pin(result: TextIO) -> None:
    """Write the commit that OARLOCK_MODEL_URI stands for now."""
    with _causes():
        result.write(commit_of(os.environ["OARLOCK_MODEL_URI"]))


@main.command()
@_shared_option
@click.option("--cache", type=_PATH, required=True)
@click.option("--cache-bytes", type=int, required=True)
def download(shared: Path, cache: Path, cache_bytes: int) -> None:
    """Fetch the model that OARLOCK_MODEL_URI names, and lay out the shared folder for vLLM."""
    uri = os.environ["OARLOCK_MODEL_URI"]
    with _causes():
        if uri.startswith("/"):
            links = {"model": fetch_model(uri), "compiled": Path("/tmp")}
        else:
            entry = ModelCache(cache, cache_bytes).fetch(uri)
            links = {"model": entry / "model", "compiled": entry / "compiled", "entry": entry}
        for name, target in links.items():
            (shared / name).unlink(missing_ok=True)
            (shared / name).symlink_to(target)
        shutil.copyfile(launcher.__file__, shared / "launcher.py")


@main.command()
@_shared_option
@click.option("--identity", type=EngineIdentity.model_validate_json, required=True, metavar="JSON")
@click.option("--tokens", type=_PATH, required=True, help="The mounted Secret that routers hold too.")
@click.option("--drain-seconds", type=float, required=True)
@click.option("--stuck-seconds", type=float, required=True)
@click.option("--adapter-disk-gib", envvar="OARLOCK_ADAPTER_DISK_GIB", type=click.IntRange(1), default=DISK_GIB)
def sidecar(
    shared: Path,
    identity: EngineIdentity,
    tokens: Path,
    drain_seconds: float,
    stuck_seconds: float,
    adapter_disk_gib: int,
) -> None:
    """Stand between routers and the vLLM in this pod."""
    # Objects in S3 may change between two pods' downloads. The link names their versions, which keeps such pods apart.
    weights = hashlib.sha256(bytes((shared / "model").readlink())).hexdigest()[:8]
    identity = identity.model_copy(update={"revision": f"{identity.revision}/{weights}"})
    nodes, rank = launcher.place_in_replica(os.environ)
    sidecars = [f"{node}:{protocol.SIDECAR_PORT}" for node in nodes]
    keys, adapters = KeyRing(tokens), shared / "adapters"

    async def lead(catalog: Catalog | None) -> None:
        stop = termination()
        url = f"http://127.0.0.1:{protocol.VLLM_PORT}"
        vllm = SpreadVllm(url, sidecars[1:], keys) if sidecars else Vllm(url)
        shelf = Shelf(catalog, vllm, adapters, Limits(disk_bytes=adapter_disk_gib << 30)) if catalog else None
        server = Sidecar(identity, vllm, shelf, keys, stuck_seconds)
        async with listening(server.app(), None, protocol.SIDECAR_PORT), asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(server.watch_engine())
            await stop.wait()
            await server.drain(drain_seconds, _PREFILL_LINGER_SECONDS if identity.pool == "prefill" else 0)
            watch.cancel()
        await vllm.close()

    async def follow(catalog: Catalog | None) -> None:
        stop = termination()
        server = Follower(sidecars[0], catalog, adapters, keys)
        async with listening(server.app(), None, protocol.SIDECAR_PORT):
            await stop.wait()
            await server.drain(drain_seconds)
        await server.close()

    with _causes(), ExitStack() as stack:
        if (shared / "entry").is_symlink():
            stack.enter_context(held((shared / "entry").readlink()))
        uvloop.run((follow if rank else lead)(Catalog.from_env()))


if __name__ == "__main__":
    main()
