"""`oarlock explain`: a resource's conditions, pods and latest events, in one view."""

import asyncio
import json
import shutil
import textwrap
from collections import Counter
from pathlib import Path

import click

from oarlock.api.base import Resource
from oarlock.api.resources import RESOURCES
from oarlock.cli.options import cluster_errors, kubectl_options
from oarlock.controllers.ownership import OWNER_LABEL
from oarlock.controllers.pod import Pod, reduce_pod
from oarlock.kube.client import Api
from oarlock.kube.connection import Connection
from oarlock.kube.kinds import EVENT, POD, Json, kind_of

_EVENTS_SHOWN = 8


@click.command()
@click.argument("target", nargs=-1, required=True, metavar="KIND/NAME")
@kubectl_options
def explain(
    target: tuple[str, ...], namespace: str | None, context: str | None, kubeconfig: Path | None, output: str
) -> None:
    """Say why a resource waits or fails, and what would let it go on.

    For example: oarlock explain trainingjob/finetune
    """
    kind, _, name = "/".join(target).partition("/")
    if not name or "/" in name:
        raise click.UsageError("name one resource, as in trainingjob/finetune")
    type = _resource_type(kind)
    with cluster_errors():
        connection = Connection.load(kubeconfig, context)
        report = asyncio.run(_gather(connection, type, (namespace or connection.namespace) * type.namespaced, name))
    click.echo(json.dumps(report, indent=2) if output == "json" else _as_text(report))


def _resource_type(kind: str) -> type[Resource]:
    for each in RESOURCES:
        if kind.lower().removesuffix(".oarlock.dev") in (each.__name__.lower(), each.plural, *each.short_names):
            return each
    raise click.UsageError(f"{kind!r} is not one of {', '.join(each.__name__.lower() for each in RESOURCES)}")


async def _gather(connection: Connection, type: type[Resource], namespace: str, name: str) -> Json:
    async with Api(connection) as api:
        raw = await api.get(kind_of(type), namespace, name)
        if raw is None:
            raise click.ClickException(f"there is no {type.__name__} {name}" + (namespace and f" in {namespace}"))
        resource = type.model_validate(raw)
        pods, events = await asyncio.gather(
            api.list_all(POD, namespace or "default", {"labelSelector": f"{OWNER_LABEL}={resource.uid}"}),
            api.list_all(EVENT, namespace or "default", {"fieldSelector": f"involvedObject.uid={resource.uid}"}),
        )
    events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
    return {
        "kind": resource.kind,
        "namespace": namespace,
        "name": name,
        "upToDate": resource.status.observed_generation == resource.metadata.generation,
        "conditions": [condition.to_json() for condition in resource.status.conditions],
        "pods": Counter(_state(reduce_pod(pod)) for pod in pods),
        "events": [
            {"at": event.get("lastTimestamp"), "reason": event.get("reason"), "message": event.get("message", "")}
            for event in events[-_EVENTS_SHOWN:]
        ],
    }


def _state(pod: Pod) -> str:
    if pod.terminating:
        return "terminating"
    if pod.phase == "Pending":
        return "starting" if pod.node else "waiting for a node"
    return pod.phase.lower()


def _as_text(report: Json) -> str:
    lines = [f"{report['kind']} {report['namespace'] and report['namespace'] + '/'}{report['name']}"]
    if not report["upToDate"]:
        lines += _wrapped("The operator has not yet reported on the latest spec. If that lasts, check that it runs.")
    for condition in report["conditions"]:
        holds = "yes" if condition["status"] == "True" else "no"
        lines += ["", f"{condition['type']}: {holds} ({condition['reason']}), since {condition['lastTransitionTime']}"]
        lines += _wrapped(condition["message"])
    if report["pods"]:
        lines += ["", "Pods: " + ", ".join(f"{count} {state}" for state, count in report["pods"].items())]
    if report["events"]:
        lines += ["", "Latest events:"]
        for event in report["events"]:
            lines += _wrapped(f"{event['at']}  {event['reason']}: {event['message']}", hanging="    ")
    return "\n".join(lines)


def _wrapped(text: str, hanging: str = "  ") -> list[str]:
    """Messages quote users' logs, whose control characters must not reach the terminal."""
    width = min(shutil.get_terminal_size().columns, 120)
    printable = "".join(each if each.isprintable() or each == "\n" else " " for each in text)
    return [
        line
        for paragraph in printable.splitlines()
        for line in textwrap.wrap(
            paragraph, width, initial_indent="  ", subsequent_indent=hanging, break_on_hyphens=False
        )
    ]
