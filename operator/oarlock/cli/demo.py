"""`oarlock demo`: the whole path on a local cluster, told as it goes."""

import json
import shlex
import sys
import time
from pathlib import Path

import click

from oarlock import localcluster
from oarlock.cli.cluster import name_option
from oarlock.demo import first_act, second_act
from oarlock.demo.first_act import ADAPTER, DEPLOYMENT, JOB, MODEL, QUESTION
from oarlock.demo.stage import Stage, ask


@click.command()
@name_option
@click.option("--one-pool", is_flag=True, help="Then show training and serving trading a GPU as the load changes.")
def demo(name: str, one_pool: bool) -> None:
    """Start a local cluster, fine-tune a small model on two nodes, serve the adapter, and ask it a question.

    The cluster stays up, for you to go on with kubectl and curl. `oarlock cluster down` removes it.
    """
    started = time.monotonic()
    down = "oarlock cluster down" + ("" if name == localcluster.DEFAULT_NAME else f" --name {name}")
    try:
        stage = Stage(_cluster(name), "default", click.echo)
        click.secho(f"\nTraining an adapter for {MODEL} on two nodes, while vLLM starts", bold=True)
        first_act.train_and_serve(stage)
        _ask_both(stage)
        if one_pool:
            click.secho("\nOne pool: training gives way to serving, and grows back", bold=True)
            second_act.trade_gpus(stage)
    except localcluster.ClusterError as error:
        left = f"\nThe cluster is still up; `{down}` removes it." if localcluster.find(name) else ""
        raise click.ClickException(f"{error}{left}") from None
    click.secho(f"\nDone in {time.monotonic() - started:.0f} s. The cluster is still up:\n", bold=True)
    click.echo(_next_steps(stage, down))


def _cluster(name: str) -> localcluster.Cluster:
    if running := localcluster.find(name):
        click.echo(f"Using the running cluster {name!r}.")
        return running
    localcluster.prepare([MODEL])
    cluster = localcluster.start(name)
    try:
        cluster.install_chart()
    except BaseException:
        cluster.down()
        raise
    cluster.keep()
    return cluster


def _ask_both(stage: Stage) -> None:
    click.secho(f"\nAsking through the router: {QUESTION}", bold=True)
    with stage.endpoint(DEPLOYMENT) as api:
        for label, model in (("The base model", DEPLOYMENT), ("The adapter", ADAPTER)):
            click.echo(f"\n  {label} (model: {model})\n    ", nl=False)
            for piece in ask(api, model, QUESTION):
                click.secho(piece.replace("\n", "\n    "), nl=False, fg="green" if model == ADAPTER else None)
            click.echo()


def _next_steps(stage: Stage, down: str) -> str:
    programs = shlex.quote(f"{localcluster.kubectl().parent}:{Path(sys.executable).parent}")
    body = json.dumps({"model": ADAPTER, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0})
    return f"""\
  export KUBECONFIG={shlex.quote(str(stage.cluster.kubeconfig))} PATH={programs}:$PATH
  kubectl get oarlock,pods
  oarlock explain trainingjob/{JOB}

  kubectl port-forward service/{DEPLOYMENT} 8000:80 &
  KEY=$(kubectl get secret {DEPLOYMENT}-api-key -o jsonpath='{{.data.api-key}}' | base64 -d)
  curl localhost:8000/v1/chat/completions -H "Authorization: Bearer $KEY" -H 'Content-Type: application/json' \\
    -d {shlex.quote(body)}

  {down}"""
