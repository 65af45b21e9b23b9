"""The JSON records of a catalog. Readers ignore fields that they don't know, so fields can be added within a format."""

from __future__ import annotations

import hashlib
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic.alias_generators import to_camel

from oarlock_workers.storage import ObjectNotFound, Objects

FORMAT = 1
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
DIGEST_PATTERN = r"^[0-9a-f]{64}$"
SHORT_DIGEST = 12
"""How many characters of a digest name a revision within one adapter."""
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

Digest = Annotated[str, StringConstraints(pattern=DIGEST_PATTERN)]


class AdapterError(Exception):
    """The catalog refuses. The message says why."""


class UnknownAdapter(AdapterError):
    pass


class CorruptRevision(AdapterError):
    pass


class DamagedRecord(AdapterError):
    pass


class Fenced(AdapterError):
    """The publisher belongs to a generation of a job that has been replaced."""


def is_name(name: str) -> bool:
    return re.fullmatch(NAME_PATTERN, name) is not None


def check_name(name: str) -> None:
    if not is_name(name):
        raise AdapterError(
            f"{name[:140]!r} is not an adapter name: use at most 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )


def is_revision(text: str) -> bool:
    """Whether it is a digest, or enough of the start of one."""
    return re.fullmatch(f"[0-9a-f]{{{SHORT_DIGEST},64}}", text) is not None


def shard_of(name: str) -> str:
    """One of 4,096, so that no folder grows large."""
    return hashlib.sha256(name.encode()).hexdigest()[:3]


class Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)

    @classmethod
    def read(cls, objects: Objects, key: str) -> Self | None:
        try:
            return cls.model_validate_json(objects.read(key))
        except ObjectNotFound:
            return None
        except ValidationError:
            raise DamagedRecord(f"{objects.uri}/{key} is damaged, or was written by a newer version") from None

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True, exclude_defaults=True).encode()

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class CatalogInfo(Record):
    format: int = FORMAT
    base_model: str
    max_rank: int = 64
    modules: dict[str, tuple[int, int] | None] = Field(default_factory=dict)
    """The base model's layers with their (output, input) widths, or None where quantization hides these."""

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode()


class Pins(Record):
    names: tuple[str, ...] = ()


class Lineage(Record):
    """Where a revision came from."""

    job: str | None = None
    job_uid: str | None = None
    generation: int | None = None
    """With `job_uid`, a fence: an older generation of a job can't publish once a newer one has been seen."""
    step: int | None = None
    loss: float | None = None
    source: str | None = None
    declared: bool = False
    """Whether it came from the resource's `spec.adapters`."""


class Canary(Record):
    revision: Digest
    share: float
    """In percent of the requests."""


class Failure(Record):
    revision: Digest
    cause: str


class State(Record):
    """All that is true of a name after a change. Its size doesn't grow with the history."""

    current: Digest | None = None
    canary: Canary | None = None
    staged: Digest | None = None
    earlier: tuple[Digest, ...] = ()
    """What rollbacks return to, the next first."""
    deleted: bool = False
    failure: Failure | None = None
    decided: int = 0
    """The entry that last moved traffic. A router's verdict on an older arrangement is void."""
    decided_at: datetime | None = None
    promoted_at: datetime | None = None
    """When `current` took over. None if it came back by a rollback, and so needs no trial."""
    declared: Digest | None = None
    """What `spec.adapters` published last. A new resource that declares the same leaves later changes alone."""
    fences: dict[str, int] = Field(default_factory=dict)
    """By a job's uid, the newest generation that was seen."""
    floor: int = 0
    """Copies whose upload began before this entry belong to `gc`, except those in `spared`."""
    spared: tuple[str, ...] = ()

    @property
    def serving(self) -> tuple[str, ...]:
        """The revisions that get the name's traffic."""
        if self.deleted or self.current is None:
            return ()
        return (self.current, self.canary.revision) if self.canary else (self.current,)


class Entry(Record):
    """One change to a name, and the state after it."""

    sequence: int
    time: datetime
    action: str
    """publish, promote, rollback, reject, delete, fence or gc. A call that changed nothing returns `unchanged`."""
    revision: Digest | None = None
    """The revision that the change is about."""
    upload: str | None = None
    """The copy of that revision that a publish committed."""
    lineage: Lineage = Lineage()
    state: State = State()

    def then(self, action: str, state: State, **fields: Any) -> Entry:
        return Entry(sequence=self.sequence + 1, time=datetime.now(UTC), action=action, state=state, **fields)

    def unchanged(self, revision: str | None = None) -> Entry:
        return self.but(action="unchanged", revision=revision, upload=None, lineage=Lineage())


NOTHING = Entry(sequence=0, time=datetime.fromtimestamp(0, UTC), action="none")
"""What comes before a name's first entry."""
