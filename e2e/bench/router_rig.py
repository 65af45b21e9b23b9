"""Starts the contenders of the router's benchmark, and talks to them."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import psutil

from oarlock.localcluster.cache import cached, digest
from oarlock_workers.router.upstream import Broken, Upstream
from tests.router.rig import KEY, until

PEER = "vllm-router==0.1.17"


def install_peer():
    """Its program, in an environment of its own. Once cached, this needs no network."""

    def build(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", PEER], check=True, stdout=sys.stderr)

    return cached("router-peer", digest(PEER, sys.version), f"Installing {PEER}", build) / "bin" / "vllm-router"


@dataclass
class Server:
    process: psutil.Process
    told: dict

    @property
    def address(self):
        return self.told["address"]

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])


@asynccontextmanager
async def _running(command, log):
    with log.open("ab") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE if command[0] == sys.executable else errors}
        child = await asyncio.create_subprocess_exec(*map(str, command), stderr=errors, **pipes)
    try:
        yield child
    except BaseException:
        print(log.read_text(errors="replace")[-3000:], file=sys.stderr)
        raise
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()


@asynccontextmanager
async def ours(role, folder, **arguments):
    """A server of `router_servers`. What it prints as it ends is added to `told`."""
    command = [sys.executable, "-m", "e2e.bench.router_servers", role, folder, json.dumps(arguments)]
    async with _running(command, folder / f"{role}.log") as child:
        server = Server(psutil.Process(child.pid), json.loads(await child.stdout.readline()))
        yield server
        child.stdin.write(b"\n")
        server.told |= json.loads(await child.stdout.readline() or "{}")


@asynccontextmanager
async def peer(folder, engines, flags):
    with socket.create_server(("127.0.0.1", 0)) as api, socket.create_server(("127.0.0.1", 0)) as metrics:
        port, metrics_port = api.getsockname()[1], metrics.getsockname()[1]
    command = [install_peer(), "--host", "127.0.0.1", "--port", port, "--prometheus-port", metrics_port, *flags]
    command += ["--log-level", "error", "--worker-urls", *(f"http://{engine}" for engine in engines)]
    async with _running(command, folder / "peer.log") as child:

        async def up():
            with suppress(Broken), await Upstream(f"127.0.0.1:{port}").request("GET", "/readiness", _CLOSE) as reply:
                return reply.status == 200

        await until(up)
        yield Server(psutil.Process(child.pid), {"address": f"127.0.0.1:{port}"})


_CLOSE = {"Connection": "close"}


def headers(key=KEY):
    return {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}


def quantile(values, share):
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]
