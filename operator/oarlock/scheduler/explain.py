"""Why a gang waits, in plain words. Worked out only when someone asks, so it may look at every node."""

from bisect import bisect_left, bisect_right

from oarlock.scheduler.admission import precedence
from oarlock.scheduler.capacity import Capacity
from oarlock.scheduler.decisions import Explanation, Reason
from oarlock.scheduler.filing import waiting_need
from oarlock.scheduler.gangs import GangState
from oarlock.scheduler.lines import Line
from oarlock.scheduler.need import Need, Want
from oarlock.scheduler.placement import pick, place
from oarlock.scheduler.reservations import room_for
from oarlock.scheduler.resources import format_amount, gpus_in, is_gpu
from oarlock.scheduler.rights import claim_of
from oarlock.scheduler.snapshot import Snapshot


def explain(snapshot: Snapshot, gang: str, now: float) -> Explanation | None:
    """None for a gang that isn't waiting, or that no cycle has seen yet."""
    state = snapshot.gangs.get(gang)
    if state is None or state.reason is None or not state.missing():
        return None
    need = waiting_need(snapshot, state)
    match state.reason:
        case Reason.UNKNOWN_QUEUE | Reason.NAMESPACE_NOT_ALLOWED:
            why, remedy = _refused(snapshot, state)
        case Reason.QUOTA | Reason.EXCEEDS_QUOTA:
            why, remedy = _quota(state, need)
        case Reason.PODS_LEAVING:
            whose = "other pods are" if state.hold and not state.leaving else "its earlier pods are"
            why = f"{'Room is held for it, but ' + whose if state.hold else whose.capitalize()} still shutting down."
            remedy = "It starts when they have gone."
        case Reason.NO_SUITABLE_NODES:
            why, remedy = _unsuitable(snapshot, state, need)
        case Reason.NO_ROOM:
            why, remedy = _no_room(snapshot, state, need, now)
    if state.members:
        why = f"It is {_count(sum(state.missing().values()), 'pod')} short of its minimum. {why}"
    return Explanation(state.reason, why, remedy, state.account.queue.name, *_position(snapshot, state, now))


def _position(snapshot: Snapshot, state: GangState, now: float) -> tuple[int, int]:
    if state not in snapshot.waiting.of:
        return 0, 0
    ahead = waiting = 0
    for line in snapshot.waiting.by_key.values():
        if line.account is state.account:
            waiting += len(line.by_wait)
            ahead += _count_ahead(snapshot, line, state, now)
    return ahead + 1, waiting


def _count_ahead(snapshot: Snapshot, line: Line, state: GangState, now: float) -> int:
    """Mostly by bisection, since a status is written for each of thousands of gangs."""
    own_line, by_service, by_wait = snapshot.waiting.of[state]
    own, theirs = precedence(snapshot, own_line, state, now), precedence(snapshot, line, line.by_wait[0][3], now)
    if own != theirs:
        return len(line.by_wait) if theirs < own else 0
    overdue_since = now - snapshot.policy.overdue_after
    if by_wait[0] <= overdue_since:
        return bisect_left(line.by_wait, by_wait)
    overdue = bisect_right(line.by_wait, overdue_since, key=lambda entry: entry[0])
    if not overdue:
        return bisect_left(line.by_service, by_service)
    return overdue + sum(
        entry[1] > overdue_since for entry in line.by_service[: bisect_left(line.by_service, by_service)]
    )


def _refused(snapshot: Snapshot, state: GangState) -> tuple[str, str]:
    gang = state.gang
    usable = sorted(name for name, account in snapshot.accounts.named.items() if account.allows(gang.namespace))
    other = f", or name one that it may use: {', '.join(usable[:10])}" if usable else ""
    if state.reason is Reason.UNKNOWN_QUEUE:
        return f"There is no queue named {gang.queue}.", f"Create that Queue{other}."
    return f"Queue {gang.queue} doesn't allow namespace {gang.namespace}.", f"Add the namespace to that Queue{other}."


def _quota(state: GangState, need: Need) -> tuple[str, str]:
    account, never = state.account, state.reason is Reason.EXCEEDS_QUOTA
    used = {} if never else account.staying
    limited = [entry for entry in need.total if entry[0] in account.limit]
    if not limited:
        return "Its queue's quota has just changed.", "It is about to be tried again."
    resource, amount = min(limited, key=lambda entry: account.headroom((entry,), used))
    asks = f"It needs {format_amount(resource, amount)} {resource}"
    limit = f"queue {account.queue.name} may use {format_amount(resource, account.limit[resource])}"
    if never:
        return f"{asks}, and {limit} at most.", "Raise the queue's guarantee or borrowing limit, or ask for less."
    why = f"{asks}; {limit} and uses {format_amount(resource, used.get(resource, 0))}"
    if (lacking := used.get(resource, 0) + amount - account.limit[resource]) > 0:
        return (
            f"{why}.",
            f"It can start when the queue gives back {format_amount(resource, lacking)}, or gets more quota.",
        )
    return f"{why}, and jobs ahead of it need the rest.", "It can start after them, or when the queue gets more quota."


