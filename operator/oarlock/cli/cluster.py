"""`oarlock cluster`: a local cluster with Oarlock installed."""

import shlex
from typing import Any

import click

from oarlock import localcluster
from oarlock.localcluster.lifecycle import DEFAULT_GPUS, DEFAULT_NODES, MAX_GPUS, MAX_NODES

name_option = click.option(
    "--name", default=localcluster.DEFAULT_NAME, show_default=True, help="Clusters of different names run side by side."
)
model_option = click.option(
    "--model", "models", metavar="ID", multiple=True, help="A Hugging Face model for pods to use. May be repeated."
)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except localcluster.ClusterError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Group)
def cluster() -> None:
    """Start or stop a local cluster. Your own kubeconfig is never touched."""


@cluster.command()
@name_option
@click.option("--nodes", type=click.IntRange(1, MAX_NODES), help=f"How many nodes.  [default: {DEFAULT_NODES}]")
@click.option(
    "--gpus", type=click.IntRange(0, MAX_GPUS), metavar="PER_NODE", help=f"Stand-in GPUs.  [default: {DEFAULT_GPUS}]"
)
@model_option
def up(name: str, nodes: int | None, gpus: int | None, models: tuple[str, ...]) -> None:
    """Start a cluster and install the chart.

    If the cluster is running, bring its images and chart up to date with the sources.
    """
    if running := localcluster.find(name):
        has = running.state
        if nodes not in (None, has.nodes) or gpus not in (None, has.gpus):
            raise click.ClickException(
                f"the cluster {name!r} runs with --nodes {has.nodes} --gpus {has.gpus}: take it down to change that"
            )
        running.refresh_images()
        _install(running, models)
    else:
        localcluster.prepare(models)
        started = localcluster.start(name, nodes=nodes or DEFAULT_NODES, gpus=DEFAULT_GPUS if gpus is None else gpus)
        try:
            _install(started, models)
        except BaseException:
            started.down()
            raise


def _install(target: localcluster.Cluster, models: tuple[str, ...]) -> None:
    for model in models:
        target.add_model(model)
    target.install_chart()
    target.keep()
    kubeconfig, programs = (shlex.quote(str(path)) for path in (target.kubeconfig, localcluster.kubectl().parent))
    click.echo(
        f"The cluster is ready. For kubectl and helm:\n\n  export KUBECONFIG={kubeconfig} PATH={programs}:$PATH\n"
    )


@cluster.command()
@name_option
def down(name: str) -> None:
    """Remove the cluster, with its volumes. Downloads and builds stay cached."""
    click.echo(f"Removed the cluster {name!r}." if localcluster.down(name) else f"There is no cluster {name!r}.")


@cluster.command()
@name_option
def kubeconfig(name: str) -> None:
    """Print the path of the cluster's kubeconfig."""
    if not (running := localcluster.find(name)):
        raise click.ClickException(f"the cluster {name!r} is not running; `oarlock cluster up` starts it")
    click.echo(running.kubeconfig)


@cluster.command()
@model_option
def prepare(models: tuple[str, ...]) -> None:
    """Do the downloads and builds that `up` would, and start nothing."""
    localcluster.prepare(models)
