"""ServingDeployment: vLLM engines behind Oarlock's router."""

from typing import Annotated

from pydantic import Field, StringConstraints, WithJsonSchema

from oarlock.api.autoscaling import Autoscaling, AutoscalingStatus, Replicas, Slo, WarmNodes
from oarlock.api.base import (
    Column,
    LocalReference,
    Model,
    ObjectName,
    PartialPodTemplate,
    Resource,
    Rule,
    Scale,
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
    Rule(
        "!self.matches('^--(nnodes|node.rank|master.addr|headless|disable.log.stats)(=|$)')",
        "Oarlock sets this flag from nodesPerReplica, and needs vLLM's statistics to tell when an engine is stuck",
    ),
]
Arguments = Annotated[list[Argument], Field(max_length=128)]
ModelName = Annotated[str, StringConstraints(max_length=200, pattern=r"^[A-Za-z0-9][-A-Za-z0-9._/:]*$")]
Share = Annotated[
    int | str,
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "minimum": 0, "maxLength": 4, "pattern": "^(100|[1-9]?[0-9])%$"}
    ),
]


class ModelCache(Model):
    """A disk on which downloaded weights and vLLM's compiled graphs outlive a pod."""

    rules = (Rule("has(self.hostPath) != has(self.claimName)", "give either hostPath or claimName"),)

    host_path: (
        Annotated[str, StringConstraints(max_length=512, pattern=r"^(/[-_A-Za-z0-9][-._A-Za-z0-9]*)+$")] | None
    ) = None
    """A folder on each node. Each namespace gets its own folder in it, and must allow hostPath volumes."""
    claim_name: ObjectName | None = None
    """A claim that every engine's node can mount. If its volume is a hostPath, each node has its own cache."""
    max_gibibytes: Annotated[int, Field(ge=1)] = 500
    """Beyond this, the models that were used longest ago, and aren't in use, are removed."""


class ServedModel(ModelSource):
    """The base model. A Hugging Face branch or tag is pinned to its commit until `uri` changes."""

    name: ModelName | None = None
    """What requests give as `model`. Defaults to ORG/REPO for Hugging Face, and otherwise to the deployment's name."""
    variant_of: ModelName | None = None
    """The catalog's `baseModel`, where `uri` is a copy of it under another name, such as a quantized one."""
    cache: ModelCache | None = None
    """With it, a node downloads the model once. Without it, each pod does."""


class Pool(Model):
    """Engines that are alike."""

    replicas: Replicas = Replicas()
    """The size of the pool."""
    nodes_per_replica: Annotated[int, Field(ge=1, le=64)] = 1
    """How many pods one engine spans. They are scheduled, and restarted, together."""
    args: Arguments = []
    """Arguments of `vllm serve` for this pool, after those of `spec.args`."""
    template: Annotated[PartialPodTemplate, containers_are("vllm", "sidecar")] | None = None
    """Laid over the engine's pod. Its containers are `vllm`, which has one GPU by default, and `sidecar`; its init
    container is `download`."""


class Router(Model):
    """The pods that take requests."""

    replicas: Annotated[int, Field(ge=1, le=100)] = 2
    """How many routers run."""
    share_prefix_cache: bool = False
    """Lets API keys use each other's cached prompts. One key can then tell, by timing, what another has asked."""
    template: Annotated[PartialPodTemplate, containers_are("router")] | None = None
    """Laid over the router's pod. Its container is `router`."""


class Rollout(Model):
    """Bounds on each pool while engines are replaced: a number of replicas, or a percentage, rounded up."""

    rules = (
        Rule(
            "!(string(self.maxSurge) in ['0', '0%'] && has(self.maxUnavailable) "
            "&& string(self.maxUnavailable) in ['0', '0%'])",
            "maxSurge and maxUnavailable can't both be 0",
            ".maxUnavailable",
        ),
    )

    max_surge: Share = "25%"
    """How many replicas may run beyond the pool's size."""
    max_unavailable: Share | None = None
    """How many may be missing, when there is no room to surge or a node is drained. By default 25%, but never the last
    decode engine."""


class ServingDeploymentSpec(Model):
    model: ServedModel
    """The base model."""
    args: Arguments = []
    """Arguments of `vllm serve` for every engine. They override Oarlock's defaults."""
    prefill: Pool | None = None
    """Engines that compute prompts and hand the KV cache to decode. Without them, decode does both phases."""
    decode: Pool = Pool()
    """Engines that generate tokens."""
    slo: Slo | None = None
    """The latency for which pools are sized, between `replicas.min` and `replicas.max`."""
    autoscaling: Autoscaling | None = None
    """Limits on the autoscaler."""
    adapter_catalog: ObjectName | None = None
    """An AdapterCatalog in this namespace, whose adapters requests can give as `model`."""
    router: Router = Router()
    """The pods that take requests."""
    rollout: Rollout = Rollout()
    """Bounds on each pool while engines are replaced."""
    stuck_after_seconds: Annotated[int, Field(ge=8, le=3600)] = 120
    """An engine that has work and takes no step for this long is restarted. Compiling a kernel counts as no step."""
    api_key_secret_ref: LocalReference | None = None
    """A Secret each of whose values is an API key. By default, NAME-api-key is generated."""
    queue: ObjectName | None = None
    """The Queue whose quota the engines count against."""
    topology: Topology | None = None
    """How close together a replica's pods run, and the first prefill and decode. Later replicas prefer to be near."""


class PoolStatus(Model):
    """A pool's engines."""

    desired: int
    """How many the spec asks for."""
    ready: int
    """How many take requests, of any revision."""
    updated: int
    """How many of those have the current revision."""


class PinnedModel(Model):
    """A Hugging Face address, and the commit that it stood for when it was first seen."""

    uri: str
    """As in the spec."""
    commit: str
    """What every engine downloads."""


class ServingDeploymentStatus(Status):
    revision: str | None = None
    """Names the engines that the spec asks for. It changes with anything that needs new pods."""
    stable_revision: str | None = None
    """The last revision that was rolled out. It is kept at full strength until a newer one works."""
    model: PinnedModel | None = None
    """The model's commit."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
    api_key_secret: str | None = None
    """The Secret that holds the API keys."""
    prefill: PoolStatus | None = None
    """The prefill engines."""
    decode: PoolStatus | None = None
    """The decode engines."""
    selector: str | None = None
    """Selects the decode engines' pods, for a HorizontalPodAutoscaler."""
    autoscaling: AutoscalingStatus | None = None
    """What the autoscaler decided and learned."""
    warm_nodes: WarmNodes | None = None
    """Nodes whose cache holds the model."""


class ServingDeployment(Resource):
    """A model and its adapters, served by vLLM behind an OpenAI-compatible endpoint."""

    plural = "servingdeployments"
    short_names = ("serving",)
    rules = (name_rule(40),)
    scale = Scale(".spec.decode.replicas.min", ".status.decode.ready", ".status.selector")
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
    def is_autoscaled(self) -> bool:
        return any(pool.replicas.most > pool.replicas.min for pool in self.pools.values())

    def size_of(self, pool: str) -> int:
        replicas, decided = self.pools[pool].replicas, self.status.autoscaling
        return min(max(decided.replicas.get(pool, 0) if decided else 0, replicas.min), replicas.most)

    @property
    def hub_repository(self) -> str | None:
        uri = self.spec.model.uri
        return uri.removeprefix("hf://").partition("@")[0] if uri.startswith("hf://") else None

    @property
    def model_name(self) -> str:
        return self.spec.model.name or self.hub_repository or self.name
