"""`oarlock top`: GPUs by node, queues, jobs and serving pools, live."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from oarlock.cli.options import cluster_errors, kubectl_options
from oarlock.cli.overview import Overview
from oarlock.kube.client import Api
from oarlock.kube.connection import Connection
from oarlock.kube.kinds import Json

# Each use has its own character too, so that the picture reads without colour.
_CELLS = {"training": ("█", "cyan"), "serving": ("▓", "magenta"), "other": ("▒", "yellow"), "free": ("·", "dim")}
_STATES = {"Running": "green", "Ready": "green", "Succeeded": "dim", "Failed": "red"}
_BAR_WIDTH = 16

Row = Sequence[str | Text]


@click.command()
@kubectl_options
@click.option("-A", "--all-namespaces", is_flag=True, help="Show jobs and deployments of every namespace.")
@click.option("--once", is_flag=True, help="Print everything once, as it does when the output is no terminal.")
def top(
    namespace: str | None, context: str | None, kubeconfig: Path | None, output: str, all_namespaces: bool, once: bool
) -> None:
    """Show GPUs by node, queues, training jobs and serving pools, live. Ctrl-C ends it."""
    with cluster_errors(), contextlib.suppress(KeyboardInterrupt):
        connection = Connection.load(kubeconfig, context)
        asyncio.run(_show(connection, "" if all_namespaces else namespace or connection.namespace, output, once))


async def _show(connection: Connection, namespace: str, output: str, once: bool) -> None:
    console = Console()
    async with Api(connection) as api:
        overview = Overview(api, namespace)
        await overview.load()
        if output == "json":
            click.echo(json.dumps(overview.snapshot(), indent=2))
        elif once or not console.is_terminal:
            console.print(render(overview.snapshot(), namespace))
        else:
            logging.disable(logging.WARNING)  # they would tear the screen; the view says when it is out of date
            following = asyncio.create_task(overview.follow())
            with Live(console=console, screen=True, auto_refresh=False) as live:
                while not following.done():
                    view = render(overview.snapshot(), namespace, console.height)
                    lost = Text("The API server does not answer: this is out of date.", "bold red")
                    live.update(Group(lost, view) if overview.is_cut_off else view, refresh=True)
                    await asyncio.sleep(1)
            await following


def render(snapshot: Json, namespace: str, height: int | None = None) -> Group:
    def name(row: Json) -> str:
        return str(row["name"] if namespace else f"{row['namespace']}/{row['name']}")

    sections: list[tuple[str, list[Row]]] = [
        ("NODE|MODEL|GPUS|FREE|", [_node(row) for row in snapshot["nodes"]]),
        ("QUEUE|GPUS|QUOTA|BORROWED|WEIGHT", [_queue(row) for row in snapshot["queues"]]),
        (
            "TRAINING|STATE|WORKERS|GPUS|STEP|LOSS|GOODPUT|RESTARTS",
            [(name(row), *_job(row)) for row in snapshot["jobs"]],
        ),
        (
            "SERVING|STATE|PREFILL|DECODE|GPUS|MODEL",
            [(name(row), *_deployment(row)) for row in snapshot["deployments"]],
        ),
    ]
    sections = [section for section in sections if section[1]]
    limit = _rows_each([len(rows) for _, rows in sections], height - 3 - 3 * len(sections)) if height else None
    parts: list[Text | Table] = [_summary(snapshot["nodes"])] if snapshot["nodes"] else []
    for header, rows in sections:
        parts += [Text(), _table(header.split("|"), rows, limit)]
    if not snapshot["jobs"] and not snapshot["deployments"]:
        where = f"{namespace}; -A shows all namespaces" if namespace else "the cluster"
        parts += [Text(), Text(f"No jobs or deployments in {where}.", "dim")]
    return Group(*parts)


def _rows_each(lengths: list[int], room: int) -> int:
    """The most rows for a section with which all sections fit."""
    return next((limit for limit in range(max(room, 1), 1, -1) if sum(min(each, limit) for each in lengths) <= room), 1)


def _table(header: list[str], rows: list[Row], limit: int | None) -> Table:
    table = Table(*header, box=None, pad_edge=False, header_style="bold")
    for column in table.columns:
        column.no_wrap = True
    for row in rows[:limit]:
        table.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in row))
    if limit is not None and len(rows) > limit:
        table.add_row(Text(f"and {len(rows) - limit} more", "dim"))
    return table


def _summary(nodes: list[Json]) -> Text:
    line = Text(f"{sum(node['gpus'] for node in nodes)} GPUs on {len(nodes)} nodes", "bold")
    for use, (cell, style) in _CELLS.items():
        line.append(f"   {cell} {sum(node[use] for node in nodes)} {use}", f"not bold {style}")
    return line


def _node(row: Json) -> Row:
    scale = min(_BAR_WIDTH / row["gpus"], 2)
    bar = Text.assemble(*((cell * round(row[use] * scale), style) for use, (cell, style) in _CELLS.items()))
    return row["name"], row["model"], bar, f"{row['free']}/{row['gpus']}", Text(", ".join(row["trouble"]), "red")


def _queue(row: Json) -> Row:
    return (
        row["name"],
        str(row["gpus"]),
        str(row["quota"]),
        str(max(row["gpus"] - row["quota"], 0)),
        f"{row['weight']:g}",
    )


def _job(row: Json) -> Row:
    formats = {"workers": "d", "gpus": "d", "step": "d", "loss": ".4g", "goodput": ".1%", "restarts": "d"}
    return _state(row), *("-" if row[field] is None else format(row[field], how) for field, how in formats.items())


def _deployment(row: Json) -> Row:
    pools = (f"{pool['ready']}/{pool['desired']}" if pool else "-" for pool in (row["prefill"], row["decode"]))
    return _state(row), *pools, str(row["gpus"]), row["model"]


def _state(row: Json) -> Text:
    return Text(row["state"], _STATES.get(row["state"], "yellow"))
