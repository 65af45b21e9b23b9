"""TrainingJob: a gang of workers that run a PyTorch or Ray Train script, or a built-in recipe."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from oarlock.api.base import (
    IMMUTABLE,
    Column,
    LabelValue,
    LocalReference,
    Model,
    ObjectName,
    PartialPodTemplate,
    Resource,
    Rule,
    Topology,
    condition_path,
    name_rule,
)
from oarlock.api.catalog import AdapterName
from oarlock.api.storage import ModelSource, Storage, StorageUri
from oarlock.api.training_status import TrainingJobStatus
from oarlock_workers.agent.protocol import MAX_PROCESSES
from oarlock_workers.training.recipes.config import RecipeSettings

MAX_WORKERS = 4096

WorkerCount = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
Seconds = Annotated[int, Field(ge=1, le=2**31 - 1)]

_TRAINER = "self.template.spec.containers[0]"
_HAS_TRAINER = "has(self.template) && has(self.template.spec) && has(self.template.spec.containers)"
# Workers that ran different code or settings would compute nonsense together.
FIXED_WHILE_RUNNING = ("template", "recipe", "runtime", "processesPerWorker", "checkpoint", "publish")


class Workers(Model):
    """How many pods train. With `max` above `min`, the job grows into idle GPUs and shrinks when they are needed."""

    rules = (
        Rule("!has(self.max) || self.max >= self.min", "must be at least min", ".max"),
        Rule("self.min % self.multipleOf == 0", "must be a multiple of multipleOf", ".min"),
        Rule("!has(self.max) || self.max % self.multipleOf == 0", "must be a multiple of multipleOf", ".max"),
    )

    min: WorkerCount = 1
    """The job starts only when this many fit."""
    max: WorkerCount | None = None
    """Defaults to `min`."""
    multiple_of: WorkerCount = 1
    """The number of workers is always a multiple of this."""


class FailurePolicy(Model):
    """What happens when workers fail."""

    max_restarts: Annotated[int, Field(ge=0, le=1_000_000)] = 3
    """How many errors of the script are survived. Lost nodes, evictions and preemptions don't count."""
    fatal_exit_codes: Annotated[list[Annotated[int, Field(ge=1, le=255)]], Field(max_length=255)] = []
    """Exit codes that fail the job at once."""
    backoff_seconds: Annotated[int, Field(ge=0, le=300)] = 2
    """The wait before a restart. It doubles with each failure in a row, up to five minutes."""
    hang_timeout_seconds: Seconds = 300
    """With the library, how long a step may stall before the rank at fault is restarted. At least ten usual steps are
    allowed, and first steps, evaluation and saving are exempt."""
    recovery_timeout_seconds: Seconds = 30
    """With the library, how long a survivor may take to leave a broken generation before its process is restarted."""
    slow_workers: Literal["Report", "Replace"] = "Report"
    """With the library, what to do with a worker that keeps the others waiting."""


class Publish(Model):
    """Where the trained adapter goes."""

    catalog: ObjectName
    """An AdapterCatalog in the same namespace."""
    adapter: AdapterName
    """The name to publish under."""
    every_steps: Seconds | None = None
    """Also publish while training, at this interval."""


class ConfigMapKey(Model):
    """A file in a ConfigMap."""

    name: ObjectName
    """The ConfigMap."""
    key: Annotated[str, StringConstraints(max_length=253, pattern=r"^[-_A-Za-z0-9][-._A-Za-z0-9]*$")]
    """The file's key."""


class TrainingData(Model):
    """A JSON Lines file in which each row has `messages` or `text`."""

    rules = (Rule("has(self.uri) != has(self.configMap)", "needs either uri or configMap"),)

    uri: StorageUri | None = None
    """pvc://CLAIM/PATH or s3://BUCKET/KEY."""
    secret_ref: LocalReference | None = None
    """For S3, a Secret with the AWS_* keys."""
    config_map: ConfigMapKey | None = None
    """For data of up to 1 MiB."""


class Recipe(RecipeSettings, Model):
    """Fine-tunes a causal language model with no script of your own."""

    rules = (Rule("!has(self.lora) || self.method == 'lora'", "is only for method lora", ".lora"),)

    model: ModelSource
    """The model to start from."""
    data: TrainingData
    """What to train on."""
    export: Storage | None = None
    """A folder for the finished model or adapter, in Hugging Face's format."""


