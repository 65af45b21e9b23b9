"""The agent's connection to the coordinator. Losing it changes nothing for the ranks: it is simply made again.

The coordinator can't tell a dead worker from a broken connection, so it asks other workers to knock on that worker's
probe port. The agent's own event loop answers there, which a frozen or dead agent's doesn't.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import random
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .environment import bind_any_port
from .protocol import VERSION, Message, encode

log = logging.getLogger("oarlock")

_MAX_LINE_BYTES = 1 << 20
_MAX_RETRY_SECONDS = 1.0
_CONNECT_SECONDS = 3


class Uplink:
    def __init__(self, address: str, token_file: Path) -> None:
        host, _, port = address.rpartition(":")
        self._address = host.strip("[]"), int(port)
        self._token_file = token_file
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: deque[bytes] = deque(maxlen=32)
        self._probes: set[asyncio.Future[None]] = set()
        self.orders = 0  # obeyed on this connection, so that the coordinator can skip a state that crossed one
        self.beat_seconds = 1.0
        self.silence_seconds = 10.0

    @property
    def connected(self) -> bool:
        return self._writer is not None

    def send(self, kind: str, *, durable: bool = False, **fields: Any) -> None:
        """Drops the message while there is no connection, unless it is `durable`."""
        if self._writer:
            self._writer.write(encode(kind, **fields))
        elif durable:
            self._unsent.append(encode(kind, **fields))

    async def run(self, processes: int, obey: Callable[[Message], None], report: Callable[[], None]) -> None:
        listener = bind_any_port()
        await asyncio.start_server(_answer_probe, sock=listener)
        hello = {"version": VERSION, "processes": processes, "probe_port": listener.getsockname()[1]}
        delay, complaint = 0.05, ""
        while True:
            try:
                await self._converse(hello, obey, report)
            except (OSError, ValueError, asyncio.TimeoutError) as error:
                if self._writer:
                    delay, complaint = 0.05, ""
                self._writer = None
                if repr(error) != complaint:
                    complaint = repr(error)
                    log.info("No connection to the operator at %s:%d, trying again: %s", *self._address, complaint)
            # Only one of the operator's replicas listens, so the first few tries come quickly.
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 1.4, _MAX_RETRY_SECONDS)

    async def _converse(self, hello: Message, obey: Callable[[Message], None], report: Callable[[], None]) -> None:
        connecting = asyncio.open_connection(*self._address, limit=_MAX_LINE_BYTES)
        reader, writer = await asyncio.wait_for(connecting, _CONNECT_SECONDS)
        try:
            # The kubelet renews the token, so it is read afresh.
            token = self._token_file.read_text().strip()
            writer.write(encode("hello", token=token, host=writer.get_extra_info("sockname")[0], **hello))
            while True:
                line = await asyncio.wait_for(reader.readline(), self.silence_seconds)
                if not line.endswith(b"\n"):
                    raise ConnectionError("the operator closed the connection")
                message = json.loads(line)
                if message["type"] == "refused":
                    raise ConnectionError(message["why"])
                if message["type"] == "welcome":
                    self.beat_seconds, self.silence_seconds = message["beat"], message["silence"]
                    self._writer, self.orders = writer, 0
                    while self._unsent:
                        writer.write(self._unsent.popleft())
                    report()
                elif message["type"] == "probe":
                    probe = asyncio.ensure_future(self._probe(message))
                    self._probes.add(probe)
                    probe.add_done_callback(self._probes.discard)
                elif message["type"] != "beat":
                    self.orders += message["type"] != "confirmed"
                    obey(message)
                    report()
        finally:
            writer.transport.abort()

    async def _probe(self, order: Message) -> None:
        try:
            answer = await asyncio.wait_for(_knock(order["host"], order["port"]), self.silence_seconds / 2)
        except (OSError, asyncio.TimeoutError):
            answer = False
        self.send("probed", worker=order["worker"], alive=answer)


async def _knock(host: str, port: int) -> bool:
    reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer):
        return bool(await reader.read(1))


def _answer_probe(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(b"\n")
    writer.close()
