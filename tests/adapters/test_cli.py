import json

import pytest
from click.testing import CliRunner

from oarlock.cli.main import main
from oarlock_workers.adapters import Lineage
from tests.adapters.folders import peft_folder


@pytest.fixture
def run(catalog):
    def run(*arguments, status=0):
        arguments = ["adapters", *map(str, arguments), "--storage", catalog.location.uri]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def test_an_adapters_life_from_the_command_line(run, tmp_path):
    def state(*arguments):
        return json.loads(run(*arguments, "-o", "json").stdout)

    assert (run("list").stdout, state("list")) == ("", {"items": []})
    old = state("publish", "billing", peft_folder(tmp_path / "1", 1))["current"]
    new = state("publish", "billing", peft_folder(tmp_path / "2", 2), "--share", "0")["staged"]
    assert (
        run("promote", "billing", "--share", "10%").stdout == f"billing: {old[:12]} is current, {new[:12]} gets 10%\n"
    )
    assert run("list").stdout.splitlines()[1].split()[:4] == ["billing", old[:12], new[:12], "(10%)"]
    assert state("promote", "billing")["current"] == new
    assert state("rollback", "billing")["current"] == old
    assert state("promote", f"billing@{new[:12]}")["current"] == new
    actions = [entry["action"] for entry in state("history", "billing", "--limit", "3")["items"]]
    assert actions == ["promote", "rollback", "promote"]
    assert "0 revisions removed, 2 kept" in run("gc", "--keep", "0").stderr
    assert "1 revisions to remove" in run("gc", "--keep", "0", "--grace", "0", "--dry-run").stderr
    assert state("gc", "billing", "--keep", "0", "--grace", "0s")["items"][0]["removed"] == [old]
    assert "is deleted" in run("delete", "billing").stdout
    assert state("list") == {"items": []}


def test_a_bulk_publish_names_what_it_refuses_and_can_be_repeated(run, tmp_path):
    for number in range(5):
        peft_folder(tmp_path / "all" / f"a{number}", number, use_dora=number == 2)
    peft_folder(tmp_path / "all" / "not a name")
    (tmp_path / "all" / ".git").mkdir()
    (tmp_path / "all" / "README.md").touch()
    first = run("publish", "--all", tmp_path / "all", status=1).stderr
    assert "a2: the adapter sets use_dora" in first
    assert "6 of 6" in first
    assert "4 published, 0 unchanged, 2 refused" in first
    again = run("publish", "--all", tmp_path / "all", "b", tmp_path / "all" / "a0", "-o", "json", status=1)
    assert "1 published, 4 unchanged, 2 refused" in again.stderr
    assert sum("error" in item for item in json.loads(again.stdout)["items"]) == 2
    assert [line.split()[0] for line in run("list", "a").stdout.splitlines()] == ["NAME", "a0", "a1", "a3", "a4"]
    assert "2 deleted, 1 refused" in run("delete", "a0", "a1", "a2", status=1).stderr


def test_the_history_shows_lineage_and_causes_as_plain_text(run, catalog, publish):
    old, bad = publish(1, Lineage(job="teach", step=40, loss=0.123456)), publish(2)
    catalog.reject("billing", 2, bad, "it broke\n\x1b[2J", old)
    _, rejected, _, first = run("history", "billing").stdout.splitlines()
    assert rejected.endswith(f"{bad[:12]} failed: it broke  [2J")
    assert first.endswith("job teach, step 40, loss 0.1235")
    assert f"{bad[:12]} failed: it broke" in run("list").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["publish", "billing"], 2, "give a NAME and a SOURCE"),
        (["publish", "a", "x", "a", "y"], 2, "a is named 2 times"),
        (["publish", "../a", "x"], 1, "is not an adapter name"),
        (["publish", "a", "org/repo"], 1, "write hf://org/repo"),
        (["publish", "a", "gs://bucket/a"], 1, "neither a path nor an s3://"),
        (["promote", "a", "--share", "nan"], 2, "from 0 to 100"),
        (["rollback", "nobody"], 1, "there is no adapter nobody"),
        (["history", "nobody"], 1, "there is no adapter nobody"),
        (["gc", "nobody"], 1, "there is no adapter nobody"),
        (["gc", "--grace", "5"], 2, "not a duration"),
        (["gc", "--grace", "99999d"], 1, "at most 100 years"),
        (["list", "--catalog", "support"], 2, "not both"),
    ],
)
def test_a_mistake_is_named(run, arguments, status, cause):
    assert cause in run(*arguments, status=status).stderr