class TrainingJobSpec(Model):
    rules = (
        Rule(
            f"has(self.recipe) || {_HAS_TRAINER} && has({_TRAINER}.command) && size({_TRAINER}.command) > 0",
            "the first container needs a command, since Oarlock starts it and cannot see the image's entrypoint; "
            "or set spec.recipe",
            ".template",
        ),
        Rule(
            f"has(self.recipe) || !({_HAS_TRAINER}) || self.template.spec.containers.all(c, has(c.image))",
            "each container needs an image",
            ".template",
        ),
        Rule(
            f"!has(self.recipe) || !({_HAS_TRAINER}) || !has({_TRAINER}.command) && !has({_TRAINER}.args)",
            "the first container runs spec.recipe, so it takes no command or args",
            ".template",
        ),
        Rule(
            "!has(self.template) || !has(self.template.spec) || !has(self.template.spec.activeDeadlineSeconds)",
            "would only have workers replaced: use spec.activeDeadlineSeconds",
            ".template.spec.activeDeadlineSeconds",
        ),
        Rule("!has(self.recipe) || self.runtime == 'torch'", "must be torch for a recipe", ".runtime"),
        Rule(
            "!has(self.processesPerWorker) || self.runtime == 'torch'",
            "is only for runtime torch: Ray starts its own",
            ".processesPerWorker",
        ),
        Rule(
            "!has(self.recipe) || has(self.publish) || has(self.recipe.export)",
            "needs spec.publish or spec.recipe.export, or its result would be lost",
            ".recipe",
        ),
        Rule(
            "!has(self.recipe) || !has(self.publish) || self.recipe.method == 'lora'",
            "takes only adapters: use spec.recipe.export for method full",
            ".publish",
        ),
    )

    workers: Workers = Workers()
    """How many pods train. It can be edited while the job runs."""
    template: PartialPodTemplate | None = None
    """A worker's pod. The command of its first container runs once for each GPU."""
    recipe: Recipe | None = None
    """A built-in script. Its workers have one nvidia.com/gpu, unless `template` gives resources."""
    runtime: Literal["torch", "ray"] = "torch"
    """With ray, the workers form a Ray cluster and the command runs once, on its head."""
    processes_per_worker: Annotated[int, Field(ge=1, le=MAX_PROCESSES)] | None = None
    """Defaults to what a `torchrun` command is told, or else to the number of GPUs."""
    queue: Annotated[ObjectName, IMMUTABLE] | None = None
    """The Queue whose quota the job counts against."""
    topology: Topology | None = None
    """How close together the workers run."""
    gpu_models: Annotated[list[LabelValue], Field(max_length=16)] = []
    """The GPU models that will do, the best first. All workers get the same one."""
    checkpoint: Storage | None = None
    """Where the library keeps checkpoints. Other scripts find it in OARLOCK_CHECKPOINT_URI."""
    saves_on_sigterm: bool = False
    """Says that a script without the library saves its work on SIGTERM and resumes from there. The scheduler may then
    pause or move it for jobs of equal priority."""
    publish: Publish | None = None
    """Where the trained adapter goes."""
    failure_policy: FailurePolicy = FailurePolicy()
    """What happens when workers fail."""
    suspend: bool = False
    """Gives the workers notice and removes them, until it is false again."""
    active_deadline_seconds: Seconds | None = None
    """Fails the job this long after `status.startTime`."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Deletes the job, and its pods with their logs, this long after it ends."""


def _fixed_while_running(field: str) -> Rule:
    new, old = f"self.spec.{field}", f"oldSelf.spec.{field}"
    return Rule(
        "!has(oldSelf.status) || !has(oldSelf.status.membership) || size(oldSelf.status.membership.pods) == 0 || "
        f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))",
        "cannot be changed while workers run: suspend the job first",
        f".spec.{field}",
    )


class TrainingJob(Resource):
    """Trains on a gang of workers, through crashes, lost nodes, preemption and resizing."""

    plural = "trainingjobs"
    short_names = ("tjob",)
    rules = (name_rule(52), *map(_fixed_while_running, FIXED_WHILE_RUNNING))
    columns = (
        Column("State", ".status.state"),
        Column("Workers", ".status.workers", "integer"),
        Column("Step", ".status.progress.step", "integer"),
        Column("Loss", ".status.progress.loss", "number"),
        Column("Errors", ".status.restarts.user", "integer"),
        Column("Goodput", ".status.progress.goodput", "number", wide=True),
        Column("Queue", ".spec.queue", wide=True),
        Column("Message", condition_path("Running", "message"), wide=True),
    )

    spec: TrainingJobSpec
    status: TrainingJobStatus = TrainingJobStatus()

    @property
    def finished(self) -> bool:
        return self.status.completion_time is not None
