"""What all of Oarlock's resources share.

The API server does the validating, from the schema and CEL rules that these models generate. A field's docstring is its
description in `kubectl explain` and in the API reference.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler, StringConstraints, WithJsonSchema
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

GROUP = "oarlock.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"


@dataclass(frozen=True)
class Rule:
    """A CEL rule: list it in a model's `rules`, or put it in a field's `Annotated[...]`."""

    expression: str
    message: str
    field: str | None = None  # the field to blame, such as ".max"

    def add_to(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        rule = {"rule": self.expression, "message": self.message} | ({"fieldPath": self.field} if self.field else {})
        return schema | {"x-kubernetes-validations": [*schema.get("x-kubernetes-validations", []), rule]}

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return self.add_to(handler(core))


IMMUTABLE = Rule("self == oldSelf", "cannot be changed")


def keyed_by(*keys: str) -> Any:
    """Marks a list whose items are unique by `keys`: `Annotated[list[Item], keyed_by("name")]`."""
    return Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [*keys]})


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, frozen=True, use_attribute_docstrings=True
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler.resolve_ref_schema(handler(core))
        for rule in cls.rules:
            schema.update(rule.add_to(schema))
        return schema

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_LABEL_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"

ObjectName = Annotated[str, StringConstraints(max_length=253, pattern=f"^{_DNS_NAME}$")]
LabelKey = Annotated[str, StringConstraints(max_length=317, pattern=f"^({_DNS_NAME}/)?{_LABEL_NAME}$")]
LabelValue = Annotated[str, StringConstraints(max_length=63, pattern=f"^{_LABEL_NAME}$")]

QUANTITY_SCHEMA = {
    "x-kubernetes-int-or-string": True,
    "minimum": 0,
    "pattern": r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$",
}
Quantity = Annotated[int | str, WithJsonSchema(QUANTITY_SCHEMA)]

# Templates stay plain dicts, which cost nothing to parse; their CRD schema is Kubernetes' own, so typos are refused.
POD_TEMPLATE_MARK = "x-oarlock-pod-template"
PodTemplate = Annotated[dict[str, Any], WithJsonSchema({POD_TEMPLATE_MARK: "whole"})]
PartialPodTemplate = Annotated[dict[str, Any], WithJsonSchema({POD_TEMPLATE_MARK: "partial"})]


class LocalReference(Model):
    """An object in the same namespace."""

    name: ObjectName
    """The object's name."""


class Topology(Model):
    """How close together a gang's pods run, in node labels."""

    required: LabelKey | None = None
    """All pods run on nodes that have one value of this label."""
    preferred: Annotated[list[LabelKey], Field(max_length=8)] = []
    """Labels from the widest level to the narrowest. The gang spans as few values of each as it can."""


class Service(Model):
    """How long a gang has run, which orders it in its queue."""

    arrived_at: datetime | None = None
    """Since when it has been running or waiting."""
    seconds: int = 0
    """Time run before the current run."""
    running_since: datetime | None = None
    """The start of the current run."""


class Condition(Model):
    """One aspect of a resource's state."""

    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    observed_generation: int | None = None
    last_transition_time: datetime


class Status(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    conditions: Annotated[list[Condition], keyed_by("type")] = []
    """The resource's state, with causes."""

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def is_true(self, type: str) -> bool:
        condition = self.condition(type)
        return condition is not None and condition.status == "True"


class Metadata(Model):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    generation: int = 1
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] | None = None


@dataclass(frozen=True)
class Column:
    """A column of `kubectl get`. Age is added to every resource."""

    name: str
    path: str
    type: Literal["string", "integer", "number", "boolean", "date"] = "string"
    wide: bool = False


@dataclass(frozen=True)
class Scale:
    """The fields behind the scale subresource."""

    wanted: str
    present: str
    selector: str


def condition_path(type: str, field: str = "status") -> str:
    return f'.status.conditions[?(@.type=="{type}")].{field}'


class Resource(Model):
    """A custom resource. A subclass is named as its kind, adds `spec` and narrows `status`."""

    plural: ClassVar[str]
    short_names: ClassVar[tuple[str, ...]] = ()
    namespaced: ClassVar[bool] = True
    columns: ClassVar[tuple[Column, ...]] = ()
    scale: ClassVar[Scale | None] = None

    metadata: Metadata
    status: Status = Status()

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def uid(self) -> str:
        return self.metadata.uid


def name_rule(max_length: int) -> Rule:
    """For a resource whose name goes into labels and into the names of what it makes."""
    return Rule(
        f"size(self.metadata.name) <= {max_length} && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
        f"metadata.name must have at most {max_length} lowercase letters, digits or '-', and start with a letter",
    )
