from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_workers.adapters import AdapterError, Retention, UnknownAdapter
from oarlock_workers.storage import StorageError
from tests.adapters.catalogs import Spied, collect, new_catalog, stored
from tests.adapters.folders import peft_folder

HOUR = timedelta(hours=1)
NO_RETENTION = Retention(0, timedelta(0))


def once_before_write(catalog, part, action):
    """Runs `action` just before the next write of a key that contains `part`."""

    def hook(key):
        if part in key:
            catalog.location.before_write = lambda _: None
            action()

    catalog.location.before_write = hook


def test_the_current_canary_staged_and_retained_revisions_stay(catalog, publish):
    old = [publish(seed) for seed in range(5)]
    current, canary, staged = publish(5), publish(6, share=10), publish(7, share=0)
    planned = collect(catalog, keep=2, dry_run=True)
    assert (set(planned.revisions), len(stored(catalog))) == (set(old[:3]), 8)
    done = collect(catalog, keep=2)
    assert (done.revisions, done.kept, done.freed_bytes > 0) == (planned.revisions, 5, True)
    assert stored(catalog) == {*old[3:], current, canary, staged}
    assert catalog.current("billing").state.earlier == (old[4], old[3])
    for call in (catalog.resolve, catalog.rollback, catalog.promote):
        with pytest.raises(UnknownAdapter, match="has no revision"):
            call("billing", old[0])
    assert len(list(catalog.location.path.glob("revisions/*/*"))) == 5


def test_what_served_or_was_deleted_within_the_grace_stays(catalog, publish):
    revisions = {publish(seed) for seed in range(3)}
    assert collect(catalog, grace=HOUR).revisions == ()
    catalog.delete("billing")
    assert collect(catalog, grace=HOUR).revisions == ()
    assert set(collect(catalog, keep=10).revisions) == revisions
    with pytest.raises(UnknownAdapter):
        catalog.rollback("billing")
    assert [entry.action for entry in catalog.history("billing")] == ["gc", "delete", *["publish"] * 3]


def test_a_revision_that_requests_name_stays_even_if_they_begin_during_the_collection(catalog, publish):
    used, late, unused, current = (publish(seed) for seed in range(4))
    catalog.note_use("billing", used)
    once_before_write(catalog, "/log/", lambda: catalog.note_use("billing", late))
    assert collect(catalog).revisions == (unused,)
    assert (stored(catalog), catalog.resolve("billing", used)) == ({used, late, current}, used)


def test_another_names_copy_of_the_same_revision_is_untouched(catalog, publish, tmp_path):
    shared = publish(1)
    publish(1, name="other")
    publish(2)
    assert collect(catalog).revisions == (shared,)
    catalog.download(shared, tmp_path / "loaded")


@pytest.mark.parametrize("moment", ["adapter_config.json", "adapter_model.safetensors", "/log/"])
@pytest.mark.parametrize("is_first", [False, True])
def test_an_upload_under_way_is_left_alone_or_if_taken_for_abandoned_is_made_again(
    catalog, publish, tmp_path, moment, is_first
):
    if not is_first:
        publish(0)
    results = []
    once_before_write(
        catalog, moment, lambda: results.extend(collect(catalog, grace=each) for each in (HOUR, 0 * HOUR))
    )
    revision = publish(1)
    assert [result.revisions for result in results] == [(), (revision,)]
    catalog.download(catalog.resolve("billing"), tmp_path / "loaded")
    assert (catalog.resolve("billing"), len(list(catalog.location.keys(f"revisions/{revision[:3]}/{revision}")))) == (
        revision,
        2,
    )


def test_a_rollback_that_commits_first_saves_its_revision(catalog, publish):
    old, new = publish(1), publish(2)
    once_before_write(catalog, "/log/", lambda: catalog.rollback("billing"))
    assert collect(catalog).revisions == ()
    assert (collect(catalog).revisions, stored(catalog)) == ((new,), {old})


def test_a_rollback_that_commits_second_is_refused_and_changes_nothing(catalog, publish):
    old, new = publish(1), publish(2)
    once_before_write(catalog, "/log/", lambda: collect(catalog))
    with pytest.raises(UnknownAdapter):
        catalog.rollback("billing", old)
    assert catalog.resolve("billing") == new


def test_a_collection_that_is_cut_short_condemns_for_good_and_the_next_finishes_it(
    catalog, publish, tmp_path, monkeypatch
):
    old, other, _ = publish(1), publish(2), publish(3)

    def fail(_):
        raise StorageError("down")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(catalog.location, "delete_folder", fail)
        collect(catalog)
    with pytest.raises(UnknownAdapter):
        catalog.promote("billing", other)
    assert publish(1) == old
    assert set(collect(catalog, keep=10).revisions) == {old, other}
    catalog.download(catalog.resolve("billing"), tmp_path / "loaded")


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(steps=st.lists(st.tuples(st.sampled_from("pppcsPrRdgg"), st.integers(0, 3), st.booleans()), max_size=14))
def test_after_any_changes_and_collections_all_that_resolves_can_be_loaded(tmp_path_factory, steps):
    root = tmp_path_factory.mktemp("any")
    catalog, digests = new_catalog(root / "catalog", Spied), {}
    for number, (action, seed, interrupted) in enumerate(steps):
        if interrupted:
            once_before_write(catalog, "/log/", lambda: list(catalog.gc(NO_RETENTION)))
        with suppress(AdapterError):
            if action in "pcs":
                share = {"p": 100, "c": 10, "s": 0}[action]
                digests[seed] = catalog.publish("billing", peft_folder(root / str(seed), seed), share=share).revision
            elif action in "PrR":
                (catalog.promote if action == "P" else catalog.rollback)(
                    "billing", digests.get(seed) if action != "r" else None
                )
            else:
                catalog.delete("billing") if action == "d" else list(catalog.gc(Retention(seed, timedelta(0))))
        for index, revision in enumerate(digests.values()):
            with suppress(UnknownAdapter):
                catalog.download(catalog.resolve("billing", revision), root / f"loaded-{number}-{index}")
        for _, last in catalog.names():
            assert {*last.state.serving, *last.state.earlier} <= stored(catalog)
