"""The first process of a worker's container."""

from __future__ import annotations

import argparse
import asyncio
import logging
import os
import sys
import tempfile
from pathlib import Path

from .command import CommandError, without_torchrun
from .environment import entry_point
from .protocol import INVALID_COMMAND, MAX_PROCESSES
from .uplink import Uplink
from .worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(prog="oarlock-agent", description=__doc__)
    parser.add_argument("coordinator", help="HOST:PORT")
    parser.add_argument("--home", type=Path, default=Path("/oarlock"), help="a writable folder that holds token/token")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--processes", type=int, help="default: what torchrun is told, else one for each GPU")
    parser.add_argument("--ray", action="store_true", help="run a Ray node, and the command on the first worker")
    split = sys.argv.index("--")
    options, argv = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    logging.basicConfig(level=logging.INFO, format="oarlock: %(message)s")
    try:
        command, processes = _plan(argv, options)
    except CommandError as error:
        print(error, file=sys.stderr)
        sys.exit(INVALID_COMMAND)
    folder = Path(tempfile.mkdtemp(dir=options.home))
    uplink = Uplink(options.coordinator, options.home / "token" / "token")

    async def run() -> None:
        code = await Worker(command, processes, folder, uplink).run()
        # Threads that copy output may hold its lock, which would stall an orderly exit.
        os._exit(code)

    asyncio.run(run())


def _plan(argv: list[str], options: argparse.Namespace) -> tuple[list[str], int]:
    if options.ray:
        return [*entry_point("ray_node", "main"), str(options.gpus), *argv], 1
    command = without_torchrun(argv)
    if command.processes and options.processes not in (None, command.processes):
        raise CommandError(
            f"torchrun is to start {command.processes} processes, but spec.processesPerWorker is {options.processes}"
        )
    processes = options.processes or command.processes or options.gpus or 1
    if processes > MAX_PROCESSES:
        raise CommandError(
            f"A worker runs at most {MAX_PROCESSES} processes, not {processes}: set spec.processesPerWorker"
        )
    return command.argv, processes
