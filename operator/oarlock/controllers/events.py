"""Kubernetes events about resources. They yield to all other writes, and the oldest are dropped in a flood."""

import asyncio
import logging
from collections import deque
from datetime import UTC, datetime

from oarlock.api.base import API_VERSION, Resource
from oarlock.kube.client import Api, ApiError
from oarlock.kube.kinds import EVENT, Json

log = logging.getLogger(__name__)

_MAX_PENDING = 10_000
_MAX_MESSAGE = 1024


class Events:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._pending: deque[Json] = deque(maxlen=_MAX_PENDING)
        self._arrived = asyncio.Event()

    def record(self, about: Resource, reason: str, message: str, *, warning: bool = False) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        involved = {"apiVersion": API_VERSION, "kind": about.kind, "name": about.name, "uid": about.uid}
        self._pending.append(
            {
                "metadata": {"namespace": about.namespace or "default", "generateName": f"{about.name}."},
                "involvedObject": involved | {"namespace": about.namespace},
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message[:_MAX_MESSAGE],
                "source": {"component": "oarlock"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )
        self._arrived.set()

    async def run(self) -> None:
        while await self._arrived.wait():
            self._arrived.clear()
            while self._pending:
                await self._api.quiet()
                try:
                    await self._api.create(EVENT, self._pending.popleft())
                except ApiError as error:
                    log.debug("an event was not recorded: %s", error)
