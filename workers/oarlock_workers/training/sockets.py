"""Wakes threads that are blocked in gloo or in a store's client, which offer no call for that.

Gloo's abort() leaves a collective waiting for a peer that hangs. Shutting down the group's own sockets fails it at
once. They are told from all others by being registered with the epoll instances that gloo made for this group. This is
outside torch's contract, so the agent restarts a process that doesn't come back in time.
"""

import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_WATCHED = re.compile(r"^tfd:\s+(\d+)", re.MULTILINE)


def _descriptors(kind: str) -> Iterator[int]:
    with suppress(FileNotFoundError):  # No /proc: not Linux, so not under an agent either.
        for entry in os.scandir("/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(entry.path).startswith(kind):  # noqa: PTH115
                    yield int(entry.name)


def pollers() -> set[int]:
    return set(_descriptors("anon_inode:[eventpoll]"))


def _connections(descriptors: Iterable[int]) -> Iterator[tuple[socket.socket, int]]:
    """Those that are TCP connections, with the peer's port. Working on a duplicate leaves the owner's number alone."""
    for descriptor in set(descriptors) & set(_descriptors("socket:")):  # fromfd leaks its duplicate of anything else.
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as duplicate:
            peer = duplicate.getpeername()
            if isinstance(peer, tuple):
                yield duplicate, peer[1]


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def cut_watched_by(instances: Iterable[int]) -> None:
    for instance in instances:
        with suppress(OSError):
            watched = _WATCHED.findall(Path(f"/proc/self/fdinfo/{instance}").read_text())
            for connection, _ in _connections(map(int, watched)):
                _shut_down(connection)


def cut_connections_to(port: int) -> None:
    for connection, peer_port in _connections(_descriptors("socket:")):
        if peer_port == port:
            _shut_down(connection)
