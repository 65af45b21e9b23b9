"""Where agents connect. They run in tenants' pods, so what they send is checked and limited."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, Field, IPvAnyAddress, TypeAdapter

from oarlock.api.training_status import Publication
from oarlock.coordinator.job import Event, Job
from oarlock.coordinator.member import Contact
from oarlock.coordinator.session import Session, send
from oarlock_workers.agent.protocol import MAX_MESSAGE_CHARACTERS, MAX_PROCESSES, VERSION, Progress, WorkerState

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 32 * 1024
MESSAGES_A_SECOND = 50
_BURST = 8 * MAX_PROCESSES
_HELLO_SECONDS = 10
_MAX_UNREAD_BYTES = 1 << 20
_WARNING_SECONDS = 60
_MAX_WARNING_REASONS = 8

_STATE = TypeAdapter(WorkerState)
_PROGRESS = TypeAdapter(Progress)
_STEP: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, lt=2**53)])


class RefusedError(Exception):
    """The caller is not a worker of a live job, or not yet known as one. It may try again."""


# From a token to the job and the name of the worker that holds it.
Authenticate = Callable[[str], Awaitable[tuple[Session, str]]]


class _Hello(BaseModel):
    token: str
    host: IPvAnyAddress
    probe_port: Annotated[int, Field(gt=0, lt=65536)]
    processes: Annotated[int, Field(ge=1, le=MAX_PROCESSES)]


async def serve(authenticate: Authenticate, host: str, port: int) -> asyncio.Server:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                hello = await _read_hello(reader)
                session, name = await authenticate(hello.token)
                await _Conversation(session, name, writer).run(hello, reader)
            except RefusedError as error:
                send(writer, "refused", why=str(error))
            except (ValueError, KeyError, TypeError) as error:
                send(writer, "refused", why=f"a malformed or overlong message ({type(error).__name__})")
            except OSError as error:
                log.debug("lost an agent's connection: %r", error)

    return await asyncio.start_server(converse, host, port, limit=MAX_LINE_BYTES, backlog=4096)


async def _read_hello(reader: asyncio.StreamReader) -> _Hello:
    async with asyncio.timeout(_HELLO_SECONDS):
        message = orjson.loads(await reader.readline())
    if message["version"] != VERSION:
        raise RefusedError(f"the operator speaks protocol {VERSION}")
    return _Hello.model_validate(message)


class _Conversation:
    def __init__(self, session: Session, name: str, writer: asyncio.StreamWriter) -> None:
        self._session, self._name, self._writer = session, name, writer
        self._allowance, self._counted_at = float(_BURST), time.monotonic()
        self._warned: dict[str, float] = {}

    async def run(self, hello: _Hello, reader: asyncio.StreamReader) -> None:
        session, job, name = self._session, self._session.job, self._name
        if name not in job.members and name not in job.fenced:
            raise RefusedError("this pod is not yet known as a worker")
        send(self._writer, "welcome", beat=job.timing.beat, silence=job.timing.silence)
        if name in job.fenced:
            send(self._writer, "exit", code=1, grace=0, why="This worker is no longer part of the job")
            return
        if earlier := session.connections.get(name):
            earlier.transport.abort()
        session.connections[name] = self._writer
        job.connect(name, Contact(str(hello.host), hello.probe_port, hello.processes), time.time())
        try:
            while (line := await reader.readline()).endswith(b"\n") and session.connections[name] is self._writer:
                self._hear(job, orjson.loads(line))
                await self._throttle()
        finally:
            if session.connections.get(name) is self._writer:
                del session.connections[name]
                job.disconnect(name)
                session.stir()

    async def _throttle(self) -> None:
        if self._writer.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            raise ConnectionError("the agent doesn't read")
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._counted_at) * MESSAGES_A_SECOND, _BURST) - 1
        self._counted_at = now
        if self._allowance < 0:
            await asyncio.sleep(-self._allowance / MESSAGES_A_SECOND)

    def _hear(self, job: Job, message: dict[str, Any]) -> None:
        kind, now = message["type"], time.time()
        if kind == "beat":
            progress = _PROGRESS.validate_python(message) if "step" in message else None
            if progress:
                _STEP.validate_python(progress.step)
            job.hear_beat(self._name, progress, now)
            send(self._writer, "beat")
            return
        if kind == "state":
            job.hear_state(self._name, _STATE.validate_python(message), message["orders"], now)
        elif kind == "probed":
            job.hear_probe(self._name, message["worker"], bool(message["alive"]), now)
        elif kind == "confirm":
            send(self._writer, "confirmed", current=self._name in job.trainers and self._name in job.members)
        elif self._name in job.members:
            self._note(job, kind, message, now)
        self._session.stir()

    def _note(self, job: Job, kind: str, message: dict[str, Any], now: float) -> None:
        if kind == "saved":
            job.tracker.checkpoint_step = _STEP.validate_python(message["step"])
        elif kind == "published":
            job.published = Publication(revision=message["revision"][:128], step=_STEP.validate_python(message["step"]))
        elif kind == "warning":
            reason = message["reason"] if re.fullmatch("[A-Za-z]{1,64}", message["reason"]) else "Warning"
            self._warned = {each: at for each, at in self._warned.items() if now - at < _WARNING_SECONDS}
            if reason not in self._warned and len(self._warned) < _MAX_WARNING_REASONS:
                self._warned[reason] = now
                job.events.append(Event(reason, str(message["message"])[:MAX_MESSAGE_CHARACTERS], True))
