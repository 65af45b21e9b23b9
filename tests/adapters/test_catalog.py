import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_workers.adapters import (
    AdapterError,
    Catalog,
    CatalogInfo,
    CorruptRevision,
    Fenced,
    Lineage,
    UnknownAdapter,
)
from oarlock_workers.adapters.__main__ import _check_exclusive_writes
from oarlock_workers.adapters.changes import Watcher, beacon_of
from oarlock_workers.models import fetch_model
from oarlock_workers.storage import Location, ObjectNotFound, StorageError
from tests.adapters.catalogs import INFO, Spied, collect, new_catalog, publish_until_killed, stored
from tests.adapters.folders import BASE, MODULES, peft_folder
from tests.support.s3 import s3_server
from tests.support.sealed import sealed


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
    exits, changes, spawn = [], [], multiprocessing.get_context("forkserver")
    spawn.set_forkserver_preload(["tests.adapters.catalogs"])
    while 0 not in exits:
        before = catalog.resolve("billing")
        arguments = (uri, environ, peft_folder(tmp_path / f"victim-{len(exits)}", len(exits)), len(exits))
        process = spawn.Process(target=publish_until_killed, args=arguments)
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        exits.append(process.exitcode)
        changes.append(catalog.resolve("billing") != before)
        catalog.download(catalog.resolve("billing"), tmp_path / f"loaded-{len(exits)}")
    # Before the commit come a marker and two files; after it, the head and two beacons.
    assert changes == [False] * 4 + [True] * 4
    assert [entry.sequence for entry in catalog.history("billing")] == [5, 4, 3, 2, 1]
    assert len(collect(catalog, keep=10).revisions) == 3
    assert stored(catalog) == {entry.revision for entry in catalog.history("billing")} - {None}


def check_collecting_among_writers(catalog, tmp_path):
    """With no grace at all, so that uploads under way are taken for abandoned ones."""
    folders = [peft_folder(tmp_path / f"busy-{seed}", seed) for seed in range(4)]
    catalog.publish("billing", folders[0])

    def write(number):
        for turn in range(6):
            catalog.publish("billing", folders[(number + turn) % 4])
            with suppress(AdapterError):
                catalog.rollback("billing")

    with ThreadPoolExecutor(3) as pool:
        writers, removed = [pool.submit(write, number) for number in range(3)], 0
        while not all(writer.done() for writer in writers) and removed < 15:
            removed += len(collect(catalog, keep=1).revisions)
        for writer in writers:
            writer.result()
    state = catalog.current("billing").state
    for revision in (state.current, *state.earlier):
        catalog.download(revision, tmp_path / f"after-{revision}")
    collect(catalog, keep=0)
    assert stored(catalog) == {state.current}


def check_beacons(catalog, tmp_path):
    watcher = Watcher(catalog.location)
    assert (watcher.poll(), watcher.poll()) == (set(), None)
    catalog.publish("billing", peft_folder(tmp_path / "1", 1))
    assert (watcher.poll(), watcher.poll()) == (set(), None)
    for change in (
        lambda: catalog.publish("billing", peft_folder(tmp_path / "2", 2)),
        lambda: catalog.rollback("billing"),
    ):
        change()
        assert (watcher.poll(), watcher.poll()) == ({beacon_of("billing")}, None)


def test_gc_among_publishers_and_rollbacks_leaves_all_that_they_point_to(catalog, tmp_path):
    check_collecting_among_writers(catalog, tmp_path)


def test_a_change_sets_its_beacon_and_a_new_name_only_the_root(catalog, tmp_path):
    check_beacons(catalog, tmp_path)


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
        check_collecting_among_writers(new_catalog(f"{root}/busy", environ=s3.env), tmp_path)
        check_beacons(new_catalog(f"{root}/watched", environ=s3.env), tmp_path)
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
            stacks[name] = [*(each for each in stack if each != revision), revision]
        elif len(stack) > 1:
            undone = stack.pop()
            catalog.rollback(name)
            assert catalog.resolve(name, undone[:12]) == undone
        else:
            with pytest.raises(AdapterError):
                catalog.rollback(name)
        assert {name: entry.state.current for name, entry in catalog.names()} == {n: s[-1] for n, s in stacks.items()}


def test_the_work_of_resolving_and_publishing_does_not_grow_with_names_or_history(tmp_path):
    catalog = new_catalog(tmp_path / "catalog", Spied)
    folders = [peft_folder(tmp_path / str(seed), seed) for seed in range(4)]

    def cost(folder):
        before = len(catalog.location.reads + catalog.location.writes)
        catalog.resolve("billing", catalog.publish("billing", folder).revision)
        catalog.resolve("billing")
        return len(catalog.location.reads + catalog.location.writes) - before

    catalog.publish("billing", folders[0])
    small = cost(folders[2])
    for index in range(40):
        catalog.publish("billing", folders[index % 2])
        catalog.publish(f"other-{index}", folders[0])
    assert cost(folders[3]) == small


def test_a_rollback_can_name_its_revision_and_the_history_keeps_the_lineage(catalog, tmp_path):
    entries = [
        catalog.publish("billing", peft_folder(tmp_path / str(n), n), Lineage(job="j", step=n)) for n in range(14)
    ]
    back = catalog.rollback("billing", entries[0].revision[:12])
    assert (back.action, back.sequence, back.state.current) == ("rollback", 15, entries[0].revision)
    assert [entry.lineage.step for entry in catalog.history("billing")] == [None, *range(13, -1, -1)]
    with pytest.raises(UnknownAdapter, match="has no revision"):
        catalog.rollback("billing", "0" * 12)


