import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_workers.adapters import AdapterError, Catalog, CatalogInfo, CorruptRevision, Lineage, UnknownAdapter
from oarlock_workers.adapters.__main__ import _check_exclusive_writes
from oarlock_workers.models import fetch_model
from oarlock_workers.storage import Location, ObjectNotFound, StorageError
from tests.adapters.folders import BASE, MODULES, peft_folder
from tests.support.s3 import s3_server
from tests.support.sealed import sealed

INFO = CatalogInfo(base_model=BASE, modules=MODULES)


def new_catalog(uri, location=Location, **options):
    catalog = Catalog(location(str(uri), **options))
    catalog.initialize(INFO)
    return catalog


@pytest.fixture
def catalog(tmp_path):
    return new_catalog(tmp_path / "catalog")


class Counting(Location):
    """Counts calls that reach the storage, and kills its process before write number `die_at`."""

    calls = writes = 0
    die_at = None

    def _key(self, key):
        self.calls += 1
        return super()._key(key)

    def _writing(self, key):
        if self.writes == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.writes += 1
        return super()._writing(key)


def publish_until_killed(uri, environ, folder, die_at):
    location = Counting(uri, environ=environ)
    location.die_at = die_at
    Catalog(location).publish("billing", folder)


def check_racing_publishers(uri, environ, tmp_path):
    new_catalog(uri, environ=environ)
    folders = [peft_folder(tmp_path / f"racer-{seed}", seed) for seed in range(24)]

    def publish(folder):
        return Catalog(Location(uri, environ=environ)).publish("billing", folder)

    with ThreadPoolExecutor(8) as pool:
        entries = sorted(pool.map(publish, folders), key=lambda entry: -entry.sequence)
    assert [entry.sequence for entry in entries] == list(range(24, 0, -1))
    assert list(Catalog(Location(uri, environ=environ)).history("billing")) == entries


def check_killed_publishers(uri, environ, tmp_path):
    catalog = new_catalog(uri, environ=environ)
    catalog.publish("billing", peft_folder(tmp_path / "first", 100))
    exits, changes = [], []
    while 0 not in exits:
        before = catalog.resolve("billing")
        arguments = (uri, environ, peft_folder(tmp_path / f"victim-{len(exits)}", len(exits)), len(exits))
        process = multiprocessing.get_context("spawn").Process(target=publish_until_killed, args=arguments)
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        exits.append(process.exitcode)
        changes.append(catalog.resolve("billing") != before)
        catalog.download(catalog.resolve("billing"), tmp_path / f"loaded-{len(exits)}")
    assert changes == [False] * (len(exits) - 2) + [True, True]  # only the hint is written after the commit
    assert [entry.sequence for entry in catalog.history("billing")] == [3, 2, 1]


def test_racing_publishers_lose_no_update(tmp_path):
    check_racing_publishers(str(tmp_path / "catalog"), {}, tmp_path)


def test_a_publisher_killed_at_any_write_leaves_the_catalog_whole(tmp_path):
    check_killed_publishers(str(tmp_path / "catalog"), {}, tmp_path)


@sealed
def test_all_of_it_holds_on_a_real_s3_server(tmp_path):
    with s3_server() as s3:
        root = f"s3://{s3.bucket}"
        _check_exclusive_writes(Location(root, environ=s3.env))
        check_racing_publishers(f"{root}/racing", s3.env, tmp_path)
        check_killed_publishers(f"{root}/killed é", s3.env, tmp_path)
        assert [name for name, _ in Catalog(Location(f"{root}/killed é/", environ=s3.env)).names()] == ["billing"]

        own = {f"OARLOCK_MODEL_{name}": f"{value}\n" for name, value in s3.env.items()}
        environ = own | {"AWS_ACCESS_KEY_ID": "another", "AWS_SECRET_ACCESS_KEY": "role's", "AWS_SESSION_TOKEN": "x"}
        model = Location(f"{root}/model", role="MODEL", environ=environ)
        weights = os.urandom(12 << 20)  # more than one part of an upload
        for key, data in (("model.safetensors", weights), ("config.json", b"{}"), ("pytorch_model.bin", b"pickle")):
            model.write(key, data)
        folder = fetch_model(f"{root}/model", tmp_path / "cache", env=environ)
        assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
        assert (folder / "model.safetensors").read_bytes() == weights

        with pytest.raises(ObjectNotFound):
            model.read("nothing")
        with pytest.raises(StorageError, match=r"403|SignatureDoesNotMatch"):
            Location(root, environ=s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}).read("model/config.json")
        with pytest.raises(StorageError, match="bucket does not exist"):
            Location("s3://absent/x", environ=s3.env).read("catalog.json")


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(steps=st.lists(st.tuples(st.sampled_from(["a", "A", "a.json"]), st.integers(-2, 3)), max_size=12))
def test_a_name_behaves_as_a_stack_of_revisions(tmp_path_factory, steps):
    root = tmp_path_factory.mktemp("stack")
    catalog, stacks = new_catalog(root / "catalog"), {}
    for name, seed in steps:
        stack = stacks.get(name, [])
        if seed >= 0:
            revision = catalog.publish(name, peft_folder(root / str(seed), seed)).revision
            stacks[name] = stack if stack[-1:] == [revision] else [*stack, revision]
        elif len(stack) > 1:
            undone = stack.pop()
            catalog.rollback(name)
            assert catalog.resolve(name, undone[:12]) == undone
        else:
            with pytest.raises(AdapterError):
                catalog.rollback(name)
        assert {name: entry.revision for name, entry in catalog.names()} == {n: s[-1] for n, s in stacks.items()}


