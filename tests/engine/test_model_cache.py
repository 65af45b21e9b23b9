import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock_workers.engine import model_cache
from oarlock_workers.engine.model_cache import ModelCache, held
from oarlock_workers.models import ModelError
from oarlock_workers.storage import Location
from tests.support.s3 import s3_server
from tests.support.sealed import sealed


def at(commit):
    return f"hf://example/tiny@{commit * 40}"


@pytest.fixture
def downloads(monkeypatch):
    """Stands in for the network. A model is 1,000 bytes; the first download of commit f breaks off."""
    made = []

    def fetch_model(uri, cache):
        made.append(uri)
        cache.mkdir(exist_ok=True)
        (cache / "model.safetensors").write_bytes(b"w" * 1000)
        if uri == at("f") and made.count(uri) == 1:
            raise ModelError("the connection broke")
        return cache

    monkeypatch.setattr(model_cache, "fetch_model", fetch_model)
    return made


def test_pods_that_start_together_download_once(tmp_path, downloads):
    with ThreadPoolExecutor(8) as pods:
        (entry,) = set(pods.map(lambda _: ModelCache(tmp_path, 10**6).fetch(at("a")), range(8)))
    assert (downloads, (entry / "model" / "model.safetensors").stat().st_size) == ([at("a")], 1000)


def test_a_download_that_broke_off_is_never_taken_for_whole(tmp_path, downloads):
    with pytest.raises(ModelError):
        ModelCache(tmp_path, 10**6).fetch(at("f"))
    ModelCache(tmp_path, 10**6).fetch(at("f"))
    assert downloads == [at("f")] * 2


def test_the_longest_unused_model_goes_first_but_none_that_is_held_or_just_fetched(tmp_path, downloads):
    cache = ModelCache(tmp_path, 3500)
    entries = {commit: cache.fetch(at(commit)) for commit in "abcd"}
    assert all(entry.exists() for entry in entries.values())
    for age, commit in enumerate("abc"):
        os.utime(entries[commit], (age, age))
    with held(entries["a"]):
        cache.fetch(at("d"))
    assert [commit for commit, entry in entries.items() if entry.exists()] == ["a", "c", "d"]


@sealed
def test_a_model_in_s3_is_fetched_again_only_when_its_objects_change(tmp_path, monkeypatch):
    with s3_server() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(f"OARLOCK_MODEL_{name}", value)
        uri, cache = f"s3://{s3.bucket}/tiny", ModelCache(tmp_path, 10**6)
        bucket = Location(uri, environ=s3.env)
        bucket.write("model.safetensors", b"first")
        first = cache.fetch(uri)
        (first / "model" / "kept").touch()
        bucket.write("README.md", b"no part of the model")
        assert (cache.fetch(uri) / "model" / "kept").exists()
        bucket.write("model.safetensors", b"other")
        second = cache.fetch(uri)
    assert [(each / "model" / "model.safetensors").read_bytes() for each in (first, second)] == [b"first", b"other"]
