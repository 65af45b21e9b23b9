"""Where the result goes: a catalog, a folder, or both. Each is checked before any time is spent on training."""

import json
import math
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from oarlock_workers.adapters import AdapterError, Catalog, Fenced, Lineage
from oarlock_workers.adapters.records import check_name
from oarlock_workers.models import split_hub_uri
from oarlock_workers.storage import Location, StorageError
from oarlock_workers.training.errors import Interrupted, TrainingError
from oarlock_workers.training.membership import Membership
from oarlock_workers.training.recipes.config import LoraSettings, RecipeSettings
from oarlock_workers.training.run import Run

_CONFIRM_SECONDS = 5
_CONFIGS = ("config.json", "adapter_config.json")


class Outputs:
    def __init__(self, settings: RecipeSettings, model_uri: str, member: Membership) -> None:
        self._member = member
        self._is_adapter = settings.method == "lora"
        self._hub_name = split_hub_uri(model_uri)[0] if model_uri.startswith("hf://") else None
        publish = json.loads(os.environ.get("OARLOCK_PUBLISH") or "{}")
        self._adapter: str = publish.get("adapter", "")
        self._every: int | None = publish.get("everySteps")
        self._publisher = ThreadPoolExecutor(1, thread_name_prefix="oarlock-publisher")
        self._pending: Future[None] | None = None
        self._fenced_for: int | None = None
        try:
            self._export = Location.from_env("EXPORT")
            if self._export:
                _check_export(self._export, model_uri)
        except StorageError as error:
            raise TrainingError("ExportFailed", str(error)) from None
        try:
            self._catalog = Catalog.from_env() if publish else None
            if self._catalog:
                self._check_catalog(self._catalog, settings.lora or LoraSettings())
        except AdapterError as error:
            raise TrainingError("PublishRefused", str(error)) from None
        if not self._export and not self._catalog:
            raise TrainingError("InvalidRecipe", "the result would be kept nowhere: set publish or export")

    def _check_catalog(self, catalog: Catalog, lora: LoraSettings) -> None:
        check_name(self._adapter)
        info = catalog.info()
        if not self._is_adapter:
            raise AdapterError("a catalog holds adapters, and method full makes a whole model: use export")
        if lora.rank > info.max_rank:
            raise AdapterError(f"lora.rank is {lora.rank}, above the catalog's maxRank of {info.max_rank}")
        if self._hub_name and self._hub_name.lower() != info.base_model.lower():
            raise AdapterError(f"the model is {self._hub_name}, but the catalog is for {info.base_model}")

    def after_step(self, run: Run, model: Any, loss: float) -> None:
        """Storage is reached from another thread, and training goes on if it fails: a later step publishes again."""
        if self._catalog is None:
            return
        if self._pending and self._pending.done():
            pending, self._pending = self._pending, None
            pending.result()
        if run.rank == 0 and run.origin != "start" and self._fenced_for != run.generation.number:
            self._fenced_for = run.generation.number
            self._publisher.submit(self._try, partial(self._catalog.fence, self._adapter, _lineage(run, loss)))
        if not self._every or run.step % self._every or (weights := _gather(model, run)) is None:
            return
        if self._pending:
            self._member.warn("NotPublished", f"step {run.step}: the revision before it is still being published")
            return
        folder = tempfile.TemporaryDirectory()
        self._save(model, None, weights, Path(folder.name))
        self._pending = self._publisher.submit(
            self._try, partial(self._publish, Path(folder.name), _lineage(run, loss))
        )
        self._pending.add_done_callback(lambda _: folder.cleanup())

    def finish(self, run: Run, model: Any, tokenizer: Any, loss: float) -> None:
        if (weights := _gather(model, run)) is None:
            return
        with tempfile.TemporaryDirectory() as folder:
            self._save(model, tokenizer, weights, Path(folder))
            try:
                if self._export:
                    if not self._is_member():
                        raise Fenced("this worker is no longer part of the job")
                    _upload(Path(folder), self._export)
                self._publisher.submit(self._publish, Path(folder), _lineage(run, loss)).result()
            except Fenced as error:
                raise Interrupted(str(error)) from None

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except (StorageError, Fenced) as error:
            self._member.warn("NotPublished", str(error))

    def _is_member(self) -> bool:
        """While the operator is down the job keeps publishing, and the catalog's own fence stops old generations."""
        link = self._member.link
        return link is None or link.is_current(_CONFIRM_SECONDS) is not False

    def _save(self, model: Any, tokenizer: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
        if self._is_adapter:
            if self._hub_name:
                model.peft_config["default"].base_model_name_or_path = self._hub_name
            model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        else:
            model.save_pretrained(folder, state_dict=weights)
            tokenizer.save_pretrained(folder)

    def _publish(self, folder: Path, lineage: Lineage) -> None:
        if self._catalog is None:
            return
        try:
            base_model = self._hub_name or self._catalog.info().base_model
            entry = self._catalog.publish(
                self._adapter, folder, lineage, base_model=base_model, allowed=self._is_member
            )
        except Fenced:
            raise
        except AdapterError as error:
            raise TrainingError("PublishRefused", str(error)) from None
        print(f"published {self._adapter}@{entry.revision} at step {lineage.step}", flush=True)
        if self._member.link and entry.revision and lineage.step:
            self._member.link.published(entry.revision, lineage.step)


def _lineage(run: Run, loss: float) -> Lineage:
    return Lineage(
        job=os.environ.get("OARLOCK_JOB"),
        job_uid=os.environ.get("OARLOCK_JOB_UID"),
        generation=run.generation.number,
        step=run.step,
        loss=None if math.isnan(loss) else loss,
    )


def _gather(model: Any, run: Run) -> dict[str, torch.Tensor] | None:
    """What was trained, in rank 0's host memory. All ranks must call it."""
    wanted = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if not hasattr(model, "peft_config"):
        wanted |= {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    weights = {}
    for name, tensor in model.state_dict().items():
        if name in wanted:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if run.rank == 0:
                weights[name] = whole.cpu()
    return weights if run.rank == 0 else None


def _check_export(export: Location, model_uri: str) -> None:
    if export.uri == model_uri.rstrip("/"):
        raise StorageError("the export would overwrite the model that it starts from")
    probe = f".oarlock-probe-{os.urandom(4).hex()}"
    export.write(probe, b"")
    export.delete(probe)


def _upload(folder: Path, export: Location) -> None:
    """The configuration goes first and comes back last, so nothing loads a mix of two exports."""
    names = sorted((path.name for path in folder.iterdir() if path.is_file()), key=_CONFIGS.__contains__)
    export.delete(names[-1])
    if names[-1] == "config.json":
        for key in list(export.keys()):
            if fnmatch(key, "model*.safetensors*") and "/" not in key and key not in names:
                export.delete(key)
    for name in names:
        export.write(name, folder / name)
