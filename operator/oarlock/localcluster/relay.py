"""`relay.py FD HOST PORT` joins each connection on an inherited listening socket to HOST:PORT.

A socket belongs to the network namespace that made it. So the relay, started inside the cluster with a socket made
on the host's loopback, reaches both sides though no route joins them.
"""

import asyncio
import socket
import sys
from contextlib import closing

import uvloop


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 18):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


async def serve(listener: socket.socket, host: str, port: int) -> None:
    async def join(client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        try:
            server_reader, server_writer = await asyncio.open_connection(host, port)
            with closing(server_writer):
                async with asyncio.TaskGroup() as both:
                    both.create_task(copy(client_reader, server_writer))
                    both.create_task(copy(server_reader, client_writer))
        except* (OSError, RuntimeError):  # one side has gone; uvloop raises the latter on a closed transport
            pass
        finally:
            client_writer.close()

    server = await asyncio.start_server(join, sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], int(sys.argv[3])))
