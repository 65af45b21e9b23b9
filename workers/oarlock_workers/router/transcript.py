"""What a client has been sent, parsed. Only a stream that has broken gets one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from oarlock_workers.router.events import DATA, END

Event = dict[str, Any]


def parsed(events: bytes) -> Iterator[Event]:
    return (orjson.loads(event[len(DATA) :]) for event in events.split(END) if event.startswith(DATA + b"{"))


def encoded(event: Event) -> bytes:
    return DATA + orjson.dumps(event) + END


def text_of(choice: Event) -> str:
    return (choice["delta"].get("content") if "delta" in choice else choice.get("text")) or ""


def places(choice: Event) -> Iterator[tuple[str, Event, str]]:
    """Where a chunk's choice has text: the name of what it adds to, an object and its key. A call's id is random."""
    delta = choice.get("delta") or {}
    found = [("text", choice, "text"), ("finish", choice, "finish_reason")]
    found += [("text" if key == "content" else key, delta, key) for key in delta]
    for call in delta.get("tool_calls") or ():
        found += [(f"tool {call.get('index')} {key}", call["function"], key) for key in call.get("function") or ()]
    return ((name, holder, key) for name, holder, key in found if holder.get(key) and isinstance(holder[key], str))


def pieces(choice: Event) -> Iterator[tuple[str, str]]:
    return ((name, holder[key]) for name, holder, key in places(choice))


@dataclass
class Said:
    """One choice so far."""

    token_ids: list[int] = field(default_factory=list)
    texts: defaultdict[str, str] = field(default_factory=lambda: defaultdict(str))
    text_offset: int = 0
    """Where the next token starts, by the count of a completion's log probabilities."""

    def add(self, choice: Event) -> None:
        self.token_ids += choice.get("token_ids") or ()
        for name, text in pieces(choice):
            self.texts[name] += text
        if offsets := (choice.get("logprobs") or {}).get("text_offset"):
            self.text_offset = offsets[-1] + len(choice["logprobs"]["tokens"][-1])

    @property
    def size(self) -> int:
        return len(self.token_ids) + sum(map(len, self.texts.values()))


class Transcript:
    def __init__(self) -> None:
        self.head: Event = {}
        """The fields that every chunk repeats."""
        self.prompt_ids: list[int] | None = None
        self.choices: defaultdict[int, Said] = defaultdict(Said)
        self.has_usage = False

    def add(self, event: Event) -> None:
        if not self.head:
            self.head = {name: event[name] for name in ("id", "object", "created", "model") if name in event}
            self.prompt_ids = prompt_ids_in(event)
        self.has_usage |= not event["choices"]
        for choice in event["choices"]:
            self.choices[choice["index"]].add(choice)


def prompt_ids_in(event: Event) -> list[int] | None:
    holders = (event, *event["choices"])
    return next((each["prompt_token_ids"] for each in holders if each.get("prompt_token_ids")), None)
