"""Remembers the last two days, to be ready for a rise that comes at the same time every day."""

from dataclasses import dataclass, field

SLOT = 300
_DAY = 86_400 // SLOT
_COMPARED = 12  # slots


@dataclass(slots=True)
class DailyPattern:
    """All of it is stored, and so survives a restart."""

    slot: int = 0
    """The one being filled, counted from time 0."""
    rates: list[float | None] = field(default_factory=list)
    """Requests per second in the slots before it. None is a slot that wasn't watched."""
    requests: float = 0
    seconds: float = 0

    def record(self, now: float, requests: float, seconds: float) -> None:
        slot = int(now // SLOT)
        if slot > self.slot:
            rate = float(f"{self.requests / self.seconds:.3g}") if self.seconds else None
            unwatched = [None] * min(slot - self.slot - 1, 3 * _DAY) if self.rates else []
            self.rates = [*self.rates, rate, *unwatched][-2 * _DAY - _COMPARED :]
            self.slot, self.requests, self.seconds = slot, 0, 0
        self.requests += requests
        self.seconds += seconds

    def expected(self, at: float) -> float:
        """The rate that both days saw around that time, scaled down if today is the quieter. One day is no pattern."""
        if len(self.rates) < 2 * _DAY:
            return 0
        first = int(at // SLOT) - self.slot
        # A rise late in a slot shows fully only in the next.
        rising = self._usual(first + 1) if self._usual(first) > 1.1 * self._usual(first - 1) else 0
        usual = max(self._usual(first), rising)
        then = sum(self._usual(back) for back in range(-_COMPARED, 0) if self.rates[back] is not None)
        today = sum(rate or 0 for rate in self.rates[-_COMPARED:])
        return usual * (min(today / then, 1) if then else 1)

    def _usual(self, offset: int) -> float:
        if not -len(self.rates) <= offset - 2 * _DAY < -_DAY:
            return 0
        return min(self.rates[offset - _DAY] or 0, self.rates[offset - 2 * _DAY] or 0)
