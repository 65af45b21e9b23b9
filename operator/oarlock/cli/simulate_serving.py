"""`oarlock simulate serving` and `oarlock simulate cluster`."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from oarlock.cli.simulation import NODE_COUNT, TRACE_FILE, json_option, plot_option, report, trace_errors
from oarlock.simulator.cluster import cluster_of, one_pool, split
from oarlock.simulator.faults import read_faults
from oarlock.simulator.job_trace import GPUS_PER_NODE, read_jobs
from oarlock.simulator.queue import check_fit
from oarlock.simulator.serving.compare import POLICIES, compare, tuning_runs
from oarlock.simulator.serving.fleet import Scenario
from oarlock.simulator.serving.profiles import engine_timing
from oarlock.simulator.serving.scenarios import ample, scenario_for
from oarlock.simulator.serving.timing import LLAMA_70B_A100
from oarlock.simulator.serving.workload import read_rates, read_requests

_SERVING_REQUESTS, _CLUSTER_REQUESTS = 250_000, 600_000
"""How many requests a rate curve gives when no peak is chosen, so that a run takes minutes."""


class Amount(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A finite number within bounds. A duration may have a unit, as in a ServingDeployment."""

    def __init__(self, least: float, most: float, duration: bool = False) -> None:
        self.name, self._least, self._most = "duration" if duration else "number", least, most
        self._units = {"": 1.0} | ({"ms": 0.001, "s": 1.0, "m": 60.0} if duration else {})

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]*)", str(value).strip())
        if not match or match[2] not in self._units:
            self.fail(f"{value!r} is not a {self.name} such as {'500ms or 2s' if len(self._units) > 1 else '2.5'}")
        if not self._least <= (amount := float(match[1]) * self._units[match[2]]) <= self._most:
            self.fail(f"{value} is not from {self._least:g} to {self._most:g}")
        return amount


