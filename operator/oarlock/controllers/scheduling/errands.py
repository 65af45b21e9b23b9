"""Writes that the scheduling loop starts and does not wait for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine

from oarlock.controllers.gangs import Gang
from oarlock.controllers.pod import Pod
from oarlock.controllers.pods import Pods
from oarlock.kube.client import ApiError

log = logging.getLogger(__name__)


class Errands:
    def __init__(self, pods: Pods) -> None:
        self._pods = pods
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, errand: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(errand)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def insist(self, write: Callable[[], Awaitable[None]]) -> None:
        """Repeats the write until it is done or its object is gone."""

        async def attempts() -> None:
            delay = 0.25
            while True:
                try:
                    return await write()
                except ApiError as error:
                    if error.status in (404, 409, 422):
                        return None
                    log.warning("will try again: %s", error)
                await asyncio.sleep(delay := min(2 * delay, 30))

        self.start(attempts())

    def discard(self, gang: Gang, pod: Pod) -> None:
        gang.discarded.add(pod.uid)
        self.insist(lambda: self._pods.delete(pod))
