"""Reading a data file, and choosing the tokens to learn."""

import json
import re

import pytest

from oarlock_workers.training import TrainingError
from oarlock_workers.training.recipes.rows import Rows
from oarlock_workers.training.recipes.tokens import Examples
from tests.training.tiny import CHAT, TEMPLATE, chat, make_tokenizer

ROWS = [CHAT, {"text": "Füße\u2028und"}, {"prompt": "1+1=", "completion": "2"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, content):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Rows(path, "data.jsonl")


def learned(tmp_path, row, template=TEMPLATE, max_length=500):
    tokenizer = make_tokenizer(template)
    examples = Examples(read(tmp_path, json.dumps(row)), tokenizer, max_length)
    examples.probe()
    return tokenizer.decode(examples[0].tokens[examples[0].learned])


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        "\n \n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace('"user"', '"User"'),
        CLEAN.replace('{"text"', '{"messages": null, "id": 7, "text"'),
        CLEAN.replace('"content": "Hi"', '"content": [{"type": "text", "text": "Hi"}]'),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    clean = list(read(tmp_path, CLEAN))
    assert len(clean) == 3 and saved != CLEAN
    assert list(read(tmp_path, saved)) == clean


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"text": "a', "each line must be one whole JSON object"),
        ('[{"text": "a"}]', "no list around them"),
        ('{"conversations": []}', 'the row has "conversations"; give each row "messages"'),
        ('{"text": 5}', '"text" must be a string'),
        ('{"text": " "}', '"text" is empty'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant's message"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "message 1 has the role 'gpt'"),
        ('{"messages": [{"role": "assistant"}]}', "message 1 needs text"),
        pytest.param(json.dumps(chat(*"ab" * 501)), "the limit is 1000", id="too many messages"),
        pytest.param("[" * 100_000, "one whole JSON object", id="too deep"),
        ('{"text": "ü"}'.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_malformed_row_is_refused_with_its_file_and_line(tmp_path, line, complaint):
    with pytest.raises(TrainingError, match=f"^data.jsonl, line 5: .*{re.escape(complaint)}"):
        read(tmp_path, f"{CLEAN}\n".encode() + (line if isinstance(line, bytes) else line.encode()))


def test_only_the_assistants_turns_a_completion_or_a_whole_text_is_learned(tmp_path):
    assert learned(tmp_path, chat("Yes", "Yes", "More?", "Nö")) == "Yes<end>Nö<end>"
    turns = chat("a", "b", "c", "d")["messages"]
    assert learned(tmp_path, {"prompt": turns[:3], "completion": turns[3:]}) == "d<end>"
    assert learned(tmp_path, {"prompt": "1+1=", "completion": "2"}) == "2<end>"
    assert learned(tmp_path, {"text": "rowing"}) == "owing<end>"
    assert learned(tmp_path, {"text": "a long text, which is cut"}, max_length=8) == " long t"


def test_turns_are_found_under_a_template_that_writes_the_last_one_differently(tmp_path):
    thinking = TEMPLATE.replace("{{ m.content }}", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}")
    assert learned(tmp_path, chat("a", "one", "b", "two"), thinking) == "one<end>(hm)two<end>"


def test_what_the_model_cannot_learn_from_is_refused_at_the_start(tmp_path):
    with pytest.raises(TrainingError, match=r"line 1: the model's chat template can't take this chat: no users"):
        learned(tmp_path, CHAT, "{{ raise_exception('no users') }}")
    with pytest.raises(TrainingError, match=r"line 1: .*chat_template is not set"):
        learned(tmp_path, CHAT, None)
    with pytest.raises(TrainingError, match="nothing to learn comes within the limit of 8 tokens"):
        learned(tmp_path, CHAT, max_length=8)