def test_the_work_of_resolving_and_publishing_does_not_grow_with_names_or_history(tmp_path):
    catalog = new_catalog(tmp_path / "catalog", Counting)
    folders = [peft_folder(tmp_path / str(seed), seed) for seed in range(4)]

    def cost(folder):
        before = catalog.location.calls
        catalog.resolve("billing", catalog.publish("billing", folder).revision)
        catalog.resolve("billing")
        return catalog.location.calls - before

    catalog.publish("billing", folders[0])
    small = cost(folders[2])
    for index in range(40):
        catalog.publish("billing", folders[index % 2])
        catalog.publish(f"other-{index}", folders[0])
    assert cost(folders[3]) == small


def test_a_rollback_can_name_its_revision_and_keeps_its_lineage(catalog, tmp_path):
    entries = [
        catalog.publish("billing", peft_folder(tmp_path / str(n), n), Lineage(job="j", step=n)) for n in range(3)
    ]
    back = catalog.rollback("billing", entries[0].revision[:12])
    assert (back.action, back.sequence, back.revision, back.lineage.step) == ("rollback", 4, entries[0].revision, 0)
    with pytest.raises(UnknownAdapter, match="has no revision"):
        catalog.rollback("billing", "0" * 12)


def test_a_replaced_generation_of_a_job_cannot_publish(catalog, tmp_path):
    def publish(seed, **lineage):
        return catalog.publish("billing", peft_folder(tmp_path / str(seed), seed), Lineage(job="j", **lineage))

    current = publish(1, job_uid="u", generation=5)
    with pytest.raises(AdapterError, match="replaced by a newer one"):
        publish(2, job_uid="u", generation=4)
    with pytest.raises(AdapterError, match="diverged"):
        publish(2, job_uid="u", generation=5, loss=float("nan"))
    assert catalog.current("billing") == current
    assert publish(2, job_uid="a later job", generation=1).sequence == 2


def test_a_commit_whose_reply_was_lost_counts_once(tmp_path):
    class LosesReplies(Location):
        def create(self, key, data):
            return super().create(key, data) and "/log/" not in key

    catalog = new_catalog(tmp_path / "catalog", LosesReplies)
    first = catalog.publish("billing", peft_folder(tmp_path / "1", 1))
    catalog.publish("billing", peft_folder(tmp_path / "2", 2))
    catalog.publish("billing", peft_folder(tmp_path / "3", 3))
    assert catalog.rollback("billing").sequence == 4
    assert catalog.resolve("billing") != first.revision


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", "/a", ".a", "a@b", "a b", "a\n", "é", "x" * 129])
def test_names_that_could_escape_a_path_are_refused(catalog, tmp_path, name):
    with pytest.raises(AdapterError, match="is not an adapter name"):
        catalog.publish(name, peft_folder(tmp_path / "peft"))
    assert list(catalog.location.keys()) == ["catalog.json"]


@pytest.mark.parametrize("file", ["manifest.json", "adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("damage", ["flip", "remove"])
def test_damage_is_found_on_load_and_mended_by_publishing_again(catalog, tmp_path, file, damage):
    revision = catalog.publish("billing", peft_folder(tmp_path / "peft")).revision
    (path,) = tmp_path.glob(f"catalog/revisions/*/*/{file}")
    path.write_bytes(path.read_bytes()[:-1] + b"~") if damage == "flip" else path.unlink()
    with pytest.raises(CorruptRevision):
        catalog.download(revision, tmp_path / "loaded" / revision)
    assert list(tmp_path.glob("loaded/*")) == []
    catalog.publish("billing", tmp_path / "peft")
    catalog.download(revision, tmp_path / "loaded" / revision)


def test_a_catalog_is_taken_over_only_where_that_is_safe(catalog, tmp_path):
    catalog.publish("billing", peft_folder(tmp_path / "peft"))
    assert catalog.initialize(CatalogInfo(base_model=BASE, max_rank=128)).modules == MODULES
    with pytest.raises(AdapterError, match="can't be lowered"):
        catalog.initialize(INFO)
    with pytest.raises(AdapterError, match=f"holds a catalog for {BASE}"):
        catalog.initialize(CatalogInfo(base_model="other/model"))
    catalog.location.write("catalog.json", json.dumps({"format": 2, "baseModel": BASE}).encode())
    with pytest.raises(AdapterError, match="has format 2"):
        catalog.publish("billing", tmp_path / "peft")
