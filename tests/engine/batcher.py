"""The stand-in's scheduler, after vLLM's: continuous batching, chunked prefill, a prefix cache and adapter slots.

It has no clock. `plan` says how long the next step takes, by a timing fitted to a profile, and `complete` ends it.
"""

import math
import zlib
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

BLOCK_TOKENS = 256
STEP_TOKENS = 8192


def blocks_of(tokens, salt):
    block, view, size = zlib.crc32(salt.encode()), memoryview(tokens), 4 * BLOCK_TOKENS
    return [block := zlib.crc32(view[end - size : end], block) for end in range(size, len(view) + 1, size)]


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_tokens: int
    answer_tokens: int
    blocks: list
    adapter: str | None = None
    computed: int = 0
    """Starts at the prompt's length if its KV comes from another engine."""
    cached: int = 0
    generated: int = 0
    listener: object = None


@dataclass
class Batcher:
    timing: object
    adapter_slots: int = 4
    waiting: list = field(default_factory=list)
    running: list = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    _used: Counter = field(default_factory=Counter)  # blocks, by the sequences that hold them
    _free: OrderedDict = field(default_factory=OrderedDict)  # cached blocks, least recently used first
    _computed: set = field(default_factory=set)
    _private_blocks: int = 0
    _planned: list = field(default_factory=list)

    @property
    def kv_usage(self):
        return (len(self._used) + self._private_blocks) * BLOCK_TOKENS / self.timing.kv_tokens

    @property
    def waiting_for_room(self):
        return sum(self._has_slot(each) for each in self.waiting)

    def remove(self, sequence):
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)
            self._private_blocks -= _private(sequence)
            for block in reversed(sequence.blocks):
                self._used[block] -= 1
                if not self._used[block]:
                    del self._used[block]
                    if block in self._computed:
                        self._free[block] = None

    def plan(self):
        timing, budget = self.timing, STEP_TOKENS
        decoding = [each for each in self.running if each.generated]
        self._planned = [(each, 0) for each in decoding]
        seconds = timing.step_seconds(len(decoding), sum(each.prompt_tokens + each.generated for each in decoding))
        prefilling = [each for each in self.running if not each.generated]
        while budget and (sequence := prefilling.pop(0) if prefilling else self._admit()):
            tokens = min(sequence.prompt_tokens - sequence.computed, budget)
            seconds += timing.prefill_seconds(sequence.computed + tokens, sequence.computed)
            seconds -= timing.per_step if sequence.computed == sequence.cached else timing.per_prompt
            budget -= tokens
            self._planned.append((sequence, tokens))
        return max(seconds, timing.per_step)

    def complete(self):
        """The sequences that have one more token."""
        advanced, running = [], set(self.running)
        for sequence, tokens in self._planned:
            if sequence not in running:
                continue
            if not sequence.generated:
                sequence.computed += tokens
                self._computed.update(sequence.blocks[: sequence.computed // BLOCK_TOKENS])
            if sequence.computed == sequence.prompt_tokens:
                sequence.generated += 1
                advanced.append(sequence)
                if sequence.generated == sequence.answer_tokens:
                    self.remove(sequence)
        return advanced

    def _has_slot(self, sequence):
        active = {each.adapter for each in self.running} - {None}
        return sequence.adapter is None or sequence.adapter in active or len(active) < self.adapter_slots

    def _admit(self):
        """In order of arrival, passing over those that wait for a slot. Room is kept for the whole answer."""
        sequence = next(filter(self._has_slot, self.waiting), None)
        if sequence is None or len(self.running) >= self.timing.max_sequences:
            return None
        needed = sum(block not in self._used for block in sequence.blocks) + _private(sequence)
        capacity = self.timing.kv_tokens // BLOCK_TOKENS
        if self.running and len(self._used) + self._private_blocks + needed > capacity:
            return None
        hits = next((at for at, block in enumerate(sequence.blocks) if block not in self._computed), None)
        hits = len(sequence.blocks) if hits is None else hits
        sequence.cached = min(hits * BLOCK_TOKENS, max(sequence.prompt_tokens - 1, 0))
        sequence.computed = max(sequence.computed, sequence.cached)
        self.prompt_tokens += sequence.prompt_tokens
        self.cached_tokens += sequence.cached
        self._used.update(sequence.blocks)
        self._private_blocks += _private(sequence)
        for block in sequence.blocks:
            self._free.pop(block, None)
        while self._free and len(self._free) + len(self._used) + self._private_blocks > capacity:
            self._computed.discard(self._free.popitem(last=False)[0])
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence


def _private(sequence):
    return math.ceil((sequence.prompt_tokens + sequence.answer_tokens) / BLOCK_TOKENS) - len(sequence.blocks)
