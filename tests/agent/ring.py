"""A stand-in for a training script that needs no torch: ranks meet at MASTER_ADDR and count steps in lockstep.

With `library` it uses the link as the real library does. It logs to stdout, ends once the file `finish` is in the
folder RING_DIR or RING_STEPS are done, and misbehaves as a file `rank-N` there says: `exit CODE TEXT`, `hang`, `deaf`
or `slow`. A file that is obeyed is removed, unless it says `slow`.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ.get("RING_DIR", "."))
STEPS = int(os.environ.get("RING_STEPS", 10**9))
CHANGE, STOP, FINISH = 1, 2, 3


class Group:
    def __init__(self, rank, size, host, port, listener=None):
        self.rank, self.peers, self.listener = rank, [], listener
        self.size, self.address = size, (host, port)

    def form(self):
        if self.rank == 0:
            self.listener = self.listener or socket.create_server(("", self.address[1]))
            while len(self.peers) < self.size - 1:
                self.peers.append(self.listener.accept()[0])
        while not self.peers and self.rank:
            try:
                self.peers.append(socket.create_connection(self.address))
            except ConnectionRefusedError:
                if self.listener:
                    raise
                time.sleep(0.02)

    def maximum(self, value):
        if self.rank:
            self.peers[0].sendall(value.to_bytes(4, "big"))
            return self._receive(self.peers[0])
        value = max([value, *map(self._receive, self.peers)])
        for peer in self.peers:
            peer.sendall(value.to_bytes(4, "big"))
        return value

    def _receive(self, peer):
        data = peer.recv(4, socket.MSG_WAITALL)
        if len(data) < 4:
            raise ConnectionError("Connection closed by peer")
        return int.from_bytes(data, "big")

    def abort(self):
        for each in filter(None, [*self.peers, self.listener]):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def work(rank, link=None):
    started = time.monotonic()
    time.sleep(0.02)
    order = FOLDER / f"rank-{rank}"
    try:
        verb, *rest = order.read_text().split(maxsplit=2)
    except (FileNotFoundError, ValueError):
        return time.monotonic() - started
    if verb == "slow":
        time.sleep(0.1)
    else:
        order.unlink()
        if verb == "exit":
            print(rest[1], file=sys.stderr)
            sys.exit(int(rest[0]))
        if verb == "deaf":
            link.phase = "wait"
        time.sleep(3600)
    return time.monotonic() - started


def say(text):
    sys.stdout.write(f"{text}\n")


def finished(step):
    return step >= STEPS or (FOLDER / "finish").exists()


def unchanged():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    signal.signal(signal.SIGTERM, lambda *_: (say("saved on SIGTERM"), sys.exit(0)))
    group = Group(rank, size, *address)
    group.form()
    say(f"generation {os.environ['OARLOCK_GENERATION']} rank {rank} of {size} at {address[0]}:{address[1]}")
    step = 0
    while not group.maximum(finished(step)):
        work(rank)
        step += 1


def on_library():
    from oarlock_workers.agent.link import Link

    group, step = None, 0
    link = Link.connect(lambda: group and group.abort(), saves=True)
    while (FOLDER / "cold").exists():
        time.sleep(0.02)
    while True:
        listener = socket.create_server(("", 0))
        generation = link.join(listener.getsockname()[1])
        group = Group(generation.rank, generation.size, generation.store_host, generation.store_port, listener)
        try:
            if link.notice == "abort":
                continue
            group.form()
            step = group.maximum(step)
            say(f"generation {generation.number} rank {generation.rank} of {generation.world_size} step {step}")
            if step < generation.trained_steps:
                say("state lost")
            if generation.leaving:
                continue
            # Peers are accepted in any order, so each says whether it stays.
            if generation.rank:
                group.peers[0].sendall(b"\0\0\0\1")
            else:
                group.peers = [peer for peer in group.peers if peer.recv(4, socket.MSG_WAITALL)]
            verdict = 0
            while not verdict:
                started = time.monotonic()
                link.phase = "compute"
                busy = work(generation.rank, link)
                link.phase = "wait"
                verdict = group.maximum(
                    FINISH * finished(step + 1) or {"change": CHANGE, "stop": STOP}.get(link.notice, 0)
                )
                step += 1
                link.stepped(step, seconds=time.monotonic() - started, busy=busy, samples=8, loss=1 / step)
            if verdict == FINISH:
                say(f"finished at step {step}")
                return link.close()
            if verdict == STOP:
                say(f"saved step {step}")
                link.saved(step)
        except OSError as error:
            link.failed(str(error))
        finally:
            for each in [*group.peers, listener]:
                each.close()
            group = None


if __name__ == "__main__":
    on_library() if "library" in sys.argv else unchanged()