def _scenario_options(command: Callable[..., None]) -> Callable[..., None]:
    latency = Amount(0.001, 3600, duration=True)
    options = [
        click.option("--trace", type=TRACE_FILE, required=True, help="Requests, in Azure's CSV or Mooncake's JSONL."),
        click.option("--peak", type=Amount(0.001, 1e6), help="Scale the load to this many requests/s at its busiest."),
        click.option("--from-day", type=Amount(0, 400), default=0, help="Where in the rate curve to begin."),
        click.option("--ttft", type=latency, help="Default: twice what an idle engine takes for the p99 prompt."),
        click.option("--tpot", type=latency, help="Default: twice what an idle engine takes for such a request."),
        click.option("--start-up", type=Amount(0, 3600, duration=True), default="120s", show_default=True),
        click.option("--engine", metavar="MODEL/HARDWARE/GPUS", help=f"Default: {LLAMA_70B_A100.name}."),
        click.option("--profile", type=TRACE_FILE, multiple=True, help="Fit the engine to these measurements."),
        click.option("--kv-tokens", type=click.IntRange(1, 10**10), help="What a replica's KV cache holds."),
        click.option("--one-pool", "unified", is_flag=True, help="Every replica does both prefill and decode."),
        click.option("--seed", type=click.IntRange(0), default=0, help="For drawn requests."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _scenario(rate: Path | None, days: float, requests: int, options: dict[str, Any]) -> tuple[Scenario, str]:
    timing, fitted = engine_timing(options["profile"], options["engine"], options["kv_tokens"])
    workload, peak, seed = read_requests(options["trace"]), options["peak"], options["seed"]
    if rate:
        curve = read_rates(rate).part(options["from_day"], days)
        peak = peak or float(f"{min(requests / curve.totals()[-1], 100):.2g}")
        workload = workload.under(curve, peak, seed)
    elif peak:
        workload = workload.at_peak(peak, seed)
    bounds = {"least": options.get("min_replicas", 1), "most": options.get("max_replicas", 1000)}
    objective = options["ttft"], options["tpot"]
    scenario = scenario_for(workload, timing, options["start_up"], *objective, not options["unified"], **bounds)
    return scenario, (
        f"{len(workload):,} requests in {workload.seconds / 3600:.3g} h{f', at most {peak:g} a second' if peak else ''}"
        f", on {timing.name}{fitted}; first token in {scenario.time_to_first_token:g} s, "
        f"{scenario.time_per_output_token * 1000:g} ms per token; start-up {scenario.start_up:g} s"
    )


@click.command()
@_scenario_options
@click.option("--rate", type=TRACE_FILE, help="A CSV file with time_s and requests_per_s, to draw requests under.")
@click.option("--days", type=Amount(0.001, 400), default=1, show_default=True, help="Of the rate curve.")
@click.option("--min-replicas", type=click.IntRange(0, 1000), default=1, show_default=True, help="Of each pool.")
@click.option("--max-replicas", type=click.IntRange(1, 1000), default=1000, show_default=True, help="Of each pool.")
@click.option("--policy", "policies", type=click.Choice(POLICIES), multiple=True, help="Only these, beside oarlock.")
@click.option("--tuning-runs", "runs", type=click.IntRange(1, 500), help="For each form of a peer. Default: 6 to 12.")
@click.option("--processes", type=click.IntRange(1, 64), help="For tuning. Default: one for each core, up to 8.")
@plot_option
@json_option
def serving(
    rate: Path | None,
    days: float,
    policies: tuple[str, ...],
    runs: int | None,
    processes: int | None,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Replay requests under Oarlock's autoscaler, and under its peers tuned to the same GPU-hours."""
    if options["min_replicas"] > options["max_replicas"]:
        raise click.UsageError("--min-replicas is above --max-replicas")
    if options["from_day"] and not rate:
        raise click.UsageError("--from-day needs --rate")
    with trace_errors():
        scenario, title = _scenario(rate, days, _SERVING_REQUESTS, options)
        processes = processes or (min(os.cpu_count() or 1, 8) if len(scenario.workload) > 2000 else 1)
        outcomes = compare(scenario, policies or POLICIES, runs or tuning_runs(scenario), processes)
        report(f"Simulated: {title}", {name: outcome.figures() for name, outcome in outcomes.items()}, as_json)
        if plot:
            from oarlock.simulator.serving.plots import plot_serving

            plot_serving(scenario, outcomes, f"Simulated: {title}", plot)


@click.command()
@click.option("--jobs", type=TRACE_FILE, required=True, help="A CSV file with arrival_s, service_sec and gpu_count.")
@click.option("--rate", type=TRACE_FILE, required=True, help="A CSV file with time_s and requests_per_s.")
@click.option("--nodes", type=NODE_COUNT, required=True, help=f"How many nodes of {GPUS_PER_NODE} GPUs.")
@click.option("--faults", type=TRACE_FILE, help="Node faults, in InfiniteHBD's JSON.")
@_scenario_options
@click.option("--days", type=Amount(0.001, 400), default=2, show_default=True, help="Of the rate curve, repeated.")
@click.option("--job-days", type=Amount(0.001, 400), default=28, show_default=True, help="From the trace's middle.")
@click.option("--serving-share", type=Amount(0.001, 1), default=0.25, show_default=True, help="Of GPUs, with headroom.")
@click.option("--efficiency", type=Amount(0.5, 1), default=0.8, show_default=True, help="Of a job at twice its GPUs.")
@plot_option
@json_option
def cluster(
    jobs: Path,
    rate: Path,
    nodes: int,
    faults: Path | None,
    days: float,
    job_days: float,
    serving_share: float,
    efficiency: float,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Replay jobs and requests on one pool, and on the same nodes divided between them."""
    with trace_errors():
        trace, events = read_jobs(jobs), read_faults(faults) if faults else []
        scenario, title = _scenario(rate, days, _CLUSTER_REQUESTS, options)
        copies = max(round(serving_share * nodes * GPUS_PER_NODE / (ample(scenario) * scenario.timing.gpus)), 1)
        setup = cluster_of(trace, job_days, nodes, events, scenario, copies, efficiency)
        check_fit(setup.jobs, nodes)
        ours, served = one_pool(setup)
        results = {"oarlock": ours, "split": split(setup, served)}
        title = (
            f"Simulated: {nodes:,} nodes for {math.ceil(setup.seconds / 86_400)} days, with {len(setup.jobs):,} jobs, "
            f"{sum(event.down for event in setup.faults)} node faults and {copies} deployments, each with {title}"
        )
        report(title, {name: result.figures for name, result in results.items()}, as_json)
        if plot:
            from oarlock.simulator.serving.plots import plot_cluster

            plot_cluster(setup, results, title, plot)
