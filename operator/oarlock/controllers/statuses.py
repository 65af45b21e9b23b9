"""Writing a resource's status: only on a change, never over a newer one, and with an event for each new cause."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from oarlock.api.base import Condition, Resource, Status
from oarlock.controllers.events import Events
from oarlock.controllers.resources import Resources
from oarlock.kube.client import Api, ApiError

R = TypeVar("R", bound=Resource)

MAX_MESSAGE = 4096
_CONFLICT_ATTEMPTS = 5
_MAX_POSTPONED_SECONDS = 30


class Finding(NamedTuple):
    """A condition as a controller sees it, without the bookkeeping."""

    type: str
    holds: bool
    reason: str
    message: str = ""
    warning: bool = False  # of its event


class GoneError(Exception):
    """The resource was deleted."""


class Statuses:
    def __init__(self, api: Api, resources: Resources, events: Events, wake: Callable[[str], None]) -> None:
        self._api = api
        self._resources = resources
        self._events = events
        self._wake = wake
        self._postponed: set[str] = set()
        self._overdue: set[str] = set()
        self._any_postponed = asyncio.Event()

    def postpone(self, resource: Resource) -> bool:
        """For a status that only informs. If pods are being made and bound in a burst, it is woken after that."""
        if not self._api.busy or resource.uid in self._overdue:
            self._overdue.discard(resource.uid)
            return False
        self._postponed.add(resource.uid)
        self._any_postponed.set()
        return True

    async def run(self) -> None:
        while await self._any_postponed.wait():
            await self._api.quiet(_MAX_POSTPONED_SECONDS)
            self._any_postponed.clear()
            self._overdue, self._postponed = self._postponed, set()
            for uid in self._overdue:
                self._wake(uid)

    async def update(self, resource: R, findings: Iterable[Finding] = (), **fields: Any) -> R:
        """Lays conditions and fields over the latest status, leaving the rest. It is stored when this returns."""
        findings = [*findings]
        cache = self._resources.cache(type(resource))
        attempts = 0
        while (latest := cache.get(resource.namespace, resource.name)) and latest.uid == resource.uid:
            status = _updated(latest.status, resource.metadata.generation, findings, fields)
            if status == latest.status:
                return latest
            patch = [
                {"op": "replace", "path": "/metadata/resourceVersion", "value": latest.metadata.resource_version},
                {"op": "add", "path": "/status", "value": status.to_json()},
            ]
            try:
                reply = await self._api.patch(cache.kind, latest.namespace, latest.name, patch, "status", "json")
            except ApiError as error:
                attempts += 1
                if error.status not in (404, 409) or attempts == _CONFLICT_ATTEMPTS:
                    raise
                await cache.refresh(resource.namespace, resource.name)
                continue
            cache.wrote(reply)
            self._announce(latest, findings)
            return cache.get(resource.namespace, resource.name) or latest
        raise GoneError

    def _announce(self, before: Resource, findings: list[Finding]) -> None:
        for finding in findings:
            old = before.status.condition(finding.type)
            is_news = (old.reason != finding.reason) if old else (finding.holds or finding.warning)
            if is_news:
                self._events.record(before, finding.reason, finding.message or finding.type, warning=finding.warning)


def _updated(status: Status, generation: int, findings: list[Finding], fields: dict[str, Any]) -> Status:
    conditions = {condition.type: condition for condition in status.conditions}
    for finding in findings:
        old = conditions.get(finding.type)
        holds = "True" if finding.holds else "False"
        since = old.last_transition_time if old and old.status == holds else datetime.now(UTC).replace(microsecond=0)
        conditions[finding.type] = Condition(
            type=finding.type,
            status="True" if finding.holds else "False",
            reason=finding.reason,
            message=finding.message[:MAX_MESSAGE],
            observed_generation=generation,
            last_transition_time=since,
        )
    return status.model_copy(update=fields | {"conditions": [*conditions.values()], "observed_generation": generation})
