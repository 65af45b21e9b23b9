"""What a rank is doing, and for how long it does its own work: the evidence by which hung and slow ranks are named.

Under FSDP every rank's forward pass takes as long as the slowest's, so the waits for shards are taken out of it.
"""

import time
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from oarlock_workers.agent.link import Link
from oarlock_workers.agent.protocol import Phase


class Activity:
    """For one generation. Its first step, and all that follows a commit, may take any time."""

    def __init__(self, link: Link | None, model: nn.Module, device: torch.device) -> None:
        self._link = link
        self._on_gpu = device.type == "cuda"
        self._warm = False
        self._marks: list[Any] = []  # the starts and ends of own work, in turn
        self._interrupted = False
        self._hooks = []
        before, after = torch.compiler.disable(self._before_gather), torch.compiler.disable(self._after_gather)
        for unit in model.modules():
            if link and isinstance(unit, FSDPModule):
                self._hooks.append(unit.register_forward_pre_hook(before, prepend=True))
                self._hooks.append(unit.register_forward_pre_hook(after))

    def compute(self) -> None:
        self._turn(Phase.COMPUTE)

    def wait(self) -> None:
        self._turn(Phase.WAIT)

    def committed(self) -> float:
        """The seconds of own work since the last commit."""
        self._warm = True
        self._turn(Phase.PAUSE)
        marks, self._marks = self._marks, []
        spans = list(zip(marks[::2], marks[1::2], strict=True))
        if self._on_gpu:
            return float(sum(start.elapsed_time(end) for start, end in spans)) / 1000
        return float(sum(end - start for start, end in spans))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def _computing(self) -> bool:
        return len(self._marks) % 2 == 1

    def _turn(self, phase: Phase) -> None:
        if self._link is None:
            return
        if self._warm:
            self._link.phase = phase
        if self._computing != (phase is Phase.COMPUTE):
            self._marks.append(self._gpu_mark() if self._on_gpu else time.perf_counter())

    def _gpu_mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _before_gather(self, *_: object) -> None:
        self._interrupted = self._computing
        if self._interrupted:
            self.wait()

    def _after_gather(self, *_: object) -> None:
        if self._interrupted:
            self.compute()
