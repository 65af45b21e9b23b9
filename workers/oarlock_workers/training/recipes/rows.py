"""A JSON Lines file of chats or texts. Every row is checked at the start, and only its place is kept in memory."""

import os
from array import array
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from oarlock_workers.training.errors import TrainingError

MAX_ROW_BYTES = 64 << 20
MAX_MESSAGES = 1000
_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = 'give each row "messages", "text", or "prompt" and "completion"'

Row = dict[str, Any]


class Rows:
    """Each item has `messages` (and perhaps `tools`), or `prompt` and `completion`; a text is a completion alone."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self._path = path
        self._starts, self._lengths, self._lines = array("q"), array("q"), array("q")
        self.examples: dict[tuple[str, ...], int] = {}
        """The first row for each of the first few sequences of roles, which a chat template may refuse."""
        try:
            with path.open("rb") as file:
                start = 0
                for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), b""), 1):
                    self._index(line, number, start)
                    start += len(line)
        except OSError as error:
            raise TrainingError("DataNotFound", f"can't read {name}: {error.strerror}") from None
        if not self._starts:
            raise TrainingError("InvalidData", f"{name} has no rows")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Row:
        with self._path.open("rb", buffering=0) as file:
            line = os.pread(file.fileno(), self._lengths[index], self._starts[index])
        try:
            return _parse(line.decode("utf-8-sig"))
        except ValueError as error:
            raise self.refuse(index, f"the file changed during training: {error}") from None

    def refuse(self, index: int, cause: str) -> TrainingError:
        return self._refuse_line(self._lines[index], cause)

    def _refuse_line(self, number: int, cause: str) -> TrainingError:
        return TrainingError("InvalidData", f"{self.name}, line {number}: {cause}")

    def _index(self, line: bytes, number: int, start: int) -> None:
        try:
            if len(line) > MAX_ROW_BYTES:
                raise ValueError(f"the row is longer than {MAX_ROW_BYTES >> 20} MiB")
            text = line.decode("utf-8-sig")
            if not text.strip():
                return
            row = _parse(text)
        except UnicodeDecodeError:
            raise self._refuse_line(number, "this is not UTF-8 text; save the file as UTF-8") from None
        except ValueError as error:
            raise self._refuse_line(number, str(error)) from None
        if len(self.examples) < 100:
            self.examples.setdefault(tuple(message["role"] for message in row.get("messages", ())), len(self))
        self._starts.append(start)
        self._lengths.append(len(line))
        self._lines.append(number)


def _parse(text: str) -> Row:
    try:
        row = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.pos + 1}; each line must be one whole JSON object") from None
    if not isinstance(row, dict):
        raise ValueError("each line must be one JSON object, with no list around them")
    # Exports of a table write null in the columns that a row doesn't use.
    row = {key: value for key, value in row.items() if value is not None}
    if "messages" in row:
        return {"messages": _messages(row["messages"]), "tools": row.get("tools")}
    if "prompt" in row and "completion" in row:
        if isinstance(row["prompt"], list) and isinstance(row["completion"], list):
            messages = _messages(row["prompt"] + row["completion"])
            return {"messages": messages, "tools": row.get("tools"), "context": len(row["prompt"])}
        return {"prompt": _text(row, "prompt", may_be_empty=True), "completion": _text(row, "completion")}
    if "text" in row:
        return {"prompt": "", "completion": _text(row, "text")}
    found = ", ".join(f'"{key[:40]}"' for key in list(row)[:8]) or "nothing"
    raise ValueError(f"the row has {found}; {_FORMS}")


def _text(row: Row, key: str, *, may_be_empty: bool = False) -> str:
    text = row[key]
    if not isinstance(text, str):
        raise ValueError(f'"{key}" must be a string')
    if not text.strip() and not may_be_empty:
        raise ValueError(f'"{key}" is empty')
    return text


def _messages(given: Any) -> list[Row]:
    if not isinstance(given, list):
        raise ValueError('"messages" must be a list of objects with "role" and "content"')
    if len(given) > MAX_MESSAGES:
        raise ValueError(f"the chat has {len(given)} messages; the limit is {MAX_MESSAGES}")
    messages = [_message(message, number) for number, message in enumerate(given, 1)]
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the chat has no assistant's message to learn from")
    return messages


def _message(message: Any, number: int) -> Row:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'message {number} must be an object with "role" and "content"')
    role, content = message["role"].strip().lower(), message.get("content")
    if role not in _ROLES:
        raise ValueError(f"message {number} has the role {message['role'][:40]!r}; the roles are {', '.join(_ROLES)}")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f'message {number} needs text as its "content"')
    return {key: value for key, value in message.items() if value is not None} | {"role": role, "content": content}
