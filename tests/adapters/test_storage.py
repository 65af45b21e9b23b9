import pytest

from oarlock_workers.models import ModelError, fetch_model
from oarlock_workers.storage import Location, ObjectNotFound, StorageError, open_file


def test_a_volume_path_may_hold_any_characters_and_need_not_exist_yet(tmp_path):
    location = Location(str(tmp_path / "my data 100%" / "#é"))
    assert (list(location.keys()), location.folders()) == ([], [])
    location.write("a/b [1].txt", b"0123456789")
    assert (location.path / "a" / "b [1].txt").read_bytes() == b"0123456789"
    assert (list(location.keys()), location.folders()) == (["a/b [1].txt"], ["a"])
    folder, key = open_file(f"{location.path}/a/b [1].txt")
    assert (folder.read(key, 2, 4), folder.size(key), folder.create(key, b"again")) == (b"23", 10, False)
    folder.delete(key)
    with pytest.raises(ObjectNotFound):
        folder.read(key)


@pytest.mark.parametrize("key", ["../outside", "a/../../outside", "/outside"])
def test_a_key_cannot_leave_its_location(tmp_path, key):
    with pytest.raises(StorageError, match="would leave"):
        Location(str(tmp_path / "inside")).write(key, b"")
    assert list(tmp_path.iterdir()) == []


def test_new_folders_are_as_writable_as_the_volume(tmp_path):
    tmp_path.chmod(0o2775)
    Location(str(tmp_path)).write("a/b/c", b"")
    assert (tmp_path / "a" / "b").stat().st_mode & 0o7777 == 0o2775


def test_s3_without_credentials_is_refused_before_any_request():
    with pytest.raises(StorageError, match="no credentials for s3://bucket"):
        Location("s3://bucket", role="DATA", environ={"OARLOCK_MODEL_AWS_ACCESS_KEY_ID": "another role's"})


def test_a_model_needs_safetensors_weights(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    for uri, cause in ((tmp_path, "pickled"), (tmp_path / "absent", "not a folder"), ("gs://bucket", "neither")):
        with pytest.raises(ModelError, match=cause):
            fetch_model(str(uri))
