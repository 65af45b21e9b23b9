"""Metrics of running jobs, read from the coordinator at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oarlock.controllers.training.run import Run

_LABELS = ["namespace", "training_job"]
_PROGRESS = {
    "step": ("step", "Committed steps."),
    "loss": ("loss", "The loss of a recent step."),
    "samples_per_second": ("samples_per_second", "Recent throughput over all ranks."),
    "goodput_ratio": ("goodput", "The share of running time spent on steps done for the first time."),
    "checkpoint_step": ("checkpoint_step", "The step of the newest checkpoint."),
}


class TrainingMetrics(Collector):
    def __init__(self, runs: Mapping[str, Run]) -> None:
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        gauges = {
            field: GaugeMetricFamily(f"oarlock_training_{name}", text, labels=_LABELS)
            for name, (field, text) in _PROGRESS.items()
        }
        workers = GaugeMetricFamily("oarlock_training_workers", "Workers in the live generation.", labels=_LABELS)
        slow = GaugeMetricFamily("oarlock_training_slow_workers", "1 while a rank lags.", labels=_LABELS)
        restarts = CounterMetricFamily("oarlock_training_restarts", "By cause.", labels=[*_LABELS, "cause"])
        for run in [*self._runs.values()]:
            job, labels = run.job, [run.resource.namespace, run.resource.name]
            workers.add_metric(labels, job.workers)
            slow.add_metric(labels, job.slow_worker is not None)
            for cause, count in job.ledger.restarts:
                restarts.add_metric([*labels, cause], count)
            for field, value in job.tracker.summary() or ():
                if field in gauges and value is not None:
                    gauges[field].add_metric(labels, value)
        yield from (*gauges.values(), workers, slow, restarts)
