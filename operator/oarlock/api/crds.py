"""Turns a resource's model into its CustomResourceDefinition."""

from typing import Any

from oarlock.api.base import GROUP, POD_TEMPLATE_MARK, VERSION, Column, Resource, Rule
from oarlock.api.pod_schema import Schema, pod_template_schema

_AGE = Column("Age", ".metadata.creationTimestamp", "date")


def definition(resource: type[Resource]) -> dict[str, Any]:
    kind = resource.__name__
    names: dict[str, Any] = {"kind": kind, "singular": kind.lower(), "plural": resource.plural}
    names |= {"categories": ["oarlock"]} | ({"shortNames": [*resource.short_names]} if resource.short_names else {})
    columns = [
        {"name": column.name, "type": column.type, "jsonPath": column.path} | ({"priority": 1} if column.wide else {})
        for column in (*resource.columns, _AGE)
    ]
    subresources: dict[str, Any] = {"status": {}}
    if scale := resource.scale:
        paths = {"specReplicasPath": scale.wanted, "statusReplicasPath": scale.present}
        subresources["scale"] = paths | {"labelSelectorPath": scale.selector}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": subresources,
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema_of(resource)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes the users' resources, so `helm uninstall` leaves it.
        "metadata": {"name": f"{resource.plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "names": names,
            "scope": "Namespaced" if resource.namespaced else "Cluster",
            "versions": [version],
        },
    }


def schema_of(resource: type[Resource]) -> Schema:
    written = resource.model_json_schema()
    schema = _structural(written, written.get("$defs", {}))
    fields = schema["properties"]
    status = _without_defaults(fields["status"])
    header = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    schema["properties"] = header | {"spec": fields["spec"], "status": status}
    schema["required"] = [name for name in schema["required"] if name != "metadata"]
    return {key: value for key, value in schema.items() if value}


def _structural(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Rewrites JSON Schema in the subset that Kubernetes takes: no references, no unions, no null."""
    result = {key: value for key, value in schema.items() if key not in {"$defs", "title", "propertyNames"}}
    if reference := result.pop("$ref", None):
        return _merged(definitions[reference.rpartition("/")[2]], result, definitions)
    if options := result.pop("anyOf", None):
        (only,) = (option for option in options if option.get("type") != "null")
        return _merged(only, result, definitions)
    if result.get("default") in (None, []):
        result.pop("default", None)
    if "default" in result:
        result["default"] = _without_nulls(result["default"])
    if "description" in result:
        result["description"] = " ".join(result["description"].split())
    if mark := result.pop(POD_TEMPLATE_MARK, None):
        return result | pod_template_schema(whole=mark == "whole")
    if "const" in result:
        result["enum"] = [result.pop("const")]
    if result.get("minimum", 0) % 1:
        # The API server rounds the bound down when it is given a whole number, so 0 would pass for "at least 0.1".
        result = Rule(f"self >= {result['minimum']!r}", f"must be at least {result['minimum']}").add_to(result)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in result:
            result |= {bound: result[exclusive], exclusive: True}
    if patterned := result.pop("patternProperties", None):
        (result["additionalProperties"],) = patterned.values()
    if isinstance(result.get("additionalProperties"), bool) and result.pop("additionalProperties"):
        result["x-kubernetes-preserve-unknown-fields"] = True
    for key in ("items", "additionalProperties"):
        if key in result:
            result[key] = _structural(result[key], definitions)
    if "properties" in result:
        result["properties"] = {name: _structural(field, definitions) for name, field in result["properties"].items()}
    return result


def _merged(inner: Schema, outer: Schema, definitions: dict[str, Schema]) -> Schema:
    rules = [*inner.get("x-kubernetes-validations", []), *outer.get("x-kubernetes-validations", [])]
    return _structural(inner | outer | ({"x-kubernetes-validations": rules} if rules else {}), definitions)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item not in (None, [])}
    return value


def _without_defaults(schema: Schema) -> Schema:
    """A status holds only what the operator wrote."""
    result = {key: value for key, value in schema.items() if key != "default"}
    if "items" in result:
        result["items"] = _without_defaults(result["items"])
    if "properties" in result:
        result["properties"] = {name: _without_defaults(field) for name, field in result["properties"].items()}
    return result
