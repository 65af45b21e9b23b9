"""Which adapter an engine should drop. Pure.

A few adapters get most requests, and most get hardly any. Dropping the least recently used lets every passing stranger
push out a regular. So uses are counted, and the counts fade, which lets new favourites displace old ones.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable

_HALF_LIFE = 32
"""In uses of the engine, for each adapter that it has room for."""
_REMEMBERED = 8
"""Adapters whose counts are kept, for each that it has room for. One that comes back goes on from its count."""


class Popularity:
    def __init__(self, room: int) -> None:
        self._step, self._most = 1 / (_HALF_LIFE * room), _REMEMBERED * room
        self._now = 0.0
        # The logarithm of a sum in which a use weighs twice what it did a half-life before.
        self._scores: OrderedDict[str, float] = OrderedDict()

    def use(self, adapter: str) -> None:
        self._now += self._step
        before = self._scores.pop(adapter, -math.inf)
        self._scores[adapter] = self._now + math.log2(1 + 2 ** (before - self._now))
        if len(self._scores) > self._most:
            self._scores.popitem(last=False)

    def least(self, adapters: Iterable[str]) -> str | None:
        return min(adapters, key=lambda adapter: self._scores.get(adapter, -math.inf), default=None)
