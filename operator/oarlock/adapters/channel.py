"""A command in a pod, as `kubectl exec` runs one, that carries a catalog's tunnel."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp

from oarlock.kube.client import ApiError
from oarlock.kube.connection import Connection
from oarlock.kube.kinds import POD
from oarlock_workers.adapters.tunnel import KEEP_ALIVE_SECONDS, PING, Tunnel

_COMMAND = ("python", "-m", "oarlock_workers.adapters", "tunnel")
_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_OPEN_SECONDS = 60


@contextlib.asynccontextmanager
async def tunnel_to(
    connection: Connection, namespace: str, pod: str, container: str, uri: str
) -> AsyncIterator[Tunnel]:
    """The tunnel's calls block, so they must be made from other threads than this loop's."""
    query = [("container", container), *(("command", part) for part in _COMMAND)]
    query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
    url, loop = connection.server + POD.path(namespace, pod, "exec"), asyncio.get_running_loop()
    async with connection.session() as session:
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                socket = await session.ws_connect(
                    url,
                    params=query,
                    protocols=_PROTOCOLS,
                    max_msg_size=0,
                    heartbeat=3 * KEEP_ALIVE_SECONDS,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                )
        except aiohttp.WSServerHandshakeError as error:
            why = "you need the verbs get and create on pods/exec" if error.status == 403 else f"status {error.status}"
            raise ApiError(error.status, f"can't run a command in the pod {pod} in {namespace}: {why}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"no answer from the API server at {connection.server}: {error}") from None

        # Every caller waits for its reply, which bounds this queue.
        outbox: asyncio.Queue[bytes] = asyncio.Queue()

        def send(data: bytes) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended, and the tunnel has told the caller.
                loop.call_soon_threadsafe(outbox.put_nowait, data)

        tunnel = Tunnel(uri, send)
        tasks = [asyncio.create_task(_read(socket, tunnel)), asyncio.create_task(_write(socket, outbox))]
        try:
            await asyncio.to_thread(tunnel.greet)
            yield tunnel
        finally:
            tunnel.closed("it was closed")
            for task in tasks:
                task.cancel()
            await socket.close()


async def _write(socket: aiohttp.ClientWebSocketResponse, outbox: asyncio.Queue[bytes]) -> None:
    with contextlib.suppress(aiohttp.ClientError, ConnectionError):  # The reader finds out why.
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    data = await outbox.get()
            except TimeoutError:
                data = PING
            await socket.send_bytes(_STDIN + data)


async def _read(socket: aiohttp.ClientWebSocketResponse, tunnel: Tunnel) -> None:
    complaints = b""
    try:
        async for message in socket:
            if message.type is not aiohttp.WSMsgType.BINARY:
                continue
            if message.data[:1] == _STDOUT:
                tunnel.received(message.data[1:])
            elif message.data[:1] == _STDERR:
                complaints = (complaints + message.data[1:])[-2000:]
    finally:
        last_line = complaints.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
        tunnel.closed(last_line or "the command in the pod has ended")
