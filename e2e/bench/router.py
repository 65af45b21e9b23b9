"""`make bench-router`: Oarlock's router beside PyPI's vllm-router, in a network namespace with no way out."""

import argparse
import json
import os
from pathlib import Path

import uvloop

from e2e.bench import router_cost, router_trace
from e2e.bench.router_rig import install_peer
from oarlock.simulator.serving.timing import BUILT_IN, LLAMA_8B_H200
from oarlock_workers.engine.web import prepare_process
from tests.support.sealed import reexec_sealed

PARTS = ("cost", "base", "adapters")


def parse():
    traces = Path(os.environ.get("OARLOCK_TRACES", "../shared/traces"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--trace", type=Path, default=traces / "mooncake-conversation-requests.jsonl", help="in Mooncake's format")
    add("--skip", type=int, default=0, help="requests before the slice")
    add("--requests", type=int, default=900, help="in the slice")
    add("--engines", type=int, default=8)
    add("--profile", choices=BUILT_IN, default=LLAMA_8B_H200.name)
    add("--load", type=float, default=0.9, help="offered work over the engines' time, before cache hits")
    add("--speed", type=float, default=6, help="of the engines' clock")
    add("--adapters", type=int, default=24, help="with Zipf popularity; an engine has four slots")
    add("--policies", nargs="*", choices=router_trace.PEER_POLICIES, default=router_trace.BEST_POLICIES)
    add("--seconds", type=float, default=6, help="of relaying, for each contender")
    add("--trials", type=int, default=500, help="of each added latency")
    add("--streams", type=int, default=5000, help="held open")
    options = parser.parse_args()
    if set(options.parts) != {"cost"} and not options.trace.is_file():
        parser.error(f"there is no trace at {options.trace}: download it from kvcache-ai/Mooncake and give --trace")
    return options


async def measure(options):
    figures = await router_cost.measure(options) if "cost" in options.parts else {}
    cases = {"base": 0, "adapters": options.adapters}
    results = {
        case: await router_trace.compare(options, count) for case, count in cases.items() if case in options.parts
    }
    if results and options.policies:
        worst = ("ttft_p90_speedup", "throughput_ratio")
        figures |= {figure: min(result[figure] for result in results.values()) for figure in worst}
    return figures | results


if __name__ == "__main__":
    arguments = parse()
    install_peer()
    reexec_sealed()
    prepare_process()
    print(json.dumps(uvloop.run(measure(arguments))))
