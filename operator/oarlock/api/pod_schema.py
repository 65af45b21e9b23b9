"""The schema of a pod template, derived from the Kubernetes client's own models."""

import re
from functools import cache
from typing import Any

import kubernetes.client

from oarlock.api.base import QUANTITY_SCHEMA

Schema = dict[str, Any]

_STRING_MAP: Schema = {"type": "object", "additionalProperties": {"type": "string"}}
_METADATA: Schema = {"type": "object", "properties": {"annotations": _STRING_MAP, "labels": _STRING_MAP}}
_LEAVES: dict[str, Schema] = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "bool": {"type": "boolean"},
    "object": {"x-kubernetes-int-or-string": True},
    "quantity": QUANTITY_SCHEMA,
    "V1ObjectMeta": _METADATA,
}
# The client calls quantities strings, but manifests write `nvidia.com/gpu: 1`.
_QUANTITY_FIELDS = {"divisor", "limits", "overhead", "requests", "sizeLimit"}
_SET_BY_OARLOCK = {"ephemeralContainers", "nodeName", "schedulerName", "schedulingGates"}


@cache
def pod_template_schema(*, whole: bool) -> Schema:
    """A whole template has containers; a partial one is laid over a pod that Oarlock builds."""
    fields = {name: field for name, field in _of("V1PodSpec")["properties"].items() if name not in _SET_BY_OARLOCK}
    by_name = {"maxItems": 64, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    fields["containers"] |= by_name | {"minItems": 1}
    fields["initContainers"] |= by_name
    spec = {"type": "object", "properties": fields} | ({"required": ["containers"]} if whole else {})
    template = {"type": "object", "properties": {"metadata": _METADATA, "spec": spec}}
    return template | ({"required": ["spec"]} if whole else {})


def _of(type_name: str) -> Schema:
    if match := re.fullmatch(r"List\[(.+)]", type_name):
        return {"type": "array", "items": _of(match[1])}
    if match := re.fullmatch(r"Dict\[str, (.+)]", type_name):
        return {"type": "object", "additionalProperties": _of(match[1])}
    if type_name in _LEAVES:
        return _LEAVES[type_name]
    model = getattr(kubernetes.client, type_name)
    names: dict[str, str] = model.attribute_map
    properties = {
        names[attribute]: _of(re.sub(r"str(?=]|$)", "quantity", of) if names[attribute] in _QUANTITY_FIELDS else of)
        for attribute, of in model.openapi_types.items()
    }
    required = sorted(
        names[name] for name, field in model.model_fields.items() if name in names and field.is_required()
    )
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})
