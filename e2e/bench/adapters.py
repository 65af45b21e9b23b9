"""How an adapter catalog scales, how many cold loads routing saves, and how soon real vLLM answers a new adapter."""

import json
import subprocess
import sys

import click

from e2e.bench import adapters_vllm
from e2e.bench.adapters_zipf import ADAPTERS, ENGINES, POLICIES, Scenario, simulate
from oarlock_workers.engine.shelf import Limits

PARTS = ("growth", "zipf", "vllm")
BASELINES = [policy for policy in POLICIES if policy != "oarlock"]
# The default disk, full of adapters for Llama 3.1 8B: PEFT's default of rank 8 on q_proj and v_proj in float32, and
# rank 16 on every linear layer in bfloat16. A larger shelf takes longer to fill.
SHELVES = {"13.6 MB adapters": (13_631_488, 80_000), "84 MB adapters": (83_886_080, 24_000)}


def table(title, header, rows):
    cells = [header, *([f"{each:.3f}" if isinstance(each, float) else str(each) for each in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), sep="\n", flush=True)


def growth(size):
    command = [sys.executable, "-m", "e2e.bench.adapters_growth", str(size)]
    pairs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    ratios = {figure: large / small for figure, (small, large) in pairs.items()}
    rows = [(figure, *pair, ratios[figure]) for figure, pair in pairs.items()]
    table("Growth with the catalog (medians)", ["", "1,000 names", f"{size:,} names", "ratio"], rows)
    return {f"{figure.rpartition('_')[0]}_growth": ratio for figure, ratio in ratios.items()}


def compared(results):
    ours = results["oarlock"]
    return {
        "cold_load_reduction": min(results[each]["cold_share"] for each in BASELINES) / ours["cold_share"],
        "ttft_p99_ratio": ours["ttft_p99"] / min(results[each]["ttft_p99"] for each in BASELINES),
    }


def show(title, results):
    header = ["", "cold loads a request", "p50 to first token (s)", "p99 (s)"]
    table(title, header, [(policy, *figures.values()) for policy, figures in results.items()])


def zipf(length, **options):
    scenarios = {
        name: Scenario(Limits.disk_bytes // size, length * requests, **options)
        for name, (size, requests) in SHELVES.items()
    }
    figures = []
    for name, scenario in scenarios.items():
        results = {policy: simulate(scenario, policy) for policy in POLICIES}
        if ENGINES * scenario.room < ADAPTERS:  # Otherwise little is ever evicted.
            results["bounded hashing, LRU"] = simulate(scenario, "bounded hashing", by_recency=True)
        floor = f"no policy can expect under {scenario.fewest_cold_share():.3f}"
        show(f"Simulated: {name}, {scenario.room:,} on each engine ({floor})", results)
        figures.append(compared(results))
    return figures[0] | {f"{figure}_large_adapters": value for figure, value in figures[1].items()}


def vllm(cluster):
    figures = adapters_vllm.measure(cluster)
    table(f"Real vLLM (medians of {adapters_vllm.ROUNDS})", ["", "seconds"], figures.items())
    return figures


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, show_default=True)
@click.option("--names", type=click.IntRange(1001), default=1_000_000, help="The size of the large catalog.")
@click.option("--exponent", default=float(Scenario.exponent), help="Of the Zipf distribution.")
@click.option("--rate", default=float(Scenario.rate), help="Requests a second.")
@click.option("--slots", default=Scenario.slots, help="Adapters in one batch, as vLLM's --max-loras.")
@click.option("--length", type=click.IntRange(1), default=1, help="Multiplies the simulated requests.")
@click.option("--seed", default=0)
@click.option("--cluster", help="A running local cluster to use, instead of starting one.")
def main(parts, names, cluster, length, **options):
    runners = {
        "growth": lambda: growth(names),
        "zipf": lambda: zipf(length, **options),
        "vllm": lambda: vllm(cluster),
    }
    figures = {figure: round(value, 3) for part in parts for figure, value in runners[part]().items()}
    print(f"\n{json.dumps(figures)}")


if __name__ == "__main__":
    main()
