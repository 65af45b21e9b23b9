"""ServingDeployment: vLLM engines behind Oarlock's router."""

from typing import Annotated

from pydantic import Field, StringConstraints

from oarlock.api.base import (
    Column,
    LocalReference,
    Model,
    ObjectName,
    PartialPodTemplate,
    Resource,
    Rule,
    Status,
    Topology,
    condition_path,
    name_rule,
)
from oarlock.api.catalog import containers_are
from oarlock.api.storage import ModelSource

Argument = Annotated[
    str,
    StringConstraints(max_length=8192),
    Rule("!self.matches('^--[-a-z0-9_.]{1,80} ')", "write a flag and its value as two items, or as --flag=value"),
    Rule(
        "!self.matches('^--(host|port|uds|api.key|model|served.model.name)(=|$)')",
        "Oarlock sets this flag; see model.uri, model.name and apiKeySecretRef",
    ),
]
Arguments = Annotated[list[Argument], Field(max_length=128)]
ModelName = Annotated[str, StringConstraints(max_length=200, pattern=r"^[A-Za-z0-9][-A-Za-z0-9._/:]*$")]


class ServedModel(ModelSource):
    """The base model."""

    name: ModelName | None = None
    """What requests give as `model`. Defaults to ORG/REPO for Hugging Face, and otherwise to the deployment's name."""
    variant_of: ModelName | None = None
    """The catalog's `baseModel`, where `uri` is a copy of it under another name, such as a quantized one."""


class Replicas(Model):
    """The size of a pool."""

    min: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many replicas run."""


class Pool(Model):
    """Engines that are alike."""

    replicas: Replicas = Replicas()
    """The size of the pool."""
    args: Arguments = []
    """Arguments of `vllm serve` for this pool, after those of `spec.args`."""
    template: Annotated[PartialPodTemplate, containers_are("vllm", "sidecar")] | None = None
    """Laid over the engine's pod. Its containers are `vllm`, which has one GPU by default, and `sidecar`; its init
    container is `download`."""


class Router(Model):
    """The pods that take requests."""

    replicas: Annotated[int, Field(ge=1, le=100)] = 2
    """How many routers run."""
    template: Annotated[PartialPodTemplate, containers_are("router")] | None = None
    """Laid over the router's pod. Its container is `router`."""


class ServingDeploymentSpec(Model):
    model: ServedModel
    """The base model."""
    args: Arguments = []
    """Arguments of `vllm serve` for every engine. They override Oarlock's defaults."""
    prefill: Pool | None = None
    """Engines that compute prompts and hand the KV cache to decode. Without them, decode does both phases."""
    decode: Pool = Pool()
    """Engines that generate tokens."""
    adapter_catalog: ObjectName | None = None
    """An AdapterCatalog in this namespace, whose adapters requests can give as `model`."""
    router: Router = Router()
    """The pods that take requests."""
    api_key_secret_ref: LocalReference | None = None
    """A Secret each of whose values is an API key. By default, NAME-api-key is generated."""
    queue: ObjectName | None = None
    """The Queue whose quota the engines count against."""
    topology: Topology | None = None
    """How close together the first prefill and decode engines run."""


class PoolStatus(Model):
    """A pool's engines."""

    desired: int
    """How many the spec asks for."""
    ready: int
    """How many take requests, of any revision."""
    updated: int
    """How many of those have the current revision."""


class ServingDeploymentStatus(Status):
    revision: str | None = None
    """Names the engines that the spec asks for. It changes with anything that needs new pods."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
    api_key_secret: str | None = None
    """The Secret that holds the API keys."""
    prefill: PoolStatus | None = None
    """The prefill engines."""
    decode: PoolStatus | None = None
    """The decode engines."""


class ServingDeployment(Resource):
    """A model and its adapters, served by vLLM behind an OpenAI-compatible endpoint."""

    plural = "servingdeployments"
    short_names = ("serving",)
    rules = (name_rule(40),)
    columns = (
        Column("Ready", condition_path("Ready")),
        Column("State", condition_path("Progressing", "reason")),
        Column("Prefill", ".status.prefill.ready", "integer"),
        Column("Decode", ".status.decode.ready", "integer"),
        Column("URL", ".status.url"),
        Column("Model", ".spec.model.uri", wide=True),
        Column("Revision", ".status.revision", wide=True),
    )

    spec: ServingDeploymentSpec
    status: ServingDeploymentStatus = ServingDeploymentStatus()

    @property
    def pools(self) -> dict[str, Pool]:
        return ({"prefill": self.spec.prefill} if self.spec.prefill else {}) | {"decode": self.spec.decode}

    @property
    def hub_repository(self) -> str | None:
        uri = self.spec.model.uri
        return uri.removeprefix("hf://").partition("@")[0] if uri.startswith("hf://") else None

    @property
    def model_name(self) -> str:
        return self.spec.model.name or self.hub_repository or self.name
