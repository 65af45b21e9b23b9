import asyncio
from pathlib import Path

import httpx
import pytest
from aiohttp.test_utils import TestServer as Server
from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

from oarlock.localcluster import ClusterError, hub

FILES = {"config.json": b"{}", "weights/model one.safetensors": bytes(range(256))}


@pytest.fixture
async def api(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(content)
    for model in ("org/model", "plain"):
        hub.publish(tmp_path / "models", model, tmp_path / "source")
    async with Server(hub.application(tmp_path / "models")) as server:
        yield HfApi(endpoint=str(server.make_url("")), token=False)


@pytest.mark.parametrize("model", ["org/model", "plain"])
async def test_hugging_faces_client_downloads_a_model_at_its_commit(api, tmp_path, model):
    commit = (await asyncio.to_thread(api.model_info, model)).sha
    folder = Path(await asyncio.to_thread(api.snapshot_download, model, revision=commit, cache_dir=tmp_path / "cache"))
    assert folder.name == commit
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES


async def test_a_listing_that_is_not_recursive_shows_folders(api):
    entries = await asyncio.to_thread(lambda: list(api.list_repo_tree("org/model")))
    assert {entry.path for entry in entries} == {"config.json", "weights"}


async def test_a_range_of_a_file_can_be_read(api):
    async with httpx.AsyncClient(base_url=api.endpoint, trust_env=False) as http:
        path = "/org/model/resolve/main/weights/model one.safetensors"
        response = await http.get(path, headers={"Range": "bytes=8-11"})
    assert (response.status_code, response.content) == (206, bytes([8, 9, 10, 11]))


@pytest.mark.parametrize(
    ("model", "file", "revision", "error"),
    [
        ("org/other", "config.json", "main", RepositoryNotFoundError),
        ("org/model", "config.json", "v2", RevisionNotFoundError),
        ("org/model", "absent.json", "main", EntryNotFoundError),
    ],
)
async def test_what_is_missing_gives_the_real_hubs_error(api, tmp_path, model, file, revision, error):
    with pytest.raises(error):
        await asyncio.to_thread(api.hf_hub_download, model, file, revision=revision, cache_dir=tmp_path / "cache")


def test_a_model_folder_must_exist(tmp_path):
    with pytest.raises(ClusterError, match="is not a folder"):
        hub.publish(tmp_path, "org/model", tmp_path / "absent")
