"""The pictures for `oarlock simulate serving --plot` and `oarlock simulate cluster --plot`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oarlock.simulator.cluster import Cluster, Result
from oarlock.simulator.job_trace import GPUS_PER_NODE
from oarlock.simulator.serving.fleet import Scenario
from oarlock.simulator.serving.replay import Outcome
from oarlock.simulator.serving.workload import DAY, Floats

_BINS = 120


def plot_serving(scenario: Scenario, outcomes: Mapping[str, Outcome], title: str, path: Path) -> None:
    workload, pools = scenario.workload, [*scenario.first_sizes]
    unit, name = (3600, "Hours") if workload.seconds > 3 * 3600 else (60, "Minutes")
    figure = Figure(figsize=(13, 2.1 * (4 + len(pools))), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    load, *sizes, first, each, missed = figure.subplots(4 + len(pools), sharex=True)
    edges = np.linspace(0, workload.seconds, _BINS + 1)
    middles, cuts = (edges[1:] + edges[:-1]) / 2 / unit, np.searchsorted(workload.arrivals, edges[1:-1])
    for label, weights in (("prompt", workload.prompts), ("output", workload.outputs)):
        load.plot(middles, np.histogram(workload.arrivals, edges, weights=weights)[0] / edges[1], label=label)
    load.set(ylabel="Offered tokens/s", ylim=(0, None))
    load.legend(loc="upper left", ncols=2)
    for number, (policy, outcome) in enumerate(outcomes.items()):
        style: dict[str, Any] = {"color": f"C{number}", "lw": 1, "alpha": 0.7, "label": policy}
        if policy == "oarlock":
            style |= {"lw": 2.2, "alpha": 1, "zorder": 3}
        for axes, pool in zip(sizes, pools, strict=True):
            times, counts = outcome.replicas(pool)
            axes.step(np.append(times, workload.seconds) / unit, np.append(counts, counts[-1:]), where="post", **style)
            axes.set(ylabel=f"{pool.capitalize()} replicas")
        first.plot(middles, _p99(outcome.first_token, cuts), **style)
        each.plot(middles, _p99(outcome.per_token, cuts) * 1000, **style)
        missed.plot(workload.arrivals[::20] / unit, 100 * np.cumsum(outcome.missed)[::20] / len(workload), **style)
    _objective(first, scenario.time_to_first_token, "First token, p99 (s)")
    _objective(each, scenario.time_per_output_token * 1000, "Per token, p99 (ms)")
    missed.set_yscale("symlog", linthresh=0.1)
    missed.set(ylabel="Missed so far (% of all)", xlabel=name, xlim=(0, workload.seconds / unit), ylim=(0, None))
    figure.legend(*missed.get_legend_handles_labels(), loc="outside lower center", ncols=len(outcomes))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def _p99(values: Floats, cuts: Any) -> Floats:
    parts = (part[np.isfinite(part)] for part in np.split(values, cuts))
    return np.array([np.quantile(part, 0.99) if len(part) else np.nan for part in parts])


def _objective(axes: Axes, limit: float, label: str) -> None:
    axes.axhline(limit, color="black", linestyle="--", linewidth=1)
    axes.set(ylabel=label, ylim=(0, 2 * limit))


def plot_cluster(cluster: Cluster, results: Mapping[str, Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    times = np.linspace(0, cluster.seconds, 3000)
    for axes, (policy, result) in zip(figure.subplots(len(results), sharex=True), results.items(), strict=True):
        held = np.array(result.held)
        _, training, serving = held[np.searchsorted(held[:, 0], times, side="right") - 1].T
        axes.stackplot(times / DAY, serving, training, labels=("serving", "training"))
        delay, missed = result.figures["mean_delay_s"], result.figures["missed_share"]
        axes.set_title(f"{policy}: jobs are delayed by {delay:,.0f} s on average, and {missed:.2%} of requests miss")
        axes.set(ylabel="GPUs held", xlim=(0, cluster.seconds / DAY), ylim=(0, cluster.nodes * GPUS_PER_NODE))
    axes.set_xlabel("Days")
    axes.legend(loc="lower right", ncols=2)
    figure.savefig(path, dpi=100)
