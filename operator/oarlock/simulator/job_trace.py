"""A trace of training jobs."""

import math
from pathlib import Path
from typing import NamedTuple

from oarlock.simulator.table import TraceError, read_table

GPUS_PER_NODE = 8
_CENTURY = 100 * 365 * 86400.0


class Job(NamedTuple):
    arrival: float
    duration: float
    """Its run time when undisturbed. No policy is told this."""
    gpus: int

    def pods(self) -> tuple[int, int]:
        """How many, and the GPUs of each. A job's pods are alike, so one that spans nodes takes whole nodes."""
        return math.ceil(self.gpus / GPUS_PER_NODE), min(self.gpus, GPUS_PER_NODE)


def read_jobs(path: Path) -> list[Job]:
    """In order of arrival, with the first at time 0. Jobs that use no GPU are left out."""
    jobs = [
        Job(row.number("arrival_s", most=_CENTURY), row.number("service_sec", most=_CENTURY), gpus)
        for row in read_table(path, ("arrival_s", "service_sec", "gpu_count"))
        if (gpus := row.integer("gpu_count", most=1e6))
    ]
    if not jobs:
        raise TraceError(f"{path} has no job that uses a GPU")
    jobs.sort(key=lambda job: job.arrival)
    return [Job(job.arrival - jobs[0].arrival, job.duration, job.gpus) for job in jobs]
