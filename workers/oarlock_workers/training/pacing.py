"""How often to copy the state, from what a copy has cost and how often the job has failed."""

import math
import time
from collections.abc import Callable

MOST_BLOCKING = 0.01  # the share of the loop's time that copies may block it


class Pace:
    """Young's interval, the square root of twice the cost times the time between failures, minimises the sum of time
    spent on copies and work lost. `assumed_gap` stands for one failure in that many seconds before any was seen.
    """

    def __init__(self, assumed_gap: float, first_after: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._assumed_gap = assumed_gap
        self._first_after = first_after
        self._clock = clock
        self._born = self._last = clock()
        self._failures = 0
        self._failed_at: float | None = None
        self._last_gap = math.inf
        self._cost: tuple[float, float] | None = None

    @property
    def interval(self) -> float:
        if self._cost is None:
            return self._first_after
        blocking, whole = self._cost
        now = self._clock()
        gap = (self._assumed_gap + now - self._born) / (1 + self._failures)
        best = max(math.sqrt(2 * whole * gap), blocking / MOST_BLOCKING)
        if self._failed_at is None:
            return best
        # In a burst of failures, a longer interval would lose the same steps again and again.
        return min(best, max(self._last_gap, now - self._failed_at) / 2)

    @property
    def due(self) -> bool:
        return self._clock() - self._last >= self.interval

    def began(self) -> None:
        self._last = self._clock()

    def ended(self, blocking: float) -> None:
        """The copy, which blocked the loop for `blocking` seconds, has now also finished in the background."""
        self._cost = (blocking, self._clock() - self._last)

    def note_failure(self) -> None:
        now = self._clock()
        self._last_gap = math.inf if self._failed_at is None else now - self._failed_at
        self._failures, self._failed_at = self._failures + 1, now