def _unsuitable(snapshot: Snapshot, state: GangState, need: Need) -> tuple[str, str]:
    index, empty, gang = snapshot.ledger.index, snapshot.ledger.empty, state.gang
    if not index.present:
        return "The cluster has no nodes.", "Add nodes."
    for want in need.wants:
        rules, left, causes = want.part.shape.rules, index.present, []
        models = sum(index.models.get(model, 0) for model in set(gang.gpu_models))
        filters = [
            (index.selected(rules), "outside its node selector, node affinity or volumes' zones"),
            *(
                (empty.fitting((entry,)), f"with less than {format_amount(*entry)} {entry[0]}")
                for entry in sorted(want.requests, key=lambda entry: not is_gpu(entry[0]))
            ),
            (models if gang.gpu_models and gpus_in(want.requests) else left, f"without {' or '.join(gang.gpu_models)}"),
            (
                ~index.tainted(rules, "NoSchedule", "NoExecute"),
                "cordoned, not ready or with a taint it doesn't tolerate",
            ),
            (index.labelled(need.required), f"without the label {' or '.join(need.required)}"),
            (~index.named(gang.excluded_nodes), "on which its pods were refused before"),
        ]
        for mask, cause in filters:
            if ruled_out := (left & ~mask).bit_count():
                causes.append(f"{ruled_out} {cause}")
            left &= mask
        room = len(pick(index, empty, want, want.pods, left))
        if room < want.pods:
            detail = f" Of {_count(index.present.bit_count(), 'node')}: {'; '.join(causes)}." if causes else ""
            why = f"It needs {_pods(want)}, and even an empty cluster would hold {room or 'none'}.{detail}"
            return why, "Add suitable nodes, or ask for less."
    why = f"It needs {_all_pods(need)}{_together(state, need)}, and even an empty cluster wouldn't hold that."
    return why, "Add suitable nodes, ask for less, or relax its topology."


def _no_room(snapshot: Snapshot, state: GangState, need: Need, now: float) -> tuple[str, str]:
    ledger = snapshot.ledger
    why = f"It needs {_all_pods(need)}{_together(state, need)}"
    if place(ledger.index, ledger.free, need):
        allowed, _ = room_for(snapshot, claim_of(snapshot, state, need, now))
        kept = "nodes are" if ~allowed & need.scope else "quota is"
        return (
            f"{why}, and the free {kept} kept for a job that has waited longer or ranks higher.",
            "It can start after that job.",
        )
    want = need.wants[0]
    room = _room(snapshot, ledger.free, need)
    if room < want.pods:
        why += f", and there is room for {room or 'none'}"
        free, gpus = ledger.free.free_gpus(need.scope), gpus_in(need.total)
        if 0 < gpus <= free:
            why += f": {free} GPUs are free, but {_obstacle(ledger.free, want, need.scope)}"
    else:
        why += ", and there is no room for them all together"
    if state in snapshot.earmarks:
        remedy = "It will take the place of running jobs once they have had their minimum run time."
    elif not place(ledger.index, ledger.eventually, need):
        remedy = "Pods that don't finish by themselves, or aren't Oarlock's, are in the way: remove some, or add nodes."
    elif state in snapshot.reservations and (nodes := snapshot.reservations[state].nodes):
        remedy = f"It has reserved {_count(nodes.bit_count(), 'node')}, and starts when the jobs there finish or yield."
    else:
        remedy = "It can start when running jobs finish or yield, when nodes are added, or with a higher priority."
    return f"{why}.", remedy


def _room(snapshot: Snapshot, capacity: Capacity, need: Need) -> int:
    """The most pods of the largest part that any one domain and model has room for."""
    index, want = snapshot.ledger.index, need.wants[0]
    fitting = capacity.fitting(want.requests)
    return max(
        (
            len(pick(index, capacity, want, want.pods, masks[0] & domain))
            for masks in need.options
            for domain in index.domains((masks[0] & fitting,), need.required)
        ),
        default=0,
    )


def _obstacle(capacity: Capacity, want: Want, scope: int) -> str:
    with_gpus = scope & capacity.fitting(tuple(entry for entry in want.requests if is_gpu(entry[0])))
    lacking = [entry[0] for entry in want.requests if with_gpus & ~capacity.fitting((entry,))]
    return f"their nodes lack {' or '.join(lacking)}" if lacking else "scattered"


def _together(state: GangState, need: Need) -> str:
    limits = [f" within one {' and '.join(need.required)}"] if need.required else []
    if len(need.options) > 1 or state.gang.gpu_models:
        limits.append(" on one GPU model")
    return "".join(limits) + (" beside its other pods" if state.members and limits else "")


def _all_pods(need: Need) -> str:
    return " and ".join(_pods(want) for want in need.wants)


def _pods(want: Want) -> str:
    gpus = [entry for entry in want.requests if is_gpu(entry[0])]
    shown = gpus or [entry for entry in want.requests if entry[0] != "pods"]
    amounts = ", ".join(f"{format_amount(*entry)} {entry[0]}" for entry in shown)
    return _count(want.pods, "pod") + (f" with {amounts}" if amounts else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
