"""A catalog's storage over one byte stream, such as the standard input and output of a command in a pod.

The far end only reads and writes objects, and listens on no port. All of the catalog's logic runs at the near end, so
it is the same as with direct access. Calls are numbered, and many can be under way at once.
"""

from __future__ import annotations

import itertools
import json
import os
import struct
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from select import select
from typing import Any, BinaryIO

from oarlock_workers.storage import Found, Location, ObjectNotFound, StorageError, save

VERSION = 1
KEEP_ALIVE_SECONDS = 20
"""An idle near end sends `PING` this often. The far end exits when it has heard nothing for much longer."""
_CHUNK_BYTES = 1 << 20
_PAGE = 1000
_THREADS = 32
_OPEN_WALKS = 256
_LENGTHS = struct.Struct("!II")

Message = tuple[dict[str, Any], bytes]


def _frame(head: dict[str, Any], data: bytes = b"") -> bytes:
    encoded = json.dumps(head).encode()
    return _LENGTHS.pack(len(encoded), len(data)) + encoded + data


PING = _frame({})


class _Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            head_size, data_size = _LENGTHS.unpack_from(buffer)
            middle = _LENGTHS.size + head_size
            if len(buffer) < middle + data_size:
                return
            message = json.loads(buffer[_LENGTHS.size : middle]), bytes(buffer[middle : middle + data_size])
            del buffer[: middle + data_size]
            yield message


class Tunnel:
    """The near end. Whoever carries the bytes passes `send`, and calls `received` and at last `closed`."""

    def __init__(self, uri: str, send: Callable[[bytes], None]) -> None:
        self.uri, self._send = uri, send
        self._frames = _Frames()
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Message]] = {}
        self._lock = threading.Lock()
        self._closed: str | None = None

    def greet(self) -> None:
        if self._call("version")[0] != VERSION:
            raise StorageError("the cluster runs another version of Oarlock: install the same one here")

    def received(self, data: bytes) -> None:
        for head, body in self._frames.feed(data):
            with self._lock:
                reply = self._waiting.pop(head["number"], None)
            if reply:
                reply.set_result((head, body))

    def closed(self, cause: str) -> None:
        with self._lock:
            self._closed = self._closed or f"lost the connection to {self.uri}: {cause}"
            waiting, self._waiting = self._waiting, {}
        for reply in waiting.values():
            reply.set_exception(StorageError(self._closed))

    def read(self, key: str) -> bytes:
        return self._call("read", key)[1]

    def download(self, key: str, target: Path) -> None:
        size = self._call("size", key)[0]
        spans = ((start, min(start + _CHUNK_BYTES, size)) for start in range(0, size, _CHUNK_BYTES))
        save((self._call("read", key, *span)[1] for span in spans), target)

    def write(self, key: str, data: bytes | Path) -> None:
        if isinstance(data, bytes) or data.stat().st_size <= _CHUNK_BYTES:
            self._call("write", key, data=data if isinstance(data, bytes) else data.read_bytes())
            return
        spool, sent = next(self._numbers), []
        with data.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                sent.append(self._begin("spool", spool, file.tell() - len(chunk), data=chunk))
                if len(sent) > 4:
                    self._end(sent.pop(0))
        for reply in sent:
            self._end(reply)
        self._call("write_spool", key, spool)

    def create(self, key: str, data: bytes) -> bool:
        return bool(self._call("create", key, data=data)[0])

    def delete(self, key: str) -> None:
        self._call("delete", key)

    def delete_folder(self, folder: str) -> None:
        self._call("delete_folder", folder)

    def drop_if_empty(self, folder: str) -> None:
        self._call("drop_if_empty", folder)

    def walk(self, folder: str) -> Iterator[Found]:
        cursor = next(self._numbers)
        for page_number in itertools.count():
            page = self._call("walk", folder, cursor, page_number)[0]
            yield from (Found(key, size, datetime.fromtimestamp(at, UTC), tag) for key, size, at, tag in page)
            if len(page) < _PAGE:
                return

    def _call(self, operation: str, *arguments: object, data: bytes = b"") -> tuple[Any, bytes]:
        return self._end(self._begin(operation, *arguments, data=data))

    def _begin(self, operation: str, *arguments: object, data: bytes) -> Future[Message]:
        number, reply = next(self._numbers), Future[Message]()
        with self._lock:
            if self._closed:
                raise StorageError(self._closed)
            self._waiting[number] = reply
        self._send(_frame({"number": number, "operation": operation, "arguments": arguments}, data))
        return reply

    def _end(self, reply: Future[Message]) -> tuple[Any, bytes]:
        head, body = reply.result()
        if "error" in head:
            raise (ObjectNotFound if head["missing"] else StorageError)(head["error"])
        return head.get("result"), body


