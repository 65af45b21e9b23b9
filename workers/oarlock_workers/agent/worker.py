"""Runs a worker's ranks as the coordinator orders, and tells it their state. It decides nothing about membership."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from . import process
from .command import misuse_of_launcher
from .environment import bind_any_port, install_torchrun, rank_environment
from .protocol import VERSION, Failure, Message, Notice, Trouble, WorkerState
from .rank import Rank, summarize
from .uplink import Uplink

log = logging.getLogger("oarlock")

_TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL


class Worker:
    def __init__(self, command: Sequence[str], processes: int, folder: Path, uplink: Uplink) -> None:
        self._command, self._processes, self._folder, self._uplink = command, processes, folder, uplink
        self._ranks: dict[int, Rank] = {}
        self._finished = 0
        self._generation = self._workers = 0
        self._failure: Failure | None = None
        self._failures = 0
        self._library = self._saves = self._terminating = False
        self._port = bind_any_port()
        self._oom_kills = process.oom_kills()
        self._exit_code: int | None = None
        self._ended = asyncio.Event()

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        loop.add_signal_handler(signal.SIGTERM, self._terminate)
        install_torchrun(self._folder)
        await asyncio.start_unix_server(self._serve_link, self._folder / "link")
        tasks = [
            asyncio.ensure_future(work)
            for work in (self._uplink.run(self._processes, self._obey, self._report), self._watch(), self._ended.wait())
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for rank in self._ranks.values():
            rank.process.signal(signal.SIGKILL)
        done.pop().result()
        return self._exit_code or 0

    def _report(self) -> None:
        ranks = self._ranks.values()
        first = self._ranks.get(0)
        offered = first.store_port if first else None
        state = WorkerState(
            generation=self._generation,
            alive=len(ranks),
            joined=sum(rank.store_port is not None for rank in ranks),
            stepping=sum(rank.stepping for rank in ranks),
            finished=self._finished,
            port=offered or self._port.getsockname()[1],
            library=self._library,
            saves=self._saves,
            terminating=self._terminating,
            failure=self._failure,
        )
        self._uplink.send("state", orders=self._uplink.orders, **asdict(state))

    def _beat(self, *, durable: bool = False) -> None:
        stepping = [rank for rank in self._ranks.values() if rank.stepping]
        self._uplink.send("beat", durable=durable, **(asdict(summarize(stepping)) if stepping else {}))

    def _obey(self, order: Message) -> None:
        kind = order.pop("type")
        if kind == "launch":
            self._launch(order)
        elif kind == "generation":
            self._enter(order)
        elif kind == "notice":
            self._notify(Notice(order["notice"]))
        elif kind == "stop":
            self._dismiss(self._select(order["which"]), order["grace"])
        elif kind == "exit":
            log.info(order["why"])
            self._exit(order["code"], order["grace"])
        elif kind == "confirmed":
            for rank in self._ranks.values():
                rank.send("confirmed", current=order["current"])

    def _select(self, which: str | int) -> list[Rank]:
        ranks = self._ranks.values()
        return [rank for rank in ranks if which in ("all", rank.local_rank) or (which == "stepping" and rank.stepping)]

    def _launch(self, order: Message) -> None:
        self._generation = order["generation"] or self._generation
        self._finished, self._failure, self._workers = 0, None, order["workers"]
        held, self._port = self._port, bind_any_port()
        held.close()
        if order["generation"]:
            log.info("Generation %(generation)d: starting as worker %(worker)d of %(workers)d", order)
        else:
            log.info("Starting processes to join the running job")
        for local_rank in sorted(set(range(self._processes)) - self._ranks.keys()):
            environment = rank_environment(order, local_rank, self._processes, self._folder)
            prefix = f"[{local_rank}] " if self._processes > 1 else ""
            try:
                self._ranks[local_rank] = Rank(local_rank, process.Process(self._command, environment, prefix))
            except OSError as error:
                message = f"Cannot run {self._command[0]!r}: {error.strerror}"
                self._fail(Failure(Trouble.FATAL, local_rank, message, reason="InvalidCommand"))
                return

    def _enter(self, order: Message) -> None:
        self._generation = order["number"]
        worker, workers, nodes = order.pop("worker"), order.pop("workers"), order.pop("nodes")
        log.info(
            "Generation %d: %s", self._generation, f"worker {worker} of {workers}" if worker < workers else "leaving"
        )
        if self._failure and self._failure.trouble is Trouble.COLLECTIVE:
            self._failure = None
        size = self._processes
        by_rank = [node for node in nodes for _ in range(size)]
        for local_rank, rank in self._ranks.items():
            rank.store_port, rank.stepping = None, True
            rank.send(
                "generation",
                rank=worker * size + local_rank,
                world_size=workers * size,
                size=len(by_rank),
                local_rank=local_rank,
                local_world_size=size,
                nodes=by_rank,
                **order,
            )

    def _notify(self, notice: Notice) -> None:
        for rank in self._ranks.values():
            if rank.stepping:
                rank.send("notice", notice=notice)

    def _dismiss(self, ranks: Sequence[Rank], grace: float) -> None:
        for rank in ranks:
            if not rank.dismissed:
                rank.dismissed = True
                rank.process.signal(signal.SIGTERM)
            # A process that waits in `join` has nothing left to save.
            asyncio.get_running_loop().call_later(grace if rank.store_port is None else 0, self._kill, rank)

    def _kill(self, rank: Rank) -> None:
        if self._ranks.get(rank.local_rank) is rank:
            rank.process.signal(signal.SIGKILL)

    def _exit(self, code: int, grace: float) -> None:
        self._exit_code = code
        self._dismiss(list(self._ranks.values()), grace)
        if not self._ranks:
            self._ended.set()

    def _terminate(self) -> None:
        log.info("The pod is being deleted")
        self._terminating = True
        self._report()
        self._leave_unaided()

    def _leave_unaided(self) -> None:
        """A connected worker on the library waits to hand its state over. Otherwise the kubelet sets the deadline."""
        if self._library and self._uplink.connected:
            return
        if any(rank.stepping for rank in self._ranks.values()):
            self._notify(Notice.STOP)
        elif self._exit_code is None:
            self._exit(_TERMINATED, grace=86400)

    def _fail(self, failure: Failure) -> None:
        """Keeps the first failure, since the others follow from it. One that is itself a consequence gives way."""
        if self._failure and (failure.second_hand or not self._failure.second_hand):
            return
        self._failures += 1
        self._failure = replace(failure, serial=self._failures)

    def _reap(self) -> None:
        for pid, code in process.reap():
            rank = next((rank for rank in self._ranks.values() if rank.process.pid == pid), None)
            if rank:
                rank.process.ended(code)
                rank.burial = asyncio.ensure_future(self._bury(rank, code))

    async def _bury(self, rank: Rank, code: int) -> None:
        if rank.listener:
            await asyncio.wait([rank.listener], timeout=0.5)  # for its last words
        lines = rank.process.last_lines()
        if rank.stepping and code == 0:
            self._beat(durable=True)
        del self._ranks[rank.local_rank]
        if rank.verdict:
            self._fail(rank.verdict)
        elif not rank.dismissed and code == 0:
            self._finished += 1
        elif not rank.dismissed:
            before, self._oom_kills = self._oom_kills, process.oom_kills()
            trouble = Trouble.OUT_OF_MEMORY if code == _KILLED and self._oom_kills > before else Trouble.EXIT
            log.info("Local rank %d exited with code %d", rank.local_rank, code)
            self._fail(Failure(trouble, rank.local_rank, lines, code))
        self._report()
        if not self._ranks:
            process.kill_orphans()
            if self._exit_code is not None:
                self._ended.set()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._uplink.beat_seconds)
            self._beat()
            for rank in self._ranks.values():
                rank.verdict = rank.verdict or self._inspect(rank)
                if rank.verdict:
                    rank.process.signal(signal.SIGKILL)
            if self._terminating:
                self._leave_unaided()

    def _inspect(self, rank: Rank) -> Failure | None:
        family = list(rank.process.family())
        if not any(map(process.is_stopped, family)):
            rank.stopped_since = None
        elif rank.stopped_since is None:
            rank.stopped_since = time.monotonic()
        elif time.monotonic() - rank.stopped_since > self._uplink.silence_seconds:
            return Failure(Trouble.STOPPED, rank.local_rank, "The process was stopped by a signal and not continued")
        for pid in family:
            if misuse := misuse_of_launcher(process.command_line(pid), self._processes, self._workers):
                return Failure(Trouble.FATAL, rank.local_rank, misuse, reason="InvalidCommand")
        return None

    async def _serve_link(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            hello = json.loads(await reader.readline() or "{}")
            rank = self._ranks.get(hello.get("local_rank"))
            if rank is None:
                return
            rank.link, rank.listener = writer, asyncio.current_task()
            if hello["version"] != VERSION:
                message = f"The image's oarlock speaks protocol {hello['version']}, and the operator {VERSION}"
                self._hear(rank, {"type": "fatal", "reason": "IncompatibleLibrary", "message": message})
            self._library, self._saves = True, hello["saves"]
            self._report()
            async for line in reader:
                if line.endswith(b"\n") and self._ranks.get(rank.local_rank) is rank:
                    self._hear(rank, json.loads(line))

    def _hear(self, rank: Rank, message: Message) -> None:
        kind = message.pop("type")
        if kind == "progress":
            first = rank.step == 0
            rank.record(message)
            if first and rank.step:
                self._beat()
            return
        if kind == "join":
            if rank.stepping:
                self._beat()
            rank.store_port, rank.stepping = message["store_port"], False
        elif kind == "failed":
            self._fail(Failure(Trouble.COLLECTIVE, rank.local_rank, message["error"]))
        elif kind == "fatal":
            self._fail(Failure(Trouble.FATAL, rank.local_rank, message["message"], reason=message["reason"]))
        else:
            self._uplink.send(kind, durable=kind != "confirm", **message)
            return
        self._report()
