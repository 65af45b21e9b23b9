"""Two ways to go on with a stream whose engine has failed.

A `Continuation` gives another engine the prompt's and the answer's token ids as its prompt. That is right, also when
sampling, as long as nothing depends on where the answer began: a grammar, a parser's state and penalties all do.

A `Replay` runs the request again, and checks that it says exactly what the client already has. That is right for any
request, but succeeds only if it is deterministic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

import orjson

from oarlock_workers.engine.web import Refusal
from oarlock_workers.router.calls import Call, is_one_plain_answer
from oarlock_workers.router.transcript import Event, Said, Transcript, pieces, places, prompt_ids_in, text_of

Detokenize = Callable[[list[int]], Awaitable[str]]

# A field that isn't known to leave a continuation right rules one out, unless it is empty.
_CONTINUABLE = {
    *("model", "messages", "prompt", "stream", "stream_options", "n", "user", "metadata", "store", "cache_salt"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "logit_bias", "allowed_token_ids"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("logprobs", "top_logprobs", "logprob_token_ids", "return_token_ids", "return_tokens_as_token_ids"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "stream_interval"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens", "documents", "reasoning_effort"),
    *("chat_template", "chat_template_kwargs", "truncate_prompt_tokens", "truncation_side", "include_reasoning"),
    *("tool_choice", "parallel_tool_calls", "length_penalty", "service_tier", "prompt_cache_key", "safety_identifier"),
}
_NOT_FOR_CONTINUATION = ("stop", "truncate_prompt_tokens", "truncation_side", "max_completion_tokens")
_COUNTS = ("max_tokens", "max_completion_tokens", "min_tokens")
_PLAIN_TEXT = {"role", "text", "finish"}
_COMPLETION_MAX_TOKENS = 16
_SEAM_TOKENS = 16
_CHECKED_CHARACTERS = 8
_UNFINISHED = "\ufffd"


class Mismatch(Refusal):
    """This way of going on can't give the rest of the same answer."""

    def __init__(self) -> None:
        super().__init__(502, "engine_failed", "the engine failed, and no other could go on with the same answer")


class Replay:
    way = "replayed"
    ended = False

    def __init__(self, call: Call, transcript: Transcript) -> None:
        self._call, self._transcript = call, transcript
        self._again: defaultdict[int, Said] = defaultdict(Said)
        self._behind = {index: said.size for index, said in transcript.choices.items() if said.size}

    async def request(self, _: Detokenize) -> bytes:
        return self._call.encoded

    def translate(self, event: Event) -> Event | None:
        if not event["choices"]:
            return None if self._behind or self._transcript.has_usage else event | self._transcript.head
        fresh = [choice for choice in event["choices"] if not self._repeats(choice)]
        return event | self._transcript.head | {"choices": fresh} if fresh else None

    def closing(self) -> list[Event]:
        if self._behind:
            raise Mismatch
        return []

    def _repeats(self, choice: Event) -> bool:
        """Takes out what the client has, and tells whether that was all. A busy engine joins tokens into one chunk."""
        if (index := choice["index"]) not in self._behind:
            return False
        said, again, ids = self._transcript.choices[index], self._again[index], choice.get("token_ids") or []
        known_ids = said.token_ids[len(again.token_ids) : len(again.token_ids) + len(ids)]
        if ids[: len(known_ids)] != known_ids:
            raise Mismatch
        again.token_ids += known_ids
        for name, holder, key in [*places(choice)]:
            start = len(again.texts[name])
            known = said.texts.get(name, "")[start : start + len(holder[key])]
            if not holder[key].startswith(known):
                raise Mismatch
            again.texts[name] += known
            holder[key] = holder[key][len(known) :] or (None if key in ("finish_reason", "name") else "")
        if again.size == self._behind[index]:
            del self._behind[index]
        if len(ids) == len(known_ids) and not any(pieces(choice)):
            return True
        if index in self._behind:
            raise Mismatch
        _drop_first_tokens(choice, len(known_ids))
        for call in choice.get("delta", {}).get("tool_calls") or ():
            if said.texts.get(f"tool {call.get('index')} name"):
                call.pop("id", None)
        return False


def _drop_first_tokens(choice: Event, count: int) -> None:
    choice["token_ids"] = choice.get("token_ids") and choice["token_ids"][count:]
    if "prompt_token_ids" in choice:
        choice["prompt_token_ids"] = None
    if logprobs := choice.get("logprobs"):
        choice["logprobs"] = {name: values and values[count:] for name, values in logprobs.items()}


