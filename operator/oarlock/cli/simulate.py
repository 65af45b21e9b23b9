"""`oarlock simulate`: replay traces through the code that the operator runs."""

from pathlib import Path

import click

from oarlock.cli import simulate_serving
from oarlock.cli.simulation import NODE_COUNT, TRACE_FILE, json_option, plot_option, report, trace_errors
from oarlock.simulator.job_trace import GPUS_PER_NODE, read_jobs
from oarlock.simulator.queue import POLICIES, simulate_queue


@click.group(commands=[simulate_serving.serving, simulate_serving.cluster])
def simulate() -> None:
    """Replay a trace through Oarlock's scheduler and autoscaler, and their peers' policies."""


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
