"""How long a prompt is and what it begins with, without a tokenizer."""

from __future__ import annotations

import zlib
from array import array
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

BLOCK_BYTES = 1024
_MOST_BLOCKS = 1024
_BYTES_PER_ID = 4
_MEDIA_BYTES = 4096
"""An image counts as this much text, however large its encoding."""
_LEARNING = 0.02


@dataclass(frozen=True, slots=True)
class Prompt:
    size: int
    """In bytes."""
    prefix: array[int]
    tokenized: bool
    has_media: bool

    @classmethod
    def of(cls, body: dict[str, Any], cache: str) -> Prompt:
        """`cache` names what else the engine's cache tells apart. Any JSON is taken: judging it is the engine's job."""
        prompt, messages = body.get("prompt", body.get("input")), body.get("messages")
        data, tokenized, has_media = None, False, False
        if isinstance(messages, list):
            texts = [_without_media(message) for message in messages]
            has_media = any(text is not message for text, message in zip(texts, messages, strict=True))
            data = orjson.dumps((body.get("tools"), texts))
        elif isinstance(prompt, list):
            with suppress(TypeError, OverflowError):
                data, tokenized = array("I", prompt).tobytes(), True
        view = memoryview(orjson.dumps(prompt) if data is None else data)
        block, prefix = zlib.crc32(cache.encode()), array("I")
        for end in range(BLOCK_BYTES, min(len(view), _MOST_BLOCKS * BLOCK_BYTES) + 1, BLOCK_BYTES):
            prefix.append(block := zlib.crc32(view[end - BLOCK_BYTES : end], block))
        return cls(len(view), prefix, tokenized, has_media)


def _without_media(message: Any) -> Any:
    parts = message.get("content") if isinstance(message, dict) else None
    if not isinstance(parts, list) or all(map(_is_text, parts)):
        return message
    return [part if _is_text(part) else str(zlib.crc32(orjson.dumps(part))).ljust(_MEDIA_BYTES) for part in parts]


def _is_text(part: Any) -> bool:
    return not isinstance(part, dict) or part.get("type") == "text"


class TokenRate:
    """Bytes a token, learned from the counts that engines give."""

    def __init__(self) -> None:
        self._bytes, self._tokens = 4096.0, 1024.0

    @property
    def of_text(self) -> float:
        return self._bytes / self._tokens

    def bytes_per_token(self, prompt: Prompt) -> float:
        return _BYTES_PER_ID if prompt.tokenized else self.of_text

    def learn(self, prompt: Prompt, tokens: int) -> None:
        if tokens and not (prompt.tokenized or prompt.has_media):
            self._bytes = (1 - _LEARNING) * self._bytes + min(prompt.size, 16 * tokens)
            self._tokens = (1 - _LEARNING) * self._tokens + tokens