def test_a_revision_goes_from_staged_to_canary_to_current(catalog, publish):
    with pytest.raises(AdapterError, match="needs a current revision"):
        publish(1, share=10)
    old, new = publish(1), publish(2, share=0)
    assert (catalog.resolve("billing"), catalog.resolve("billing", new[:12])) == (old, new)
    assert catalog.promote("billing", share=10).state.serving == (old, new)
    assert catalog.promote("billing", share=10).action == "unchanged"
    assert catalog.promote("billing", share=50).state.canary.share == 50
    assert catalog.rollback("billing").state.serving == (old,)
    with pytest.raises(AdapterError, match="name the revision"):
        catalog.promote("billing")
    catalog.promote("billing", new[:12], share=5)
    assert catalog.promote("billing").state.serving == (new,)
    assert catalog.rollback("billing").state.serving == (old,)
    for share in (-1, 0, 101, float("nan")):
        with pytest.raises(AdapterError, match="share"):
            catalog.promote("billing", new, share=share)


def test_only_the_first_of_several_verdicts_counts_and_none_outlives_a_new_decision(catalog, publish):
    _, old, bad = publish(0), publish(1), publish(2)
    decided = catalog.current("billing").state.decided
    actions = [catalog.reject("billing", decided, bad, "it is corrupt", old).action for _ in range(3)]
    state = catalog.current("billing").state
    assert (actions, state.current, state.failure.cause) == (["reject", "unchanged", "unchanged"], old, "it is corrupt")
    assert catalog.promote("billing", bad).state.failure is None
    assert catalog.reject("billing", decided, bad, "late", old).action == "unchanged"


def test_a_deleted_name_can_be_brought_back_until_it_is_published_anew(catalog, publish):
    first, second = publish(1), publish(2)
    catalog.delete("billing")
    for revision in (None, second):
        with pytest.raises(UnknownAdapter):
            catalog.resolve("billing", revision)
    assert list(catalog.names()) == []
    assert catalog.rollback("billing").state.current == second
    catalog.delete("billing")
    publish(3)
    with pytest.raises(UnknownAdapter):
        catalog.resolve("billing", first)
    with pytest.raises(AdapterError, match="no earlier revision"):
        catalog.rollback("billing")


def test_a_replaced_generation_of_a_job_cannot_publish(catalog, publish):
    def lineage(generation, **more):
        return Lineage(job="j", job_uid="u", generation=generation, **more)

    published = {publish(1, lineage(5)), publish(2)}
    with pytest.raises(Fenced):
        publish(3, lineage(4))
    with pytest.raises(Fenced):
        publish(3, lineage(5), allowed=lambda: False)
    with pytest.raises(Fenced):  # The next generation begins between the operator's answer and the commit.
        publish(3, lineage(5), allowed=lambda: bool(catalog.fence("billing", lineage(6))))
    with pytest.raises(AdapterError, match="diverged"):
        publish(3, lineage(6, loss=float("nan")))
    assert stored(catalog) == published
    assert publish(3, Lineage(job="j", job_uid="a later job", generation=1)) == catalog.resolve("billing")


def test_a_bulk_publish_goes_on_past_a_bad_adapter_and_a_second_run_writes_nothing(tmp_path):
    catalog = new_catalog(tmp_path / "catalog", Spied)
    sources = [(f"a{n}", peft_folder(tmp_path / str(n), n, r=0 if n == 3 else 2)) for n in range(80)]
    results = dict(catalog.publish_many(sources))
    assert [name for name, result in results.items() if isinstance(result, AdapterError)] == ["a3"]
    assert {name for name, _ in catalog.names("a1")} == {"a1", *(f"a1{n}" for n in range(10))}
    catalog.location.writes.clear()
    assert {result.action for _, result in catalog.publish_many(sources[4:])} == {"unchanged"}
    assert catalog.location.writes == []


def test_a_damaged_head_is_only_a_lost_hint(catalog, publish):
    publish(1)
    second = publish(2)
    (head,) = catalog.location.keys("heads")
    catalog.location.write(head, b"")
    assert catalog.resolve("billing") == second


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


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("damage", ["flip", "remove"])
def test_damage_is_found_on_load_and_once_reported_is_mended_by_publishing_again(catalog, tmp_path, file, damage):
    revision = catalog.publish("billing", peft_folder(tmp_path / "peft")).revision
    (path,) = tmp_path.glob(f"catalog/revisions/*/*/*/{file}")
    path.write_bytes(path.read_bytes()[:-1] + b"~") if damage == "flip" else path.unlink()
    with pytest.raises(CorruptRevision):
        catalog.download(revision, tmp_path / "loaded" / revision)
    assert list(tmp_path.glob("loaded/*")) == []
    catalog.reject("billing", 1, revision, "it is corrupt", None)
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


def test_declaring_the_same_adapter_again_undoes_no_later_change(catalog, publish):
    declared = Lineage(source="hf://org/repo", declared=True)
    first, trained = publish(1, declared), publish(2)
    assert (publish(1, declared), catalog.resolve("billing")) == (first, trained)
    assert publish(2, declared) == catalog.resolve("billing")
    assert publish(1, declared) == catalog.resolve("billing") == first
