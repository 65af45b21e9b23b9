"""Which revision of one name a request gets at this router, and whether a new one has failed. Pure.

The catalog says where traffic is meant to go. It goes there only once engines have loaded the revision, and leaves it
again as soon as it has proved bad, without waiting for the catalog to record that.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from oarlock_workers.adapters import State

TRIAL_SECONDS = 24 * 3600
"""For this long after its promotion, errors are held against a revision. A canary is always on trial."""
_FALLBACKS = 3
_MIN_ERRORS = 5
_MIN_BAD_TICKS = 3
"""The loss of an engine fails many requests at one moment, which says nothing about their revision."""
_MIN_ERROR_SHARE = 0.2
_TICKS_KEPT = 30


@dataclass(slots=True)
class _Tick:
    number: int
    requests: int = 0
    errors: int = 0


class Traffic:
    def __init__(self, current: str) -> None:
        self.current, self.decided = current, 0
        self.canary: tuple[str, float] | None = None
        self._earlier: tuple[str, ...] = ()
        self._trial_ends = 0.0
        self._stand_in: str | None = None  # serves while the current revision is loaded
        self._loading: tuple[str, ...] = ()
        self._failed: tuple[str, ...] = ()
        self._proven: tuple[str, ...] = ()
        self._ticks: dict[str, deque[_Tick]] = {}

    def follow(self, state: State, *, busy: bool) -> list[str]:
        """Returns the revisions to load, which get no traffic until `loaded`. An idle name moves at once."""
        assert state.current
        if state.decided == self.decided:
            self._earlier = state.earlier
            return []
        serving, warm = self.main, (self.main, self.choose(0)[0])
        self.current, self.decided, self._earlier = state.current, state.decided, state.earlier
        self.canary = (state.canary.revision, state.canary.share / 100) if state.canary else None
        self._trial_ends = state.promoted_at.timestamp() + TRIAL_SECONDS if state.promoted_at else 0
        self._proven = tuple(each for each in self._proven if each in state.serving)
        self._failed, self._ticks = (), {}
        # A rollback doesn't wait, and what was rolled back is no longer among the earlier revisions.
        waits = busy and state.promoted_at and serving in state.earlier and state.current not in warm
        self._stand_in = serving if waits else None
        wanted = [state.current] if waits else []
        if busy and state.canary and state.canary.revision not in warm:
            wanted.append(state.canary.revision)
        begun = self._loading
        self._loading = (*wanted, *(each for each in begun if waits and each in state.earlier))
        return [each for each in wanted if each not in begun]

    @property
    def main(self) -> str:
        """The revision that gets all that no canary takes."""
        usable = (each for each in (self._stand_in, self.current, *self._earlier) if each and each not in self._failed)
        return next(usable, self.current)

    def is_loading(self, revision: str) -> bool:
        return revision in self._loading

    def loaded(self, revision: str) -> None:
        """Where publishes outrun loads, a revision that is no longer the newest still serves until the newest can."""
        self._loading = tuple(each for each in self._loading if each != revision)
        if revision == self.current:
            self._stand_in = None
        elif revision in self._earlier and self._stand_in in self._earlier[self._earlier.index(revision) :]:
            self._stand_in = revision

    def failed(self, revision: str) -> bool:
        """Whether that is news."""
        self._loading = tuple(each for each in self._loading if each != revision)
        is_news = revision not in self._failed
        self._failed += (revision,) * is_news
        return is_news

    def choose(self, roll: float) -> tuple[str, ...]:
        """For a `roll` from 0 to 1: the revision to use, then those to fall back on."""
        main, earlier = self.main, self._earlier
        older = earlier[earlier.index(main) + 1 :] if main in earlier else earlier
        choices = (main, *(each for each in older[:_FALLBACKS] if each not in self._failed))
        canary, share = self.canary or ("", 0)
        if roll < share and canary not in self._loading and canary not in self._failed:
            return (canary, *(each for each in choices if each != canary))
        return choices

    def is_proven(self, revision: str) -> bool:
        """Whether it has answered here. If it then can't be loaded, the fault is not the revision's."""
        return revision in self._proven

    def is_on_trial(self, revision: str, now: float) -> bool:
        if self.canary and revision == self.canary[0]:
            return True
        return revision == self.current and bool(self._earlier) and now < self._trial_ends

    def count(self, revision: str, now: float, tick: int, *, error: bool) -> str | None:
        """Returns the verdict, if the revision has raised too many errors."""
        if not error and revision not in self._proven:
            self._proven += (revision,)
        if not self.is_on_trial(revision, now) or not (error or revision in self._ticks):
            return None
        ticks = self._ticks.setdefault(revision, deque(maxlen=_TICKS_KEPT))
        if not ticks or ticks[-1].number != tick:
            ticks.append(_Tick(tick))
        ticks[-1].requests += 1
        ticks[-1].errors += error
        errors, requests = sum(each.errors for each in ticks), sum(each.requests for each in ticks)
        if not errors:
            del self._ticks[revision]
        if (
            errors < max(_MIN_ERRORS, _MIN_ERROR_SHARE * requests)
            or sum(each.errors > 0 for each in ticks) < _MIN_BAD_TICKS
        ):
            return None
        return f"{errors} of {requests} requests failed in the engine"
