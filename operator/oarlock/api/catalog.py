"""AdapterCatalog: where the LoRA adapters of one base model are kept. The adapters are in storage, not in etcd."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from oarlock.api.base import (
    IMMUTABLE,
    Column,
    LocalReference,
    Model,
    PartialPodTemplate,
    Resource,
    Rule,
    Status,
    condition_path,
    keyed_by,
    name_rule,
)
from oarlock.api.storage import ModelUri, Storage
from oarlock_workers.adapters.records import NAME_PATTERN

AdapterName = Annotated[str, StringConstraints(max_length=128, pattern=NAME_PATTERN)]


def containers_are(*names: str) -> Rule:
    """For a partial template: a container with another name and no image is a misspelling."""
    return Rule(
        f"!has(self.spec) || !has(self.spec.containers) || self.spec.containers.all(c, c.name in {[*names]} "
        "? !has(c.command) && !has(c.args) : has(c.image))",
        f"Oarlock's own containers ({', '.join(names)}) take no command or args, and any other needs an image",
    )


class DeclaredAdapter(Model):
    """An adapter that is published from its source when this entry is added or changed, or pinned, or both."""

    rules = (Rule("has(self.source) || self.pinned", "needs a source, or pinned: true", ".source"),)

    name: AdapterName
    """What requests give as `model`."""
    source: ModelUri | None = None
    """A PEFT folder: hf://ORG/REPO[@REVISION], pvc://CLAIM/PATH or s3://BUCKET/PREFIX. Leave it out to pin an adapter
    that is published some other way."""
    secret_ref: LocalReference | None = None
    """A Secret with HF_TOKEN, or with the AWS_* keys. Defaults to `tokenSecretRef`, or to the storage's."""
    pinned: bool = False
    """Every engine loads it as it starts, and keeps it, so that no request has to wait for it."""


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
    template: Annotated[PartialPodTemplate, containers_are("catalog")] | None = None
    """Laid over the short-lived pods that check the storage, publish `adapters` and serve `oarlock adapters`. Their
    container is `catalog`."""


class PublishedAdapter(Model):
    """An entry of `spec.adapters` that was published."""

    name: str
    """The adapter's name."""
    source: str
    """Where it came from."""
    revision: str
    """The digest that it was published as."""


class HelperImage(Model):
    """The operator's image."""

    name: str
    """Its reference."""
    pull_policy: Literal["Always", "IfNotPresent", "Never"]
    """When nodes pull it."""


class AdapterCatalogStatus(Status):
    checked: str | None = None
    """A digest of the settings with which the storage last passed its check."""
    adapters: Annotated[list[PublishedAdapter], keyed_by("name")] = []
    """The entries of `spec.adapters` that were published."""
    pinned: list[str] = []
    """The pinned names, as the storage has them."""
    image: HelperImage | None = None
    """For the pod through which `oarlock adapters` reaches the storage."""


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
    status: AdapterCatalogStatus = AdapterCatalogStatus()
