"""The picture for `oarlock simulate queue --plot`."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oarlock.simulator.job_trace import Job
from oarlock.simulator.queue import LARGE_GANG_GPUS, Result

_TICKS = {1: "1 s", 60: "1 min", 600: "10 min", 3600: "1 h", 21600: "6 h", 86400: "1 day", 604800: "1 week"}


def plot_queue(jobs: Sequence[Job], results: Mapping[str, Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    (mean, worst), (everyone, large) = figure.subplots(2, 2, height_ratios=(1, 2))
    _bars(mean, results, "mean_delay_s", "Mean delay (s)")
    _bars(worst, results, "worst_large_gang_delay_s", f"Worst delay of a gang of {LARGE_GANG_GPUS} GPUs or more (s)")
    _tails(everyone, {name: result.delays for name, result in results.items()}, "All jobs")
    is_large = [job.gpus >= LARGE_GANG_GPUS for job in jobs]
    _tails(large, {name: list(compress(result.delays, is_large)) for name, result in results.items()}, "Large gangs")
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, results: Mapping[str, Result], figure: str, title: str) -> None:
    values = [result.figures[figure] for result in results.values()]
    axes.bar_label(axes.barh(list(results), values, color=[f"C{n}" for n in range(len(values))]), fmt=" {:,.0f}")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_title(title)


def _tails(axes: Axes, delays: Mapping[str, list[float]], title: str) -> None:
    longest = 60.0
    for name, values in delays.items():
        late = sorted(value for value in values if value >= 1)
        shares = [(len(late) - place) / len(values) for place in range(len(late))]
        axes.step([1, *late] if late else [], [shares[0], *shares] if late else [], label=name)
        longest = max([longest, *late[-1:]])
    axes.set(xlim=(1, longest * 1.5), ylim=(0.5 / max(1, *map(len, delays.values())), 1), xscale="log", yscale="log")
    ticks = {seconds: label for seconds, label in _TICKS.items() if seconds <= longest}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(title=title, xlabel="Delay", ylabel="Share delayed at least this long")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
