"""One generation's process groups: torch's default group among the ranks that train, and a channel among all.

State always moves over the channel, through host memory. So a reshard needs no spare GPU memory, ranks that are
leaving can hand over what they hold, and background transfers never queue behind the step's collectives.
"""

import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from oarlock_workers.agent.protocol import Generation
from oarlock_workers.training import sockets
from oarlock_workers.training.errors import Interrupted
from oarlock_workers.training.layouts import PIPELINE

# Gloo can't be woken while it waits for a peer to connect, so that wait must be short.
_CONNECT_SECONDS = 20
_MARK_TAG, _RECEIPT_TAG = 2**30, 2**30 + 1


class Channel:
    """Bytes and CPU tensors among all the ranks of a generation."""

    def __init__(self, backend: Any, timeout: timedelta) -> None:
        backend._set_default_timeout(timeout)
        self._backend, self._timeout = backend, timeout
        self._receipts: dict[int, Any] = {}
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    def gather_numbers(self, number: int) -> list[int]:
        found = [torch.empty(1, dtype=torch.int64) for _ in range(self.size)]
        self._backend.allgather([found], [torch.tensor([int(number)])]).wait()
        return [int(each) for each in found]

    def all(self, mine: bool) -> bool:
        return all(self.gather_numbers(int(mine)))

    def gather(self, message: bytes) -> list[bytes]:
        lengths = self.gather_numbers(len(message))
        found = [torch.empty(max(lengths) + 1, dtype=torch.uint8) for _ in lengths]
        self._backend.allgather([found], [as_tensor(message.ljust(max(lengths) + 1))]).wait()
        return [as_bytes(each[:length]) for each, length in zip(found, lengths, strict=True)]

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        """Sends each rank its own message, and returns those for this one."""
        sent = [len(message) for message in messages]
        lengths = torch.empty(self.size, dtype=torch.int64)
        self._backend.alltoall_base(lengths, torch.tensor(sent), [], []).wait()
        found = torch.empty(int(lengths.sum()), dtype=torch.uint8)
        self._backend.alltoall_base(found, as_tensor(b"".join(messages)), lengths.tolist(), sent).wait()
        return [as_bytes(each) for each in found.split(lengths.tolist())]

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        self._backend.broadcast(tensor, source).wait()

    def announce(self, message: bytes, source: int) -> bytes:
        """The message that `source` passed."""
        length = torch.tensor([len(message)])
        self.broadcast(length, source)
        body = as_tensor(message if self.rank == source else bytes(int(length)))
        self.broadcast(body, source)
        return as_bytes(body)

    def swap(self, outgoing: dict[int, list[torch.Tensor]], incoming: dict[int, list[torch.Tensor]]) -> None:
        """Sends and receives tensors, by the other rank, which must make the matching call.

        When a connection ends, gloo wakes those who wait for a message that has not begun, but never those whose
        message is half way. So ranks wait only for two empty ones: a mark that follows the tensors, and its receipt.
        """
        backend, peers = self._backend, sorted(outgoing.keys() | incoming.keys())

        def post(verb: Any, tag: int) -> list[Any]:
            return [verb([torch.empty(0, dtype=torch.uint8)], peer, tag) for peer in peers]

        def wait(works: list[Any]) -> None:
            for work in works:
                work.wait(self._timeout)  # Or else it keeps to the brief timeout that the channel was formed with.

        rest = [
            verb([tensor], peer, tag)
            for verb, by_peer in ((backend.recv, incoming), (backend.send, outgoing))
            for peer, tensors in by_peer.items()
            for tag, tensor in enumerate(tensors)
        ]
        receipts, marks = post(backend.recv, _RECEIPT_TAG), post(backend.recv, _MARK_TAG)
        rest += post(backend.send, _MARK_TAG)
        wait(marks)
        # A send on a connection that has just ended never wakes its waiter either, so these are only kept alive.
        self._receipts.update(zip(peers, post(backend.send, _RECEIPT_TAG), strict=True))
        wait(receipts)
        wait(rest)

    def close(self) -> None:
        self._backend, self._receipts = None, {}


