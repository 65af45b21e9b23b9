"""The JSON records of a catalog. Readers ignore fields that they don't know, so fields can be added within a format."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

FORMAT = 1
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
DIGEST_PATTERN = r"^[0-9a-f]{64}$"
SHORT_DIGEST = 12
"""How many characters of a digest name a revision within one adapter."""
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


class AdapterError(Exception):
    """The catalog refuses. The message says why."""


class UnknownAdapter(AdapterError):
    pass


class CorruptRevision(AdapterError):
    pass


def is_name(name: str) -> bool:
    return re.fullmatch(NAME_PATTERN, name) is not None


def check_name(name: str) -> None:
    if not is_name(name):
        raise AdapterError(
            f"{name[:140]!r} is not an adapter name: use at most 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )


class Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True, exclude_none=True).encode()


class CatalogInfo(Record):
    format: int = FORMAT
    base_model: str
    max_rank: int = 64
    modules: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The (output, input) widths of the base model's layers, as far as they are known."""


class Lineage(Record):
    """Where a revision came from."""

    job: str | None = None
    job_uid: str | None = None
    generation: int | None = None
    """With `job_uid`, a fence: an older generation of a job can't publish over a newer one."""
    step: int | None = None
    loss: float | None = None
    source: str | None = None


class Entry(Record):
    """One change to a name. It holds the name's whole state, so resolving never reads older entries."""

    sequence: int
    action: Literal["publish", "rollback"]
    revision: str = Field(pattern=DIGEST_PATTERN)
    time: datetime
    previous: int | None = None
    """The entry that a rollback returns to."""
    lineage: Lineage = Field(default_factory=Lineage)


class Head(Record):
    """A hint of where a name's log ends. It may lag; readers go on from it."""

    sequence: int


class FileDigest(Record):
    sha256: str
    size: int


class Manifest(Record):
    """The content of a revision. The SHA-256 of these very bytes is the revision's name."""

    files: dict[Literal["adapter_config.json", "adapter_model.safetensors"], FileDigest]
