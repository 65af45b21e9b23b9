"""`oarlock simulate queue`: one job trace under each policy, and the figures that compare them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.simulator.fifo import replay_fifo
from oarlock.simulator.job_replay import JobReplay
from oarlock.simulator.job_trace import GPUS_PER_NODE, Job
from oarlock.simulator.table import TraceError

POLICIES = ("oarlock", "oarlock-no-yield", "strict-fifo", "best-effort-fifo")
LARGE_GANG_GPUS = 32


class Result(NamedTuple):
    delays: list[float]
    """For each job: its finish, less its arrival and its run time."""
    figures: dict[str, float]


def check_fit(jobs: Sequence[Job], nodes: int) -> None:
    largest = max(job.gpus for job in jobs)
    if largest > nodes * GPUS_PER_NODE:
        raise TraceError(
            f"the largest job needs {largest} GPUs, and {nodes} nodes have {nodes * GPUS_PER_NODE}: "
            f"use at least {math.ceil(largest / GPUS_PER_NODE)} nodes"
        )


def simulate_queue(jobs: Sequence[Job], nodes: int, policy: str) -> Result:
    check_fit(jobs, nodes)
    if policy.endswith("fifo"):
        finishes, interruptions = replay_fifo(jobs, nodes, strict=policy == "strict-fifo"), 0
    else:
        replay = JobReplay(jobs, nodes, can_yield=policy == "oarlock")
        finishes, interruptions = replay.run(), replay.interruptions
    delays = [max(finish - job.arrival - job.duration, 0.0) for job, finish in zip(jobs, finishes, strict=True)]
    large = [delay for job, delay in zip(jobs, delays, strict=True) if job.gpus >= LARGE_GANG_GPUS] or [0.0]
    ordered = sorted(delays)
    offered = nodes * GPUS_PER_NODE * (max(finishes) - jobs[0].arrival)
    seconds = {
        "mean_delay_s": statistics.fmean(delays),
        **{f"p{share}_delay_s": ordered[math.ceil(len(ordered) * share / 100) - 1] for share in (50, 90, 99)},
        "worst_delay_s": ordered[-1],
        "mean_large_gang_delay_s": statistics.fmean(large),
        "worst_large_gang_delay_s": max(large),
    }
    figures = {name: round(value, 1) for name, value in seconds.items()}
    figures["utilisation"] = round(sum(job.gpus * job.duration for job in jobs) / offered, 4) if offered else 0.0
    figures["interruptions"] = interruptions
    return Result(delays, figures)
