"""The stand-in's model. A token is up to four bytes of UTF-8, and the next one depends on all before it.

Some characters span two tokens, and penalties and grammars depend on where the answer began, as in a real model. So a
router that resumes a stream wrongly gets different text.
"""

import json
import random
import zlib
from array import array

_HALF_A_EURO, _ITS_REST = " €".encode()[:3] + b"\0", "€".encode()[2:] + b"\0\0\0"
_COUNTS_FROM_THE_START = ("presence_penalty", "frequency_penalty", "response_format", "structured_outputs", "tools")


def tokenize(prompt):
    """Token ids, as their bytes."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        return array("I", prompt).tobytes()
    data = (prompt if isinstance(prompt, str) else json.dumps(prompt)).encode()
    return data + b"\0" * (-len(data) % 4)


def ids_of(tokens):
    return array("I", tokens).tolist()


def detokenize(tokens):
    return tokens.replace(b"\0", b"").decode(errors="replace")


class Speaker:
    """One choice: its tokens, and its text as vLLM releases it."""

    def __init__(self, prompt, weights, body, index=0):
        self.count, self.finish, self.stop_reason = 0, None, None
        self._state, self._last = zlib.crc32(prompt, zlib.crc32(weights)), prompt[-4:]
        self._limit = body.get("max_completion_tokens") or body.get("max_tokens") or 4
        self._stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
        self._hold = max(map(len, self._stops), default=1) - 1
        self._counts = any(body.get(field) for field in _COUNTS_FROM_THE_START)
        seed = body.get("seed")
        self._dice = body.get("temperature") and random.Random(None if seed is None else seed + index)
        self._unfinished, self._held = b"", ""

    def say(self, count):
        """Up to `count` more tokens, and the text that they release."""
        tokens = b""
        while count and not self.finish:
            tokens, count = tokens + self._next(), count - 1
        cut = len(self._held) if self.finish else max(len(self._held) - self._hold, 0)
        text, self._held = self._held[:cut], self._held[cut:]
        return tokens, text

    def _next(self):
        draw = self._state + self._counts * self.count + (self._dice.getrandbits(12) if self._dice else 0)
        token = _ITS_REST if self._last == _HALF_A_EURO else b" %03x" % (draw % 4096) if draw % 7 else _HALF_A_EURO
        self._state, self._last, self.count = zlib.crc32(token, self._state), token, self.count + 1
        self._unfinished += token
        if token != _HALF_A_EURO:
            self._held, self._unfinished = self._held + detokenize(self._unfinished), b""
        if self.count == self._limit:
            self.finish = "length"
        for stop in self._stops:
            if stop in self._held:
                self._held, self.finish, self.stop_reason = self._held.partition(stop)[0], "stop", stop
        return token


def words(prompt, weights=b"", count=4):
    """The text of each token of a greedy answer."""
    speaker = Speaker(tokenize(prompt), weights, {"max_tokens": count})
    return [speaker.say(1)[1] for _ in range(count)]
