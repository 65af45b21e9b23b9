"""The options and the output that the `oarlock simulate` commands share."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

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
