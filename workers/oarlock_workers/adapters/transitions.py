"""What each change does to a name. Pure: the last entry in, the next one out."""

from __future__ import annotations

from typing import Any

from oarlock_workers.adapters.records import (
    SHORT_DIGEST,
    AdapterError,
    Canary,
    Entry,
    Failure,
    Fenced,
    Lineage,
    State,
    UnknownAdapter,
)

MAX_EARLIER = 10
MAX_FENCES = 16
MAX_CAUSE = 1000


def check_share(share: float) -> None:
    if not 0 <= share <= 100:
        raise AdapterError(f"a share is a percentage from 0 to 100, not {share}")


def check_exists(name: str, last: Entry) -> None:
    if last.state.deleted or not (last.state.current or last.state.staged):
        raise UnknownAdapter(f"there is no adapter {name}")


def check_may_publish(last: Entry, lineage: Lineage, share: float) -> None:
    _check_fence(last.state, lineage)
    if 0 < share < 100 and not last.state.serving:
        raise AdapterError("a canary needs a current revision to share the traffic with")


def is_published(last: Entry, revision: str, share: float, *, declared: bool = False) -> bool:
    """Whether publishing would change nothing. After a failure it does: a new copy mends a damaged one."""
    state = last.state
    if state.deleted or (state.failure and state.failure.revision == revision):
        return False
    if declared:
        return revision == state.declared
    if revision == state.current:
        return share < 100 or state.canary is None
    return state.staged == revision if share == 0 else state.canary == Canary(revision=revision, share=share)


def publish(last: Entry, revision: str, upload: str, lineage: Lineage, share: float) -> Entry:
    check_may_publish(last, lineage, share)
    state = last.state
    if state.deleted:  # Nothing that was deleted may come back by an automatic rollback.
        state = State(fences=state.fences, floor=max(state.floor, state.decided))
    state = _with_fence(state, lineage).but(declared=revision if lineage.declared else state.declared)
    fields: dict[str, Any] = {"revision": revision, "upload": upload, "lineage": lineage}
    if share == 0 and revision != state.current:
        return last.then("publish", state.but(staged=revision), **fields)
    return _give_traffic(last, "publish", state, share, **fields)


def promote(last: Entry, revision: str, share: float) -> Entry:
    if share == 0:
        raise AdapterError("a share of 0 promotes nothing: to end a canary, roll back")
    if revision == last.state.current and share < 100:
        raise AdapterError(f"{revision[:SHORT_DIGEST]} is the current revision, so it can't be its own canary")
    check_may_publish(last, Lineage(), share)
    if is_published(last, revision, share):
        return last.unchanged(revision)
    return _give_traffic(last, "promote", last.state, share, revision=revision)


def rollback(name: str, last: Entry, to: str | None) -> Entry:
    """Without `to`, it undoes a deletion, or else ends a canary, or else returns to the revision before."""
    state = last.state
    if to is None and state.deleted and (state.current or state.staged):
        return _decided(last, "rollback", state.but(deleted=False, promoted_at=None), revision=state.current)
    check_exists(name, last)
    target = to or (state.current if state.canary else next(iter(state.earlier), None))
    if target is None:
        raise AdapterError(f"{name} has no earlier revision to return to")
    if target == state.current and state.canary is None:
        return last.unchanged(target)
    return _decided(last, "rollback", _back_at(state, target).but(failure=None), revision=target)


def reject(last: Entry, decided: int, revision: str, cause: str, instead: str | None) -> Entry:
    """A router's verdict. Of several routers that reach it, only the first changes anything."""
    state = last.state
    failure = Failure(revision=revision, cause=cause[:MAX_CAUSE])
    if state.decided != decided or revision not in state.serving:
        return last.unchanged(revision)
    if revision != state.current:
        return _decided(last, "reject", state.but(canary=None, failure=failure), revision=revision)
    if instead in state.earlier:
        return _decided(last, "reject", _back_at(state, instead).but(failure=failure), revision=revision)
    if state.failure and state.failure.revision == revision:
        return last.unchanged(revision)
    return last.then("reject", state.but(failure=failure), revision=revision)


def delete(name: str, last: Entry) -> Entry:
    check_exists(name, last)
    return _decided(last, "delete", last.state.but(deleted=True, canary=None), revision=last.state.current)


def fence(last: Entry, lineage: Lineage) -> Entry:
    _check_fence(last.state, lineage)
    state = _with_fence(last.state, lineage)
    return last.unchanged() if state == last.state else last.then("fence", state, lineage=lineage)


def _give_traffic(last: Entry, action: str, state: State, share: float, *, revision: str, **fields: Any) -> Entry:
    state = state.but(failure=None, staged=None if state.staged == revision else state.staged)
    if share < 100 and revision != state.current:
        canary = Canary(revision=revision, share=share)
        return _decided(last, action, state.but(canary=canary), revision=revision, **fields)
    earlier = tuple(each for each in (state.current, *state.earlier) if each and each != revision)[:MAX_EARLIER]
    state = state.but(current=revision, canary=None, earlier=earlier)
    entry = _decided(last, action, state, revision=revision, **fields)
    return entry.but(state=entry.state.but(promoted_at=entry.time))


def _back_at(state: State, target: str) -> State:
    """What is rolled back leaves the stack, so no later rollback returns to it."""
    if target == state.current:
        return state.but(canary=None)
    earlier = state.earlier[state.earlier.index(target) + 1 :] if target in state.earlier else state.earlier
    staged = None if state.staged == target else state.staged
    return state.but(current=target, canary=None, staged=staged, earlier=earlier, promoted_at=None)


def _decided(last: Entry, action: str, state: State, **fields: Any) -> Entry:
    entry = last.then(action, state, **fields)
    return entry.but(state=state.but(decided=entry.sequence, decided_at=entry.time))


def _check_fence(state: State, lineage: Lineage) -> None:
    if lineage.job_uid and (lineage.generation or 0) < state.fences.get(lineage.job_uid, 0):
        raise Fenced(f"generation {lineage.generation} of job {lineage.job} was replaced by a newer one")


def _with_fence(state: State, lineage: Lineage) -> State:
    if not lineage.job_uid:
        return state
    others = [(uid, generation) for uid, generation in state.fences.items() if uid != lineage.job_uid]
    return state.but(fences=dict([*others, (lineage.job_uid, lineage.generation or 0)][-MAX_FENCES:]))
