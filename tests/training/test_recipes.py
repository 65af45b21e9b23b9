"""The recipes on a tiny Llama, under real agents."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from oarlock_workers.adapters import Catalog, CatalogInfo
from oarlock_workers.storage import Location
from oarlock_workers.training.errors import Interrupted
from oarlock_workers.training.recipes.config import RecipeSettings
from oarlock_workers.training.recipes.model import load_model
from oarlock_workers.training.recipes.outputs import Outputs
from tests.agent.harness import LocalJob
from tests.training.rig import ENVIRONMENT, run_ranks
from tests.training.tiny import CHAT, chat, save_model

MODULE = ["-m", "oarlock_workers.training.recipes"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def catalog(tmp_path):
    catalog = Catalog(Location(str(tmp_path / "catalog")))
    catalog.initialize(CatalogInfo(base_model="tiny/llama", max_rank=16))
    return catalog


@pytest.fixture
def environment(tmp_path, base, catalog):
    rows = [CHAT, chat("Bye", "Fair winds"), {"text": "Row, row"}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def environment(publish=None, export=None, **recipe):
        found = {
            "RECIPE": json.dumps({"batchSize": 3, "microBatchSize": 1, "learningRate": 0.01} | recipe),
            "MODEL_URI": base,
            "DATA_URI": tmp_path / "data.jsonl",
            "CATALOG_URI": tmp_path / "catalog",
            "PUBLISH": json.dumps(publish) if publish else "",
            "EXPORT_URI": tmp_path / export if export else "",
        }
        return ENVIRONMENT | {f"OARLOCK_{name}": str(value) for name, value in found.items()}

    return environment


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_lora_job_that_loses_a_worker_publishes_what_one_process_alone_trains(
    python, tmp_path, environment, catalog, layout
):
    recipe = {"epochs": 40, "learningRate": 0.003, "lora": {"rank": 4, "dropout": 0.1}}
    ((code, output),) = run_ranks([*python, *MODULE], 1, environment(export="alone", **recipe))
    assert code == 0, output
    recipe |= {"layout": layout, "activationCheckpointing": layout == "fsdp"}
    env = environment(publish={"adapter": "sailor", "everySteps": 2}, **recipe)
    with LocalJob([*python, *MODULE], tmp_path, min=2, env=env) as job:
        job.wait(lambda: job.status.published)
        job.kill_worker(job.trainers[0])
        assert job.wait_for_end().succeeded
        published = job.status.published

    last, *earlier = (entry for entry in catalog.history("sailor") if entry.action == "publish")
    assert (last.revision, last.lineage.step, last.lineage.job) == (published.revision, 40, "local")
    assert last.lineage.loss == pytest.approx(float(output.split("loss")[-1].split()[0]), abs=1e-3)
    assert earlier and last.lineage.generation > earlier[-1].lineage.generation
    catalog.download(last.revision, tmp_path / "served")
    weights = [load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("served", "alone")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)
    assert all(tensor.any() for tensor in weights[0].values())


def test_full_fine_tuning_under_fsdp_exports_a_model_that_gives_the_taught_answer(python, tmp_path, environment):
    env = environment(export="model", method="full", layout="fsdp", epochs=40, microBatchSize=2)
    for code, output in run_ranks([*python, *MODULE], 2, env):
        assert code == 0, output
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert model.config.architectures == ["LlamaForCausalLM"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    prompt = tokenizer.apply_chat_template(CHAT["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=9, do_sample=False)
    assert tokenizer.decode(answer[0]).endswith("assistant: Ahoy<end>")


MISTAKES = {
    "a missing model": ({}, {"OARLOCK_MODEL_URI": "/nowhere"}, "ModelNotFound", "/nowhere is not a folder"),
    "a missing file": ({}, {"OARLOCK_DATA_URI": "/no.jsonl"}, "DataNotFound", "/no.jsonl: No such file"),
    "a malformed row": ({}, {"OARLOCK_DATA_URI": __file__}, "InvalidData", "test_recipes.py, line 1: "),
    "too high a rank": ({"lora": {"rank": 32}}, {}, "PublishRefused", "above the catalog's maxRank of 16"),
    "an unknown layer": ({"lora": {"targetModules": ["q_proj", "vproj"]}}, {}, "InvalidRecipe", "names vproj"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_the_job_with_its_cause_and_no_restart(python, tmp_path, environment, mistake):
    recipe, variables, reason, cause = MISTAKES[mistake]
    env = environment(publish={"adapter": "sailor"}, **recipe) | variables
    with LocalJob([*python, *MODULE], tmp_path, env=env) as job:
        outcome = job.wait_for_end()
        assert job.status.restarts.user == 0
    assert (outcome.succeeded, outcome.reason) == (False, reason)
    assert cause in outcome.message


def test_a_worker_that_was_fenced_out_can_neither_publish_nor_export(tmp_path, monkeypatch, environment, catalog, base):
    settings = RecipeSettings()
    model = load_model(base, "base", settings)
    fenced_out = SimpleNamespace(link=SimpleNamespace(is_current=lambda _: False))
    run = SimpleNamespace(rank=0, step=5, generation=SimpleNamespace(number=1))
    for output in ({"publish": {"adapter": "sailor"}}, {"export": "exported"}):
        for name, value in environment(**output).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(Interrupted):
            Outputs(settings, str(base), fenced_out).finish(run, model, None, 1.0)
    assert not [entry for _, entry in catalog.names() if entry.state.serving]
    assert not list((tmp_path / "exported").iterdir())


def test_the_operator_can_import_the_settings_without_torch():
    check = "import sys, oarlock_workers.training.recipes.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
