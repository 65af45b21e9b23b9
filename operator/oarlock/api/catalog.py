"""AdapterCatalog: where the LoRA adapters of one base model are kept. The adapters are in storage, not in etcd."""

from typing import Annotated

from pydantic import Field, StringConstraints

from oarlock.api.base import (
    IMMUTABLE,
    Column,
    LocalReference,
    Model,
    Resource,
    Rule,
    condition_path,
    keyed_by,
    name_rule,
)
from oarlock.api.storage import ModelUri, Storage
from oarlock_workers.adapters.records import NAME_PATTERN

AdapterName = Annotated[str, StringConstraints(max_length=128, pattern=NAME_PATTERN)]


class DeclaredAdapter(Model):
    """An adapter that is published from its source when this entry is added or changed."""

    name: AdapterName
    """What requests give as `model`."""
    source: ModelUri
    """A PEFT folder: hf://ORG/REPO[@REVISION], pvc://CLAIM/PATH or s3://BUCKET/PREFIX."""
    secret_ref: LocalReference | None = None
    """A Secret with HF_TOKEN, or with the AWS_* keys. Defaults to the catalog's own."""


class AdapterCatalogSpec(Model):
    base_model: Annotated[
        str, StringConstraints(max_length=200, pattern=r"^[A-Za-z0-9][-A-Za-z0-9._]*(/[-A-Za-z0-9._]+)?$"), IMMUTABLE
    ]
    """The model that every adapter was trained on, as Hugging Face names it."""
    storage: Annotated[Storage, Rule("self.uri == oldSelf.uri", "cannot be changed", ".uri")]
    """Where the catalog is kept. A volume must be ReadWriteMany if pods on several nodes use it."""
    token_secret_ref: LocalReference | None = None
    """A Secret with HF_TOKEN, to read the layer shapes of a gated or private base model."""
    max_rank: Annotated[
        int, Rule("self in [8, 16, 32, 64, 128, 256, 320, 512]", "must be 8, 16, 32, 64, 128, 256, 320 or 512")
    ] = 64
    """The highest LoRA rank that the catalog accepts. Engines set memory aside for it."""
    adapters: Annotated[list[DeclaredAdapter], Field(max_length=64), keyed_by("name")] = []
    """The few adapters that are kept in Git. Removing an entry leaves the adapter in the catalog."""


class AdapterCatalog(Resource):
    """The LoRA adapters of one base model, with their revisions. Deleting it keeps the stored data."""

    plural = "adaptercatalogs"
    short_names = ("acat",)
    rules = (name_rule(40),)
    columns = (
        Column("Ready", condition_path("Ready")),
        Column("Reason", condition_path("Ready", "reason")),
        Column("Base model", ".spec.baseModel"),
        Column("Storage", ".spec.storage.uri"),
    )

    spec: AdapterCatalogSpec
