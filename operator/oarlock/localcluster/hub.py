"""A read-only Hugging Face endpoint for pods, which have no route to the real one.

The host downloads a model and publishes it here. Each has one revision, `main`.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from aiohttp import web

from oarlock.localcluster.cache import digest
from oarlock.localcluster.commands import ClusterError, step

# Repositories often hold the same weights in other formats too.
WANTED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def download(model: str) -> Path:
    """The model's folder in the user's Hugging Face cache. Its name is the commit."""
    from huggingface_hub import snapshot_download  # slow to import

    try:
        with step(f"Fetching {model}"):
            return Path(snapshot_download(model, allow_patterns=WANTED))
    except Exception as error:  # the library's errors share no base class
        raise ClusterError(f"could not fetch the model {model!r} from Hugging Face: {error}") from None


def publish(models: Path, model: str, folder: Path | None = None) -> None:
    if folder is not None and not folder.is_dir():
        raise ClusterError(f"{folder} is not a folder")
    source = (folder or download(model)).resolve()
    files = {}
    for file in sorted(source.rglob("*")):
        if file.is_file():
            with file.open("rb") as content:
                checksum = hashlib.file_digest(content, "sha256").hexdigest()
            files[str(file.relative_to(source))] = {"size": file.stat().st_size, "oid": checksum}
    commit = hashlib.sha1(json.dumps(files).encode()).hexdigest() if folder else source.name
    models.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=models, delete=False) as record:
        json.dump({"id": model, "folder": str(source), "sha": commit, "files": files}, record)
    Path(record.name).replace(models / digest(model))


def application(models: Path) -> web.Application:
    def repository(request: web.Request) -> dict[str, Any]:
        model = request.match_info["model"]
        try:
            record: dict[str, Any] = json.loads((models / digest(model)).read_text())
        except FileNotFoundError:
            hint = "the local cluster serves only the models given to `oarlock cluster up --model`"
            raise _not_found("RepoNotFound", f"Repository not found: {hint}") from None
        if request.match_info.get("revision", "main") not in ("main", record["sha"]):
            raise _not_found("RevisionNotFound", "Revision not found: the local cluster serves only main")
        return record

    async def info(request: web.Request) -> web.Response:
        record = repository(request)
        siblings = [{"rfilename": path, "size": f["size"], "blobId": f["oid"]} for path, f in record["files"].items()]
        return web.json_response({"id": record["id"], "sha": record["sha"], "private": False, "siblings": siblings})

    async def tree(request: web.Request) -> web.Response:
        record, top = repository(request), Path(request.match_info.get("path", ""))
        files = {Path(path): file for path, file in record["files"].items() if top in Path(path).parents}
        if not files:
            raise _not_found("EntryNotFound", "Entry not found", record["sha"])
        folders = {folder for path in files for folder in path.parents if top in folder.parents}
        entries = {path: {"type": "directory", "oid": digest(path)} for path in sorted(folders)}
        entries |= {path: {"type": "file", **file} for path, file in files.items()}
        recursive = request.query.get("recursive", "").lower() == "true"
        listed = [{"path": str(path), **entry} for path, entry in entries.items() if recursive or path.parent == top]
        return web.json_response(listed)

    async def resolve(request: web.Request) -> web.FileResponse:
        record, path = repository(request), request.match_info["path"]
        if path not in record["files"]:
            raise _not_found("EntryNotFound", "Entry not found", record["sha"])
        headers = {"X-Repo-Commit": record["sha"], "X-Linked-Etag": f'"{record["files"][path]["oid"]}"'}
        return web.FileResponse(Path(record["folder"], path), headers=headers)

    app = web.Application()
    for model in ("{model:[^/]+/[^/]+}", "{model}"):
        app.router.add_get(f"/api/models/{model}", info)
        app.router.add_get(f"/api/models/{model}/revision/{{revision}}", info)
        app.router.add_get(f"/api/models/{model}/tree/{{revision}}", tree)
        app.router.add_get(f"/api/models/{model}/tree/{{revision}}/{{path:.*}}", tree)
        app.router.add_get(f"/{model}/resolve/{{revision}}/{{path:.+}}", resolve)
    return app


def _not_found(code: str, message: str, commit: str = "") -> web.HTTPNotFound:
    headers = {"X-Error-Code": code, "X-Error-Message": message, **({"X-Repo-Commit": commit} if commit else {})}
    return web.HTTPNotFound(text=message, headers=headers)
