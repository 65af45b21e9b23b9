"""Says how each gang stands: in its Scheduled condition and, for node autoscalers, on its pods.

A change of reason is reported at once. The place in the queue shifts for every waiting gang whenever one starts, so
the words of an unchanged reason are refreshed in turn, at a bounded rate.
"""

import asyncio
import logging
import re
import time
from datetime import UTC, datetime
from typing import NamedTuple

from oarlock import scheduler as core
from oarlock.controllers.gangs import Gang
from oarlock.controllers.runtime import Context
from oarlock.controllers.scheduling.binder import OWN_MARK, Binder
from oarlock.controllers.scheduling.intake import Record, succeeded
from oarlock.controllers.statuses import Finding
from oarlock.kube.client import ApiError

log = logging.getLogger(__name__)

_GANG_ID = re.compile(r"[-a-z0-9]+/[-0-9a-f]{36}/[-\w]+(?:\.[-\w]+)*")
_REFRESHES_PER_SECOND = 50
_REFRESH_ROUND_SECONDS = 2
_SLOW_BIND_SECONDS = 3
_NODES_NAMED = 4


class _Waiting(NamedTuple):
    gang: Gang
    record: Record
    reason: core.Reason


class Reporter:
    def __init__(self, context: Context, snapshot: core.Snapshot, binder: Binder) -> None:
        self._context = context
        self._snapshot = snapshot
        self._binder = binder
        self._explained: dict[str, _Waiting] = {}
        self._to_mark: dict[str, None] = {}
        self._marks_due = asyncio.Event()
        self._stale = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._explained)

    def cluster_changed(self) -> None:
        self._stale.set()

    def forget(self, gang_id: str) -> None:
        self._explained.pop(gang_id, None)

    def update(self, gang: Gang, record: Record) -> None:
        reason = self._snapshot.reason(gang.id) if record.entered else None
        if verdict := self._plain_verdict(gang, record):
            self.forget(gang.id)
            self._set(gang, verdict)
        elif reason is None:
            self.forget(gang.id)
        elif gang.id not in self._explained or self._explained[gang.id].reason is not reason:
            self._explained[gang.id] = _Waiting(gang, record, reason)
            self._explain(gang, record)
        if gang.id in self._explained or record.obstacle:
            self._to_mark[gang.id] = None
            self._marks_due.set()

    def in_words(self, message: str) -> str:
        """Puts names in the place of gang ids."""

        def name(match: re.Match[str]) -> str:
            gang = self._context.gangs.by_id.get(match[0])
            return f"{gang.owner.kind} {gang.owner.namespace}/{gang.owner.name}" if gang else "a job that has ended"

        return _GANG_ID.sub(name, message)

    async def run(self) -> None:
        await asyncio.gather(self._refresh(), self._mark_pods())

    def _plain_verdict(self, gang: Gang, record: Record) -> Finding | None:
        """The verdict in the cases for which the core has no explanation."""
        bound = {part: [pod.node for pod in gang.members(part.name) if pod.node] for part in gang.spec.parts}
        placement = self._binder.placements.get(gang.id)
        starting = placement is not None and placement.purpose is core.Purpose.START
        if not starting and all(len(nodes) + succeeded(gang, part.name) >= part.min for part, nodes in bound.items()):
            nodes = [node for each in bound.values() for node in each]
            return Finding("Scheduled", True, "Scheduled", _where(nodes)) if nodes else gang.verdict
        if notice := next((each for each in gang.leaving.values() if each.reason != "Shrunk"), None):
            return Finding("Scheduled", False, notice.reason, notice.message, warning=True)
        if record.obstacle:
            return record.obstacle
        was_whole = gang.verdict is not None and gang.verdict.holds
        if placement and (was_whole or time.time() - placement.began_at > _SLOW_BIND_SECONDS):
            return Finding("Scheduled", False, "Binding", "It has been given nodes, and its pods are being bound.")
        if was_whole and record.entered is None:
            return Finding("Scheduled", False, "WaitingForPods", "Its pods are being replaced.")
        return None

    def _explain(self, gang: Gang, record: Record) -> None:
        if explanation := core.explain(self._snapshot, gang.id, time.time()):
            rejection = f" At the last try, {record.last_rejection}" if record.last_rejection else ""
            message = self.in_words(explanation.message) + rejection
            self._set(gang, Finding("Scheduled", False, explanation.reason.value, message))

    def _set(self, gang: Gang, verdict: Finding) -> None:
        if verdict != gang.verdict:
            gang.verdict = verdict
            self._context.wake(gang.owner)

    async def _refresh(self) -> None:
        while await self._stale.wait():
            await asyncio.sleep(_REFRESH_ROUND_SECONDS)
            self._stale.clear()
            for gang_id in [*self._explained]:
                if waiting := self._explained.get(gang_id):
                    self._explain(waiting.gang, waiting.record)
                    await asyncio.sleep(1 / _REFRESHES_PER_SECOND)
                    await self._context.api.quiet()

    async def _mark_pods(self) -> None:
        while await self._marks_due.wait():
            self._marks_due.clear()
            due, self._to_mark = self._to_mark, {}
            for gang_id in due:
                try:
                    await self._mark(gang_id)
                except ApiError as error:
                    if error.status not in (404, 409):  # after those, the pod's event brings the gang back
                        log.warning("cannot mark the pods of %s: %s", gang_id, error)
                        self._to_mark[gang_id] = None
                        self._marks_due.set()
                        await asyncio.sleep(1)

    async def _mark(self, gang_id: str) -> None:
        """Cluster Autoscaler and Karpenter add nodes for pods whose PodScheduled has the reason Unschedulable."""
        gang, waiting = self._context.gangs.by_id.get(gang_id), self._explained.get(gang_id)
        if gang is None or gang_id in self._binder.placements:
            return
        nodes_help = waiting is not None and waiting.reason.more_nodes_help
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable" if nodes_help else "WaitingForGang",
            "message": f"{OWN_MARK}its gang waits; see the Scheduled condition of {gang.owner.kind} {gang.owner.name}.",
            "lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        pods = [pod for pod in gang.pods.values() if not pod.node and gang.keeps(pod)]
        if pods := [pod for pod in pods if (pod.unschedulable is not None) != nodes_help]:
            await self._context.api.quiet()
        for pod in pods:
            # The version keeps the mark off a pod that was bound meanwhile.
            patch = {"metadata": {"resourceVersion": pod.resource_version}, "status": {"conditions": [condition]}}
            await self._context.pods.patch(pod, patch, "status")


def _where(nodes: list[str]) -> str:
    names = [*dict.fromkeys(nodes)]
    more = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
    count = "1 pod is" if len(nodes) == 1 else f"{len(nodes)} pods are"
    return f"{count} bound to {', '.join(names[:_NODES_NAMED])}{more}."