class Continuation:
    """An engine sees only stop strings that begin after the seam, so from there on they are matched here."""

    way = "continued"

    @staticmethod
    def suits(call: Call, body: dict[str, Any], transcript: Transcript) -> bool:
        said = transcript.choices[0]
        unknown = any(value for name, value in body.items() if name not in _CONTINUABLE and value != {"type": "text"})
        return (
            bool(transcript.prompt_ids)
            and is_one_plain_answer(body)
            and not (unknown or call.prompt.has_media or body.get("include_reasoning") is False)
            and not (body.get("stop") and body.get("include_stop_str_in_output"))
            and all(isinstance(body.get(name), int | None) for name in _COUNTS)
            and said.texts.keys() <= _PLAIN_TEXT
            and bool(said.token_ids or not said.texts["text"])
        )

    def __init__(self, call: Call, transcript: Transcript) -> None:
        self._body, self._transcript, self._said = call.body, transcript, transcript.choices[0]
        self._chat = transcript.head.get("object") != "text_completion"
        self._limit = call.max_tokens or (None if self._chat else _COMPLETION_MAX_TOKENS)
        logprobs = self._body.get("logprobs")  # In a completion it is a count, and 0 asks for the chosen token's.
        self._shows_tokens = not call.hides_token_ids or not (logprobs is None or logprobs is False)
        stop = self._body.get("stop") or []
        self._stops: list[str] = [stop] if isinstance(stop, str) else stop
        self._hold = max(map(len, self._stops), default=1) - 1
        self._held = ""
        self._prompt_ids = transcript.prompt_ids or []
        self._sent_ids: list[int] | None = None
        self._text_offset = self._said.text_offset
        self.ended = bool(self._said.texts["finish"])
        """Whether the engine has nothing more to give."""

    async def request(self, detokenize: Detokenize) -> bytes:
        await self._find_seam(detokenize)
        body = {name: value for name, value in self._body.items() if name not in _NOT_FOR_CONTINUATION}
        done = len(self._said.token_ids)
        self._sent_ids = self._prompt_ids + self._said.token_ids
        body["min_tokens"] = max((body.get("min_tokens") or 0) - done, 0)
        if self._limit:
            body["max_tokens"] = self._limit - done
        ids = {"kv_transfer_params": {"prompt_token_ids": self._sent_ids}} if self._chat else {"prompt": self._sent_ids}
        return orjson.dumps(body | ids)

    async def _find_seam(self, detokenize: Detokenize) -> None:
        """Text lags behind tokens: by an unfinished character, and by as much as could begin a stop string."""
        ids, sent = self._said.token_ids, self._said.texts["text"]
        start = max(len(ids) - _SEAM_TOKENS - 4 * self._hold, 0)
        for end in range(len(ids), max(len(ids) - _SEAM_TOKENS // 2, -1), -1):
            text = await detokenize(ids[start:end]) if end else ""
            if not text.endswith(_UNFINISHED):
                break
        else:
            raise Mismatch
        cut = max(len(text) - self._hold, 0)
        # The two differ if the end has a special token, which is left out of text, or a parser has kept text back.
        checked = min(cut, len(sent), _CHECKED_CHARACTERS)
        agrees = text[cut - checked : cut] == sent[len(sent) - checked :] and bool(sent or not text[:cut].strip())
        if not (agrees or (self._body.get("ignore_eos") and not self._hold)) or (end < len(ids) and self._shows_tokens):
            raise Mismatch
        del ids[end:]
        self._held = text[cut:]

    def translate(self, event: Event) -> Event | None:
        if self._sent_ids is not None:
            if prompt_ids_in(event) != self._sent_ids:  # Some versions take ids for a chat only with a flag.
                raise Mismatch
            self._sent_ids = None
        if self.ended or not event["choices"] or event["choices"][0].get("delta", {}).get("role"):
            return None
        (choice,) = event["choices"]
        if any(name not in _PLAIN_TEXT for name, _ in pieces(choice)):
            raise Mismatch
        tokens = len(self._said.token_ids) + len(choice.get("token_ids") or ())
        text = self._release(text_of(choice), choice, tokens)
        choice |= {"delta": {"content": text}} if self._chat else {"text": text, "prompt_token_ids": None}
        if (logprobs := choice.get("logprobs")) and "text_offset" in logprobs:
            logprobs["text_offset"] = [offset + self._text_offset for offset in logprobs["text_offset"]]
        self.ended = bool(choice.get("finish_reason"))
        return event | self._transcript.head | ({"usage": self._usage(tokens)} if event.get("usage") else {})

    def closing(self) -> list[Event]:
        if not self.ended:
            raise Mismatch
        if self._transcript.has_usage or not (self._body.get("stream_options") or {}).get("include_usage"):
            return []
        return [self._transcript.head | {"choices": [], "usage": self._usage(len(self._said.token_ids))}]

    def _release(self, new: str, choice: Event, tokens: int) -> str:
        text, seen = self._held + new, len(self._held)
        if tokens > (self._body.get("min_tokens") or 0):
            starts = ((text.find(stop, max(seen + 1 - len(stop), 0)), stop) for stop in self._stops)
            if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                _, start, stop = min(found, key=lambda each: each[0])
                choice |= {"finish_reason": "stop", "stop_reason": stop}
                return text[:start]
        cut = len(text) if choice.get("finish_reason") else max(len(text) - self._hold, 0)
        self._held = text[cut:]
        return text[:cut]

    def _usage(self, tokens: int) -> dict[str, int]:
        prompt = len(self._prompt_ids)
        return {"prompt_tokens": prompt, "total_tokens": prompt + tokens, "completion_tokens": tokens}
