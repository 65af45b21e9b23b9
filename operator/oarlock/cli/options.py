"""The options that commands share with kubectl."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import click

from oarlock.kube.client import ApiError
from oarlock.kube.connection import ConnectionSetupError

F = TypeVar("F", bound=Callable[..., object])


def kubectl_options(command: F) -> F:
    """Adds `namespace`, `context`, `kubeconfig` and `output`."""
    options = (
        click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True),
        click.option("--kubeconfig", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
        click.option("--context", help="The kubeconfig context to use."),
        click.option("-n", "--namespace", help="Defaults to the context's namespace."),
    )
    for option in options:
        command = option(command)
    return command


@contextlib.contextmanager
def cluster_errors() -> Iterator[None]:
    """Shows a refusal or an unreachable cluster as a message, with no traceback."""
    try:
        yield
    except (ApiError, ConnectionSetupError) as error:
        raise click.ClickException(str(error)) from error