class _FarEnd:
    def __init__(self, location: Location, spools: Callable[[], Path]) -> None:
        self._location, self._spools = location, spools
        self._walks: OrderedDict[int, Iterator[Found]] = OrderedDict()

    def do(self, operation: str, arguments: list[Any], data: bytes) -> Any:
        location = self._location
        match operation, arguments:
            case "version", _:
                return VERSION
            case (("read" | "size" | "delete" | "delete_folder" | "drop_if_empty"), _):
                return getattr(location, operation)(*arguments)
            case (("write" | "create"), [key]):
                return getattr(location, operation)(key, data)
            case "spool", [int(spool), offset]:
                (path := self._spools() / str(spool)).touch()
                with path.open("r+b") as file:
                    file.seek(offset)
                    return file.write(data)
            case "write_spool", [key, int(spool)]:
                try:
                    return location.write(key, self._spools() / str(spool))
                finally:
                    (self._spools() / str(spool)).unlink()
            case "walk", [folder, cursor, page_number]:
                return self._page(folder, cursor, page_number)
        raise StorageError(f"unknown operation {operation}")

    def _page(self, folder: str, cursor: int, page_number: int) -> list[tuple[str, int, float, str]]:
        walk = self._walks.pop(cursor) if page_number else self._location.walk(folder)
        page = [
            (each.key, each.size, each.modified.timestamp(), each.version) for each in itertools.islice(walk, _PAGE)
        ]
        if len(page) == _PAGE:
            self._walks[cursor] = walk
            if len(self._walks) > _OPEN_WALKS:  # The near end doesn't say when it has seen enough.
                self._walks.popitem(last=False)
        return page


def serve_tunnel(location: Location, source: BinaryIO, sink: BinaryIO, on_activity: Callable[[], None]) -> None:
    """The far end. Returns when `source` ends or falls silent."""
    frames, writing = _Frames(), threading.Lock()

    def answer(head: dict[str, Any], data: bytes) -> None:
        reply, body = {"number": head["number"]}, b""
        try:
            result = far_end.do(head["operation"], head["arguments"], data)
            reply["result"], body = (None, result) if isinstance(result, bytes) else (result, b"")
        except Exception as error:  # Whatever it is, the caller must not be left waiting.
            reply |= {"error": str(error), "missing": isinstance(error, ObjectNotFound)}
        with writing:
            sink.write(_frame(reply, body))
            sink.flush()

    def spools() -> Path:
        """Made on first use: a router's pod has nowhere to write, and takes no uploads."""
        with writing:
            if not scratch:
                scratch.append(stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-tunnel-")))
        return Path(scratch[0])

    far_end, scratch, noted_at = _FarEnd(location, spools), list[str](), -float(KEEP_ALIVE_SECONDS)
    with ExitStack() as stack, ThreadPoolExecutor(_THREADS) as pool:
        while select([source], [], [], 6 * KEEP_ALIVE_SECONDS)[0] and (data := os.read(source.fileno(), _CHUNK_BYTES)):
            if time.monotonic() - noted_at >= 1:
                noted_at = time.monotonic()
                on_activity()
            for head, body in frames.feed(data):
                if head:
                    pool.submit(answer, head, body)
