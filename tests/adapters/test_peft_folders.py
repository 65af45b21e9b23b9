import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from oarlock_workers.adapters import AdapterError, Catalog, CatalogInfo
from oarlock_workers.storage import Location
from tests.adapters.folders import BASE, MODULES, peft_folder

QUERY = "model.layers.0.self_attn.q_proj"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def catalog(tmp_path):
    catalog = Catalog(Location(str(tmp_path / "catalog")))
    catalog.initialize(CatalogInfo(base_model=BASE, max_rank=8, modules=MODULES))
    return catalog


def test_an_adapter_that_peft_saved_is_taken_and_peft_reads_it_back(tmp_path):
    import peft
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    weights = {name.removesuffix(".weight"): value for name, value in model.state_dict().items() if value.ndim == 2}
    catalog = Catalog(Location(str(tmp_path / "catalog")))
    catalog.initialize(CatalogInfo(base_model=BASE, modules={name: each.shape for name, each in weights.items()}))
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False), "x")
    tuned.save_pretrained(tmp_path / "saved")

    catalog.download(catalog.publish("billing", tmp_path / "saved").revision, tmp_path / "loaded")
    loaded = peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM(config), tmp_path / "loaded", "x")
    ours = {name: value for name, value in tuned.state_dict().items() if "lora_" in name}
    assert len(ours) == 28
    assert all(torch.equal(value, loaded.state_dict()[name]) for name, value in ours.items())


def test_the_same_adapter_has_one_digest_however_it_was_saved(catalog, tmp_path):
    clean = catalog.publish("clean", peft_folder(tmp_path / "clean")).revision
    names = [BASE.upper(), "/models/tiny", None, "/cache/models--example--tiny/snapshots/abc", "./tiny"]
    for index, (name, encoding) in enumerate(zip(names, ["utf-8-sig", "utf-16", *["utf-8"] * 3], strict=True)):
        folder = peft_folder(tmp_path / f"run {index}" / "default", base_model_name_or_path=name)
        config = json.loads((folder / CONFIG).read_text())
        (folder / CONFIG).write_text(json.dumps(dict(reversed(config.items())), indent=4), encoding, newline="\r\n")
        for extra in ("README.md", "training_args.bin", "adapter_model.bin", ".DS_Store"):
            (folder / extra).write_text("not read")
        assert catalog.publish("messy", folder.parent).revision == clean
    assert len(list(catalog.location.keys("revisions"))) == 4  # one copy for each name


def tensors(**shapes):
    return {f"base_model.model.{QUERY}.lora_{side}.weight": np.zeros(shape) for side, shape in shapes.items()}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base_model_name_or_path": "other/model"}, "trained on other/model"),
        ({"base_model_name_or_path": "/hub/models--other--model/snapshots/1"}, "trained on other/model"),
        ({"rank": 16}, "above the catalog's maxRank of 8"),
        ({"r": 4}, "don't have the rank 4"),
        ({"r": "2"}, "positive integer"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"q_proj": 16}}, "above the catalog's maxRank"),
        ({"alpha_pattern": ["q_proj"]}, "must be an object"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model too"),
        ({"modules": {QUERY: (16, 8)}}, "is 16x8 in the adapter, but 8x16"),
        ({"modules": {"transformer.h.0.attn.c_attn": (8, 16)}}, "has no layer transformer.h.0"),
        ({"modules": {"layers.0.self_attn.q_proj": (8, 16)}}, "has no layer layers.0"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"modules": {QUERY: (8, 32)}}, "is 8x32 in the adapter, but 8x16"),
        ({"modules": {"model.layers.7.self_attn.q_proj": (8, 16)}}, "has no layer model.layers.7"),
        ({"modules": {"_orig_mod." + QUERY: (8, 16)}}, "would ignore"),
        ({"tensors": tensors(A=(2, 16))}, "lacks its lora_B"),
        ({"tensors": tensors(A=(0,), B=(0,))}, "shards gathered"),
        ({"tensors": {"lm_head.weight": np.zeros((2, 2))}}, "not a LoRA tensor"),
        ({"tensors": {}}, "no LoRA tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(catalog, tmp_path, options, cause):
    with pytest.raises(AdapterError, match=cause):
        catalog.publish("billing", peft_folder(tmp_path / "peft", **options))
    assert list(catalog.location.keys()) == ["catalog.json"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "is a pickle"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"\x80\x04\x95 a pickle by another name"), "not a safetensors"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.example/spec/v1\n"), "git lfs pull"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-4]), "cut short"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b""), "not a safetensors"),
        (lambda folder: (folder / WEIGHTS).write_bytes((7).to_bytes(8, "little") + b'{"a":1}'), "damaged"),
        (lambda folder: (folder / CONFIG).write_text("[" * 100_000), "not valid JSON"),
        (lambda folder: (folder / CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda folder: (folder / CONFIG).write_text(" " * (5 << 20)), "over the limit"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_spoiled_folder_is_refused_with_the_cause(catalog, tmp_path, spoil, cause):
    spoil(folder := peft_folder(tmp_path / "peft"))
    with pytest.raises(AdapterError, match=cause):
        catalog.publish("billing", folder)


def test_the_publisher_can_vouch_for_a_copy_of_the_base_model(catalog, tmp_path):
    folder = peft_folder(tmp_path / "peft", base_model_name_or_path="mirror/tiny-4bit")
    assert catalog.publish("billing", folder, base_model=BASE).sequence == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -60000.0])
def test_weights_that_are_not_finite_are_refused_and_large_ones_are_not(catalog, tmp_path, dtype, value):
    folder = peft_folder(tmp_path / "peft")
    weights = {name: each.astype(dtype) for name, each in tensors(A=(2, 16), B=(8, 2)).items()}
    [*weights.values()][1][7, 1] = value
    save_file(weights, folder / WEIGHTS)
    if np.isfinite(value):
        assert catalog.publish("billing", folder).sequence == 1
    else:
        with pytest.raises(AdapterError, match="weight holds NaN or infinite"):
            catalog.publish("billing", folder)


def test_a_revision_is_named_as_sha256sum_would_and_keeps_the_order_of_its_patterns(catalog, tmp_path):
    patterns = {"v_proj": 8, ".*": 4}
    revision = catalog.publish("billing", peft_folder(tmp_path / "peft", alpha_pattern=patterns)).revision
    catalog.download(revision, loaded := tmp_path / "loaded")
    sums = "".join(
        f"{hashlib.sha256((loaded / name).read_bytes()).hexdigest()}  {name}\n" for name in (CONFIG, WEIGHTS)
    )
    assert hashlib.sha256(sums.encode()).hexdigest() == revision
    assert [*json.loads((loaded / CONFIG).read_text())["alpha_pattern"]] == [*patterns]


@pytest.mark.parametrize(
    "base",
    [
        {name.removeprefix("model."): widths for name, widths in MODULES.items()},
        dict.fromkeys(MODULES),
        {"language_model.model.layers.0.self_attn.q_proj": (8, 16)},
        {},
    ],
    ids=["without its outer name", "quantized", "multimodal", "unknown"],
)
def test_a_base_model_that_is_stored_another_way_takes_its_adapters(tmp_path, base):
    catalog = Catalog(Location(str(tmp_path / "catalog")))
    catalog.initialize(CatalogInfo(base_model=BASE, modules=base))
    assert catalog.publish("billing", peft_folder(tmp_path / "peft")).sequence == 1
