"""Runs the recipe that the environment describes, checking what is quick to check first."""

import os
import sys
import tempfile
from pathlib import Path

from pydantic import ValidationError

from oarlock_workers.models import ModelError, fetch_model
from oarlock_workers.storage import ObjectNotFound, StorageError, open_file
from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.membership import Membership, membership
from oarlock_workers.training.recipes.config import RecipeSettings
from oarlock_workers.training.recipes.outputs import Outputs
from oarlock_workers.training.recipes.rows import Rows


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would bury a failure's last lines.
    member = membership(saves=bool(os.environ.get("OARLOCK_CHECKPOINT_URI")))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _fine_tune(member, Path(scratch))
    except TrainingError as error:
        if member.link:
            member.link.fatal(error.reason, str(error))
        sys.exit(f"{error.reason}: {error}")
    except (ModelError, StorageError) as error:  # An outage may pass, so the job's restarts apply.
        sys.exit(str(error))


def _fine_tune(member: Membership, scratch: Path) -> None:
    try:
        settings = RecipeSettings.model_validate_json(os.environ.get("OARLOCK_RECIPE") or "{}")
    except ValidationError as error:
        first = error.errors()[0]
        raise TrainingError(
            "InvalidRecipe", f"{'.'.join(map(str, first['loc'])) or 'recipe'}: {first['msg']}"
        ) from None
    model_uri = _required("OARLOCK_MODEL_URI")
    rows = _read_rows(_required("OARLOCK_DATA_URI"), scratch)
    outputs = Outputs(settings, model_uri, member)
    try:
        folder = fetch_model(model_uri)
    except ModelError as error:
        if str(error).startswith(("can't download", "can't reach")):
            raise
        raise TrainingError("ModelNotFound", str(error)) from None

    # Importing transformers takes seconds.
    from oarlock_workers.training.recipes.model import fingerprint, load_model, load_tokenizer
    from oarlock_workers.training.recipes.tokens import Examples
    from oarlock_workers.training.recipes.train import train

    tokenizer = load_tokenizer(folder, model_uri)
    model = load_model(folder, model_uri, settings)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or settings.max_length
    examples = Examples(rows, tokenizer, min(settings.max_length, context))
    if warning := examples.probe():
        member.warn("RowsCut", warning)
    train(settings, model, tokenizer, fingerprint(folder), examples, outputs)


def _required(variable: str) -> str:
    if not os.environ.get(variable):
        raise TrainingError("InvalidRecipe", f"{variable} is not set")
    return os.environ[variable]


def _read_rows(uri: str, scratch: Path) -> Rows:
    location, key = open_file(uri, role="DATA")
    if location.path is not None:
        return Rows(location.path / key, uri)
    try:
        location.download(key, scratch / "data")
    except ObjectNotFound as error:
        raise TrainingError("DataNotFound", str(error)) from None
    return Rows(scratch / "data", uri)


if __name__ == "__main__":
    main()
