"""Where generations come from: the job's agent, or else torchrun's environment, or else this process alone."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cache

from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from oarlock_workers.agent.link import Link
from oarlock_workers.agent.protocol import Generation, Notice

log = logging.getLogger("oarlock.training")

_STORE_CONNECT_TIMEOUT = timedelta(seconds=5)  # The store listens already, so a refusal means that its host is gone.


class Membership:
    """Without an agent there is one generation, and SIGTERM stands for the notice to save and stop."""

    def __init__(self, *, saves: bool) -> None:
        self.on_abort: Callable[[], None] = lambda: None
        self.link = Link.connect(lambda: self.on_abort(), saves=saves)
        self._terminated = False
        self._spare: TCPStore | None = None
        self._hosted: TCPStore | None = None
        self._joins = 0

    @property
    def notice(self) -> Notice | None:
        if self.link:
            return self.link.notice
        return Notice.STOP if self._terminated else None

    def stop_on_sigterm(self) -> Callable[[], object]:
        """Returns the call that undoes this."""
        if self.link or threading.current_thread() is not threading.main_thread():
            return lambda: None
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        return lambda: signal.signal(signal.SIGTERM, previous)

    def join(self) -> Generation:
        self._joins += 1
        if self.link is None:
            return _from_environment()
        if self._spare is None and int(os.environ["LOCAL_RANK"]) == 0:
            self._spare = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        generation = self.link.join(self._spare.port if self._spare else 0)
        self._hosted = None
        if generation.rank == 0:
            self._hosted, self._spare = self._spare, None
        return generation

    def connect(self, generation: Generation, timeout: timedelta) -> Store:
        if self.link:
            store = TCPStore(generation.store_host, generation.store_port, timeout=_STORE_CONNECT_TIMEOUT)
            store.set_timeout(timeout)
            return store
        if generation.size == 1:
            return HashStore()
        shared, _, _ = next(rendezvous("env://", timeout=timeout))
        # torchrun keeps one store across restarts, which would serve the addresses of dead processes.
        return PrefixStore(f"oarlock/{generation.number}/{self._joins}", shared)

    def warn(self, reason: str, message: str) -> None:
        log.warning(message)
        if self.link:
            self.link.warn(reason, message)


@cache
def membership(*, saves: bool) -> Membership:
    """A process has one line to its agent, which a recipe needs before it has a run."""
    return Membership(saves=saves)


def _from_environment() -> Generation:
    size = int(os.environ.get("WORLD_SIZE", "1"))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return Generation(
        number=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")),
        rank=int(os.environ.get("RANK", "0")),
        world_size=size,
        size=size,
        local_rank=int(os.environ.get("LOCAL_RANK", "0")),
        local_world_size=per_node,
        nodes=tuple(rank // per_node for rank in range(size)),
        store_host="",
        store_port=0,
        trained_steps=0,
    )