def as_tensor(message: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8) if message else torch.empty(0, dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()


class Group:
    """`abort` may be called from any thread, at any time; everything else belongs to the main thread."""

    channel: Channel

    def __init__(self, generation: Generation, device: torch.device, timeout: timedelta) -> None:
        self.generation = generation
        self.mesh: DeviceMesh | None = None
        self.aborted = False
        self._device = device
        self._timeout = timeout
        self._lock = threading.Lock()
        self._other_pollers = sockets.pollers()
        self._pollers: set[int] | None = None

    def form(self, connect: Callable[[], Store], dimensions: dict[str, int] | None) -> None:
        generation = self.generation
        store = connect()
        self.check()
        # Once everyone is known to be here, a peer that doesn't connect promptly is gone.
        if store.add("arrived", 1) == generation.size:
            store.set("all arrived", "")
        store.wait(["all arrived"], self._timeout)
        brief = timedelta(seconds=_CONNECT_SECONDS + generation.size / 20)
        backend = dist.ProcessGroupGloo(PrefixStore("channel", store), generation.rank, generation.size, brief)
        self.channel = Channel(backend, self._timeout)
        self.check()
        if not generation.leaving:
            if dimensions and PIPELINE in dimensions:  # Gloo's sends and receives keep their group's first timeout.
                brief = self._timeout
            self._form_default(store, brief)
            if dimensions:
                self._form_mesh(dimensions, brief)
        self._pollers = sockets.pollers() - self._other_pollers
        self.check()

    def _form_default(self, store: Store, brief: timedelta) -> None:
        on_gpu = self._device.type == "cuda"
        excepthook = sys.excepthook
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=PrefixStore("default", store),
            rank=self.generation.rank,
            world_size=self.generation.world_size,
            timeout=self._timeout if on_gpu else brief,
            device_id=self._device if on_gpu else None,
        )
        sys.excepthook = excepthook  # torch wraps it once more each time.
        distributed_c10d._set_pg_timeout(self._timeout)

    def _form_mesh(self, dimensions: dict[str, int], brief: timedelta) -> None:
        override: Any = None
        if self._device.type == "cpu" and len(dimensions) > 1:
            override = {name: ("gloo", _gloo_options(brief)) for name in dimensions}
        self.mesh = init_device_mesh(
            self._device.type, tuple(dimensions.values()), mesh_dim_names=tuple(dimensions), backend_override=override
        )
        for group in self.mesh.get_all_groups():
            distributed_c10d._set_pg_timeout(self._timeout, group)

    def check(self) -> None:
        if self.aborted:
            raise Interrupted("the generation was aborted")

    def settle(self) -> None:
        """Waits for queued GPU work. An aborted NCCL collective ends without an error and leaves garbage behind."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self.check()

    def abort(self) -> None:
        with self._lock:
            self.aborted = True
            if self._pollers is None:
                sockets.cut_connections_to(self.generation.store_port)
            sockets.cut_watched_by(sockets.pollers() - self._other_pollers if self._pollers is None else self._pollers)
            if self._device.type == "cuda" and dist.is_initialized():
                distributed_c10d._abort_process_group()

    def close(self) -> None:
        with self._lock:
            self._pollers = set()
            if hasattr(self, "channel"):
                self.channel.close()
            if self.mesh is not None:
                # The mesh lives on in tensors and in torch's caches, and would keep the groups' threads alive.
                self.mesh._pg_registry.clear()
                self.mesh = None
            if dist.is_initialized():
                dist.destroy_process_group()
            # A default group that failed to form has taken a name, and names must agree on all ranks.
            distributed_c10d._world.group_count = 0


def _gloo_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout = timeout
    return options
