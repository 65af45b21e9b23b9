"""`oarlock simulate`: replay traces through the code that the operator runs."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from oarlock.simulator.job_trace import GPUS_PER_NODE, read_jobs
from oarlock.simulator.queue import POLICIES, simulate_queue
from oarlock.simulator.table import TraceError

TRACE_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NODE_COUNT = click.IntRange(1, 20_000)
_PICTURE_FORMATS = (".png", ".svg", ".pdf")


def _check_plot(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Before the replay, which takes a while."""
    if path is None:
        return None
    if path.suffix.lower() not in _PICTURE_FORMATS:
        raise click.BadParameter(f"the name must end in {', '.join(_PICTURE_FORMATS)}")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise click.BadParameter("it needs matplotlib: install Oarlock with its extra, as in pip install '.[cli]'")
    return path


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
plot_option = click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_check_plot,
    help="Also draw the results into this PNG, SVG or PDF file.",
)


@contextlib.contextmanager
def trace_errors() -> Iterator[None]:
    """Shows a bad trace, or a picture that can't be written, as a message with no traceback."""
    try:
        yield
    except (TraceError, OSError) as error:
        raise click.ClickException(str(error)) from error


def report(title: str, policies: Mapping[str, Mapping[str, float]], as_json: bool) -> None:
    """A column for each policy and a row for each figure."""
    if as_json:
        click.echo(json.dumps({"policies": policies}))
        return
    names = dict.fromkeys(name for figures in policies.values() for name in figures)
    rows = [["", *policies], *([name, *(_cell(figures.get(name)) for figures in policies.values())] for name in names)]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    click.echo(f"{title}\n")
    for name, *cells in rows:
        click.echo("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@click.group()
def simulate() -> None:
    """Replay a trace through Oarlock's scheduler and its peers' policies."""


@simulate.command()
@click.option("--trace", type=TRACE_FILE, required=True, help="A CSV file with arrival_s, service_sec and gpu_count.")
@click.option("--nodes", type=NODE_COUNT, required=True, help=f"How many nodes of {GPUS_PER_NODE} GPUs.")
@click.option("--policy", "policies", type=click.Choice(POLICIES), multiple=True, help="Only these. May be repeated.")
@plot_option
@json_option
def queue(trace: Path, nodes: int, policies: tuple[str, ...], plot: Path | None, as_json: bool) -> None:
    """Replay training jobs under Oarlock's scheduler and under Kueue's two queue orders."""
    with trace_errors():
        jobs = read_jobs(trace)
        results = {policy: simulate_queue(jobs, nodes, policy) for policy in dict.fromkeys(policies or POLICIES)}
        title = f"Simulated: {len(jobs):,} jobs on {nodes:,} nodes of {GPUS_PER_NODE} GPUs"
        report(title, {policy: result.figures for policy, result in results.items()}, as_json)
        if plot:
            from oarlock.simulator.queue_plot import plot_queue

            plot_queue(jobs, results, title, plot)
