"""Keeps the snapshot's nodes, pods and disruption budgets in step with the watches.

It counts every bound, unfinished pod of the cluster, whoever placed it, and the binds in flight. All of that but the
binds is read from the API server, and a bind that dies with the operator either happened or did not.
"""

import time
from collections.abc import Callable

import orjson

from oarlock import scheduler as core
from oarlock.api.base import GROUP
from oarlock.controllers.demand import PINNED_ANNOTATION
from oarlock.controllers.gangs import PART_LABEL, SCHEDULER_NAME, Notice, gang_id_of
from oarlock.controllers.gpu_use import requests_of
from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.kube.cache import Cache
from oarlock.kube.kinds import DISRUPTION_BUDGET, Json

NOTICE_ANNOTATION = f"{GROUP}/notice"


class Ledger:
    def __init__(self, context: Context, snapshot: core.Snapshot) -> None:
        self._context = context
        self._snapshot = snapshot
        self._in_flight: dict[str, str] = {}  # node by pod uid
        self._repellers = core.Repellers()
        self._budgets = Cache(context.api, DISRUPTION_BUDGET, core.budget_from)
        context.watched.append(self._budgets)

    def open(self, on_change: Callable[[], None]) -> None:
        """Only in the leader: a snapshot that no cycle reads would keep a note of every gang that ever was."""
        self._context.nodes.listen(self._node_changed)
        self._context.pods.cache.listen(self._pod_changed)
        self._budgets.listen(self._budget_changed)
        for cache in (self._context.nodes, self._context.pods.cache, self._budgets):
            cache.listen(lambda *_: on_change())

    def node_of(self, pod: Pod) -> str | None:
        """Where the pod is, or is being bound."""
        return pod.node or self._in_flight.get(pod.uid) or _pinned_to(pod)

    def is_repelled(self, pod: Pod) -> bool:
        return self._repellers.repel({"metadata": {"namespace": pod.namespace, "labels": pod.labels}})

    def seat(self, pod: Pod, seat: core.Seat) -> None:
        self._in_flight[pod.uid] = seat.node
        self._snapshot.hand_over(seat.key, pod.uid)

    def _pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        if after and not after.finished and (node := self.node_of(after)):
            if after.node:
                self._in_flight.pop(after.uid, None)
            gang, part = gang_id_of(after) or "", after.labels.get(PART_LABEL, "")
            self._snapshot.occupy(after.uid, core.Pod(node, requests_of(after.demand), gang, part, _leaves_by(after)))
            if "podAntiAffinity" in after.demand.spec.get("affinity", ()):
                self._repellers.put(after.uid, after.as_json())
        elif before and self.node_of(before):
            self._in_flight.pop(before.uid, None)
            self._snapshot.release(before.uid)
            self._repellers.remove(before.uid)

    def _node_changed(self, before: Json | None, after: Json | None) -> None:
        if after and after != before:
            self._snapshot.put_node(core.node_from(after))
        elif before and not after:
            self._snapshot.remove_node(before["metadata"]["name"])

    def _budget_changed(self, before: core.Budget | None, after: core.Budget | None) -> None:
        if after:
            self._snapshot.put_budget(after)
        elif before:
            self._snapshot.remove_budget(before.key)


def is_direct(pod: Pod) -> bool:
    return bool(pod.demand.spec.get("schedulerName") == SCHEDULER_NAME)


def grace_of(pod: Pod) -> float:
    return float(pod.demand.spec.get("terminationGracePeriodSeconds", 30))


def notice_patch(pod: Pod, notice: Notice) -> Json:
    """Puts the notice on the pod, where a restarted operator finds it and doesn't look for other victims."""
    text = orjson.dumps({"reason": notice.reason, "message": notice.message, "by": time.time() + grace_of(pod)})
    return {"metadata": {"annotations": {NOTICE_ANNOTATION: text.decode()}}}


def notice_on(pod: Pod) -> tuple[Notice, float] | None:
    if NOTICE_ANNOTATION not in pod.annotations:
        return None
    try:
        fields = orjson.loads(pod.annotations[NOTICE_ANNOTATION])
        return Notice(fields["reason"], str(fields["message"])), min(fields["by"], time.time() + grace_of(pod))
    except (ValueError, KeyError, TypeError):
        return None


def _leaves_by(pod: Pod) -> float | None:
    if pod.terminating:
        return pod.delete_by
    noticed = notice_on(pod)
    return noticed[1] if noticed else None


def _pinned_to(pod: Pod) -> str | None:
    node = pod.annotations.get(PINNED_ANNOTATION)
    return node if node and not is_direct(pod) and not pod.demand.spec.get("schedulingGates") else None
