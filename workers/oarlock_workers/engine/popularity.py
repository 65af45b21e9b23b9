"""Which adapter an engine should drop. Pure.

A few adapters get most requests, and most get hardly any. Dropping the least recently used lets every passing stranger
push out a regular. So uses are counted, and the counts fade, which lets new favourites displace old ones.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable

_HALF_LIFE = 32
"""In uses of the engine, for each adapter that it holds."""
_REMEMBERED = 8
"""Adapters whose counts are kept, for each that it holds. One that comes back goes on from its count."""


class Popularity:
    def __init__(self) -> None:
        self._now = 0.0
        # The logarithm of a sum in which a use weighs twice what it did a half-life before.
        self._scores: OrderedDict[str, float] = OrderedDict()

    def use(self, adapter: str, held: int) -> None:
        """`held` is how many adapters the engine has. A larger shelf needs a longer memory to tell them apart."""
        self._now += 1 / (_HALF_LIFE * max(held, 1))
        before = self._scores.pop(adapter, -math.inf)
        self._scores[adapter] = self._now + math.log2(1 + 2 ** (before - self._now))
        while len(self._scores) > _REMEMBERED * max(held, 1):
            self._scores.popitem(last=False)

    def least(self, adapters: Iterable[str]) -> str | None:
        return min(adapters, key=lambda adapter: self._scores.get(adapter, -math.inf), default=None)
