"""A training process's line to its agent.

Reports only touch memory, and a thread sends them twice a second, so a step pays next to nothing for them. Notices
arrive on that thread too, so that an abort reaches a process whose main thread is stuck in a collective.
"""

from __future__ import annotations

import json
import math
import os
import queue
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from .protocol import MAX_MESSAGE_CHARACTERS, SOCKET_VARIABLE, VERSION, Generation, Message, Notice, Phase, encode

REPORT_SECONDS = 0.5


class Link:
    """`notice` is the gravest notice for the present generation. It may reach only some ranks, or reach them in
    different steps, so ranks must agree among themselves on the step at which they act on CHANGE and STOP.
    """

    def __init__(self, path: str, on_abort: Callable[[], None], *, saves: bool) -> None:
        self.notice: Notice | None = None
        self.phase = Phase.START
        self._on_abort = on_abort
        self._generations: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        self._step = 0
        self._just_joined = False
        self._loss: float | None = None
        self._totals = (0, 0.0, 0.0, 0)  # steps, seconds, busy seconds, samples
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._asking = threading.Lock()
        self._sending = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._send("hello", version=VERSION, local_rank=int(os.environ["LOCAL_RANK"]), saves=saves)
        threading.Thread(target=self._listen, name="oarlock-notices", daemon=True).start()
        threading.Thread(target=self._keep_reporting, name="oarlock-reports", daemon=True).start()

    @classmethod
    def connect(cls, on_abort: Callable[[], None], *, saves: bool) -> Link | None:
        """Returns None outside a TrainingJob. `on_abort` runs on another thread, and has returned before the next
        generation is handed out. `saves` promises a checkpoint on STOP, which lets the scheduler pause the job.
        """
        path = os.environ.get(SOCKET_VARIABLE)
        return cls(path, on_abort, saves=saves) if path else None

    def join(self, store_port: int) -> Generation:
        """Leaves the present generation, if any, and waits for the next. A process that isn't needed again is ended.

        `store_port` is where this process already listens with an unused store, in case it becomes rank 0. The others
        keep stepping until a newcomer calls this, so it should warm up first.
        """
        self.phase = Phase.START
        self._just_joined = True
        self._report()
        self._send("join", store_port=store_port)
        return self._generations.get()

    def failed(self, error: str) -> None:
        """Reports a failed collective, which aborts the generation on every rank. Call `join` next."""
        self._send("failed", error=error[:MAX_MESSAGE_CHARACTERS])

    def warn(self, reason: str, message: str) -> None:
        """Shows trouble that doesn't stop training, such as a full disk, as an event on the job."""
        self._send("warning", reason=reason, message=message[:MAX_MESSAGE_CHARACTERS])

    def fatal(self, reason: str, message: str) -> None:
        """Fails the job with no restart, for what would only fail again. Exit with an error next."""
        self._send("fatal", reason=reason, message=message[:MAX_MESSAGE_CHARACTERS])

    def saved(self, step: int) -> None:
        self._send("saved", step=step)

    def published(self, revision: str, step: int) -> None:
        self._send("published", revision=revision, step=step)

    def is_current(self, timeout: float) -> bool | None:
        """Asks the operator whether this worker is still a member. None means no answer: it may be down."""
        with self._asking:
            self._answers = queue.SimpleQueue()
            self._send("confirm")
            try:
                return self._answers.get(timeout=timeout)
            except queue.Empty:
                return None

    def stepped(self, step: int, *, seconds: float, busy: float, samples: int, loss: float | None = None) -> None:
        """Reports that `step` steps are committed. The last took `seconds`, of which this rank spent `busy` on its own
        work rather than waiting for others, and it had `samples` over all ranks.
        """
        steps, total_seconds, total_busy, total_samples = self._totals
        self._totals = (steps + 1, total_seconds + seconds, total_busy + busy, total_samples + samples)
        self._step = step
        if loss is not None:
            self._loss = loss if math.isfinite(loss) else None
        if self._just_joined:
            self._just_joined = False
            self._report()

    def close(self) -> None:
        """Sends the last figures. Call it when training has ended."""
        self.phase = Phase.PAUSE
        self._report()

    def _report(self) -> None:
        self._send("progress", step=self._step, phase=self.phase, loss=self._loss, totals=self._totals)

    def _keep_reporting(self) -> None:
        while True:
            time.sleep(REPORT_SECONDS)
            self._report()

    def _send(self, kind: str, **fields: Any) -> None:
        with self._sending:
            self._socket.sendall(encode(kind, **fields))

    def _listen(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                self._receive(json.loads(line))
        except Exception:
            traceback.print_exc()
        # Without its agent nothing could fence this process.
        os._exit(1)

    def _receive(self, message: Message) -> None:
        kind = message.pop("type")
        if kind == "generation":
            self.notice = None
            self._generations.put(Generation(**{**message, "nodes": tuple(message["nodes"])}))
        elif kind == "confirmed":
            self._answers.put(message["current"])
        else:
            self.notice = Notice(message["notice"])
            if self.notice is Notice.ABORT:
                self._on_abort()
