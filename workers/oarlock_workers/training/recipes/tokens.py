"""Turns rows into tokens, and marks those to learn: the assistant's turns, a completion, or all of a text."""

import os
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence

from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.recipes.rows import Row, Rows

_PROBED_ROWS = 200


class Example(NamedTuple):
    tokens: torch.Tensor
    learned: torch.Tensor
    cut: bool


class Batch(NamedTuple):
    tokens: torch.Tensor
    attended: torch.Tensor
    learned: torch.Tensor


class Examples:
    def __init__(self, rows: Rows, tokenizer: Any, max_length: int) -> None:
        self._rows, self._tokenizer, self._max_length = rows, tokenizer, max_length

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        if "messages" in row:
            try:
                text, spans = self._render(row)
            except (TemplateError, ValueError, TypeError) as error:
                raise self._rows.refuse(index, f"the model's chat template can't take this chat: {error}") from None
        else:
            text = row["prompt"] + row["completion"]
            spans = [(len(row["prompt"]), len(text))]
        # A chat template writes its own special tokens.
        encoded = self._tokenizer(text, add_special_tokens="messages" not in row, return_offsets_mapping=True)
        tokens, places = list(encoded["input_ids"]), torch.tensor(encoded["offset_mapping"]).view(-1, 2)
        learned = torch.zeros(len(tokens), dtype=torch.bool)
        for start, end in spans:
            learned |= (places[:, 1] > start) & (places[:, 0] < end)
        if "messages" not in row and (ending := self._tokenizer.eos_token_id) is not None:
            if tokens[-1:] != [ending]:
                tokens.append(ending)
            learned = torch.cat([learned[: len(tokens) - 1], torch.tensor([True])])
        learned[0] = False  # Nothing comes before it to predict it from.
        limit = self._max_length
        return Example(torch.tensor(tokens[:limit]), learned[:limit], cut=len(tokens) > limit)

    def probe(self) -> str | None:
        """Tries rows from all over the file, so that a mistake shows now. Returns a warning, if there is one."""
        spread = range(0, len(self), -(-len(self) // _PROBED_ROWS))
        examples = [self[index] for index in {*spread, *self._rows.examples.values()}]
        limit = f"the limit of {self._max_length} tokens"
        if not any(example.learned.any() for example in examples):
            raise TrainingError("InvalidData", f"{self._rows.name}: nothing to learn comes within {limit}; raise it")
        cut = sum(example.cut for example in examples)
        return f"{self._rows.name}: {cut} of {len(examples)} rows tried are cut at {limit}" if cut else None

    def _render(self, row: Row) -> tuple[str, list[tuple[int, int]]]:
        """Few templates mark the assistant's text, so it is found by rendering the chat up to before and after it."""
        messages = row["messages"]

        def render(count: int, *, prompt: bool = False) -> str:
            text: str = self._tokenizer.apply_chat_template(
                messages[:count], tools=row["tools"], tokenize=False, add_generation_prompt=prompt
            )
            return text

        text, spans = render(len(messages)), []
        for place, message in enumerate(messages):
            if message["role"] != "assistant" or place < row.get("context", 0):
                continue
            through, content = render(place + 1), message["content"].strip()
            if place:
                start = len(os.path.commonprefix([render(place, prompt=True), text]))  # noqa: RUF071
            else:
                start = max(0, through.rfind(content))
            if text.startswith(through):
                spans.append((start, len(through)))
                continue
            # The template writes the last turn differently, for instance with its reasoning.
            ending = through[through.rfind(content) + len(content) :].split() or [""]
            if (end := text.find(ending[0], start)) < 0:
                raise ValueError(f"the end of message {place + 1} can't be found in the rendered chat")
            spans.append((start, max(end + len(ending[0]), start + len(content))))
        return text, spans


def collate(examples: list[Example]) -> Batch:
    """Pads on the right, where a causal model never looks, so any token does as padding."""
    tokens = [example.tokens for example in examples]
    return Batch(
        tokens=pad_sequence(tokens, batch_first=True),
        attended=pad_sequence([torch.ones_like(each) for each in tokens], batch_first=True),
        learned=pad_sequence([example.learned for example in examples], batch_first=True),
    )
