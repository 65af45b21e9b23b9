"""A guess at what one engine's prefix cache holds. A wrong guess costs time, never a wrong answer."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

_MOST_BLOCKS = 1 << 15


class Prefixes:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def matched(self, prefix: Sequence[int]) -> int:
        """How many leading blocks are cached. A block is only ever dropped after those that follow it."""
        blocks = self._blocks
        if not prefix or prefix[0] not in blocks:
            return 0
        return bisect_left(prefix, True, 1, key=lambda block: block not in blocks)

    def use(self, prefix: Sequence[int], capacity: float) -> None:
        blocks = self._blocks
        for block in reversed(prefix):
            blocks[block] = None
            blocks.move_to_end(block)
        for _ in range(len(blocks) - int(min(capacity, _MOST_BLOCKS))):
            blocks.popitem(last=False)
