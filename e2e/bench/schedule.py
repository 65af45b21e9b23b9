"""`make bench-schedule`: how fast resources become bound pods, beside Indexed Jobs, and what a large cluster costs.

Every run has a fresh control plane with Node objects that have no kubelet. The clock starts before the first resource
is created and stops when a watch has seen the last pod bound.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time

import psutil

from e2e.bench import decision_cost
from e2e.bench.schedule_rig import CONTENDERS, rig
from oarlock.kube.kinds import POD
from tests.controllers.jobs import foreign_pod
from tests.support.waiting import eventually

HEADLINE_GANG = 8
LATENCY_TRIALS = 15


async def throughput(contender, gang, options):
    async with rig(contender, options.nodes) as cluster:
        idle = [await cluster.run([f"single-{trial}"], gang) for trial in range(LATENCY_TRIALS)]
        jobs = -(-options.pods // gang)
        before, cpu = cluster.writes(), cluster.cpu_seconds()
        seconds = await cluster.run([f"job-{index}" for index in range(jobs)], gang)
        spent = (
            f"{name} {after - cpu[name]:.1f}" for name, after in cluster.cpu_seconds().items() if after > cpu[name]
        )
        print(f"{contender}, gangs of {gang}, CPU-seconds: {', '.join(spent)}", file=sys.stderr)
        writes = cluster.writes() - before
    return {"seconds": seconds, "latency_ms": 1000 * statistics.median(idle), "writes_per_pod": writes / (jobs * gang)}


async def compare(options):
    print(f"{options.pods} one-GPU pods on {options.nodes} nodes; medians of {options.trials}")
    print(f"{'gang':>4}  {'contender':<26}{'seconds':>8}{'pods/s':>8}{'writes/pod':>12}{'one job, ms':>13}")
    figures = {}
    for gang in options.gangs:
        runs = {contender: [] for contender in options.contenders}
        for _ in range(options.trials):
            for contender, results in runs.items():
                results.append(await throughput(contender, gang, options))
        medians = {
            contender: {figure: round(statistics.median(run[figure] for run in results), 2) for figure in results[0]}
            for contender, results in runs.items()
        }
        for contender, row in medians.items():
            numbers = f"{row['seconds']:>8.2f}{options.pods / row['seconds']:>8.0f}{row['writes_per_pod']:>12.2f}"
            print(f"{gang:>4}  {contender:<26}{numbers}{row['latency_ms']:>13.1f}", flush=True)
        figures[f"gangs_of_{gang}"] = medians | speedups(medians)
    return figures | {"speedup": figures.get(f"gangs_of_{HEADLINE_GANG}", {}).get("speedup")}


def speedups(medians):
    ratios = {
        "speedup": ("indexed-job", "seconds"),
        "latency_speedup": ("indexed-job", "latency_ms"),
        "speedup_vs_least_scoring": ("indexed-job-least-scoring", "seconds"),
    }
    return {
        name: round(medians[peer][figure] / medians["oarlock"][figure], 2)
        for name, (peer, figure) in ratios.items()
        if {peer, "oarlock"} <= medians.keys()
    }


async def large_cluster(nodes):
    """Each node is full with a gang of 8 and has two pods of another scheduler. Twice as many jobs as nodes wait."""
    async with rig("oarlock", nodes) as cluster:
        await cluster.run([f"running-{index}" for index in range(nodes)], 8)
        daemons = (foreign_pod(f"daemon-{index}", f"node-{index // 2}") for index in range(2 * nodes))
        await cluster.create_all(POD, daemons)
        await cluster.submit([f"waiting-{index}" for index in range(2 * nodes)], 1, gpus=8)
        operator = cluster.operator

        def is_settled():
            marked = operator.metric("oarlock_api_requests_total", method="PATCH", resource="pods", code="200")
            return marked >= 2 * nodes and not operator.metric("oarlock_reconcile_queue_depth")

        eventually(is_settled, "every waiting job has its status", timeout=1800, interval=1)
        waiting = operator.metric("oarlock_scheduler_waiting_gangs")
        handovers = [await cluster.finish_and_await_next(f"running-{index}", 8) for index in range(LATENCY_TRIALS)]
        status = psutil.Process(operator.process.pid).memory_info()
    figures = {"nodes": nodes, "bound_pods": 10 * nodes, "waiting_jobs": int(waiting)}
    figures |= {"operator_mb": round(status.rss / 1e6), "handover_ms": round(1000 * statistics.median(handovers), 1)}
    print("  ".join(f"{name} {value}" for name, value in figures.items()), flush=True)
    return figures


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["throughput", "decision", "memory"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--gangs", nargs="+", type=int, default=[8, 1, 64])
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=3000)
    parser.add_argument("--trials", type=int, default=1)
    parser.add_argument("--large-nodes", type=int, default=5000)
    options = parser.parse_args()
    if options.pods + (LATENCY_TRIALS + 1) * max(options.gangs) > 8 * options.nodes:
        parser.error("that many pods don't fit on that many 8-GPU nodes")
    started = time.monotonic()
    figures = await compare(options) if "throughput" in options.parts else {}
    if "decision" in options.parts:
        figures["decision"] = decision_cost.measure()
        print("  ".join(f"{name} {value}" for name, value in figures["decision"].items()))
    if "memory" in options.parts:
        figures["large_cluster"] = await large_cluster(options.large_nodes)
    print(f"took {time.monotonic() - started:.0f} s")
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main())
