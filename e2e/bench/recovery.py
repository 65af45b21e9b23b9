"""Recovery, resizing, overhead and goodput, beside tuned torchrun and torchft. See docs/training-library.md."""

import argparse
import json
import random
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from statistics import mean, median, stdev

from e2e.bench import coordinator_cost
from e2e.bench import recovery_rigs as rigs
from e2e.bench.recovery_rigs import Arena
from tests.support.sealed import is_sealed, reexec_sealed

LAYOUTS = ("ddp", "fsdp")
CONTENDERS = [
    ("oarlock", "ddp", rigs.start_oarlock),
    ("torchrun", "ddp", rigs.start_torchrun),
    ("torchft", "ddp", rigs.start_torchft),
    ("oarlock", "fsdp", rigs.start_oarlock),
    ("torchrun", "fsdp", rigs.start_torchrun),
]
WARM_STEPS = 5


def row(*cells):
    print(f"{cells[0]:<44}", *(f"{cell:>10.3f}" if isinstance(cell, float) else f"{cell:>10}" for cell in cells[1:]))
    sys.stdout.flush()


def recovery(options):
    seconds = {}
    for _ in range(options.trials):  # Contenders take turns, so that a change in the machine's load hits all.
        for size in options.sizes:
            for name, layout, start in (each for each in CONTENDERS if each[0] in options.contenders):
                seconds.setdefault((layout, size, name), []).append(took := _recover(start, layout, size))
                print(f"{layout} {size}M {name}: {took:.3f} s", file=sys.stderr)
    row("SIGKILL to the next committed step, seconds", "median", "least", "most")
    for (layout, size, name), trials in sorted(seconds.items()):
        row(f"  {layout} {size}M {name}", median(trials), min(trials), max(trials))
    figures = {"recovery_seconds": {f"{n}_{layout}_{size}M": median(t) for (layout, size, n), t in seconds.items()}}
    for peer in ("torchrun", "torchft"):
        speedups = {
            f"{layout}_{size}M": median(trials) / median(seconds[layout, size, "oarlock"])
            for (layout, size, name), trials in seconds.items()
            if name == peer and "oarlock" in options.contenders
        }
        if speedups:
            figures |= {f"speedup_vs_{peer}": min(speedups.values()), f"speedups_vs_{peer}": speedups}
    return figures


def _recover(start, layout, size):
    """Tuned this tightly, a peer now and then loses its rendezvous for good. Only its successes count against it."""
    for _ in range(0 if start is rigs.start_oarlock else 2):
        try:
            return _recover_once(start, layout, size)
        except AssertionError as stuck:
            print(f"trying again: {stuck}", file=sys.stderr)
    return _recover_once(start, layout, size)


def _recover_once(start, layout, size):
    with Arena(layout, size) as arena:
        kill = start(arena)
        arena.first_commit(3, steps=WARM_STEPS)
        time.sleep(random.uniform(0, 0.5))  # anywhere within a step
        assert arena.commits()[-1].workers == 3, "a worker had dropped out before the kill"
        killed = time.time()
        kill()
        return arena.first_commit(2, after=killed).time - killed


def resize(options):
    row("Stall of a resize, seconds", "oarlock", "restart", "ratio")
    ratios = {}
    for layout in LAYOUTS:
        with Arena(layout, max(options.sizes)) as arena:
            job = arena.job("oarlock", min=2, max=3)
            arena.first_commit(3, steps=WARM_STEPS)
            for workers in (2, 3):
                asked = time.time()
                job.resize(workers)
                arena.first_commit(workers, after=asked, steps=WARM_STEPS)
            ours = _stalls(arena.commits())
        with Arena(layout, max(options.sizes)) as arena:
            for workers in (3, 2, 3):  # Started directly, which spares them a launcher's and a rendezvous's time.
                shared = {"WORLD_SIZE": str(workers), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(rigs.free_port())}
                command = [sys.executable, *arena.script("restarted")]
                ranks = [arena.start(command, RANK=str(n), STOP_AFTER="4", **shared) for n in range(workers)]
                assert not any(rank.wait(120) for rank in ranks)
            theirs = _stalls(arena.commits())
        for change in ours:
            ratios[f"{layout}_{change}"] = ours[change] / theirs[change]
            row(
                f"  {layout} {max(options.sizes)}M {change}",
                ours[change],
                theirs[change],
                ours[change] / theirs[change],
            )
    return {"resize_stall_ratio": max(ratios.values()), "resize_stall_ratios": ratios}


def _stalls(commits):
    """The gap across each change of size, less the usual step at the new size."""
    ends = sorted({each.step: each for each in commits}.values())
    gaps = [(before.workers, after.workers, after.time - before.time) for before, after in pairwise(ends)]
    return {
        f"{old}_to_{new}": gap - median(usual for *sizes, usual in gaps if sizes == [new, new])
        for old, new, gap in gaps
        if old != new
    }


def _measure_inside(loop, layout, size, workers, turns):
    """Each turn's seconds on the slowest rank."""
    with Arena(layout, size) as arena:
        outcome = arena.job(loop, min=workers, max_restarts=0, env={"TURNS": str(turns)}).wait_for_end()
        assert outcome.succeeded, outcome.message
        ranks = [json.loads(path.read_text()) for path in arena.folder.glob("figures-*")]
    return {name: list(map(max, *(rank[name] for rank in ranks))) for name in ranks[0]}


def overhead(options):
    row("A step without failures, milliseconds", "oarlock", "plain", "overhead", "+/- (95%)")
    found, margins = {}, {}
    for layout in LAYOUTS:
        seconds = _measure_inside("overhead", layout, min(options.sizes), 2, 15 * options.trials)
        ours, plain = seconds["oarlock"], seconds["plain"]
        differences = [(a - b) / mean(plain) for a, b in zip(ours, plain, strict=True)]
        found[layout], margins[layout] = mean(differences), 2 * stdev(differences) / len(differences) ** 0.5
        row(f"  {layout} {min(options.sizes)}M", 1000 * mean(ours), 1000 * mean(plain), found[layout], margins[layout])
    return {"overhead": max(found.values()), "overheads": found, "overhead_margins": margins}


def checkpoint(options):
    row("A checkpoint blocks, milliseconds", "oarlock", "async_save", "reusing")
    ratios = {}
    for layout in LAYOUTS:
        seconds = _measure_inside("checkpoint", layout, max(options.sizes), 2, 2 * options.trials)
        ours, *theirs = (1000 * median(each) for each in seconds.values())
        ratios[layout] = ours / min(theirs)
        row(f"  {layout} {max(options.sizes)}M", ours, *theirs)
    return {"checkpoint_block_ratio": max(ratios.values()), "checkpoint_block_ratios": ratios}


def goodput(options):
    """Each fault runs until a replacement has joined. What it cost is then set against a minute."""

    @contextmanager
    def killed(worker):
        job.kill_worker(worker)
        yield

    @contextmanager
    def frozen(worker):
        job.freeze(worker)
        yield
        job.kill_worker(worker)

    faults = {"kill": killed, "frozen_node": frozen, "partition": lambda worker: rigs.partitioned(worker, job.port)}
    row("One fault each minute", "stall, s", "lost, s", "goodput")
    figures = {}
    for layout, names in (("ddp", faults), ("fsdp", ["kill"])):
        with Arena(layout, min(options.sizes)) as arena:
            job = arena.job("oarlock", min=2, max=3)
            arena.first_commit(3, steps=50)
            calm = arena.commits()[3 * WARM_STEPS :]
            step_seconds = (calm[-1].time - calm[0].time) / (calm[-1].step - calm[0].step)
            for name in names:
                before, began = arena.commits()[-1], time.time()
                with faults[name](job.trainers[-1]):
                    resumed = arena.first_commit(2, after=began)
                arena.first_commit(3, after=resumed.time, steps=WARM_STEPS)
                after = arena.commits()[-1]
                # Steps that a snapshot took back count as lost. Two workers that outpace three earn nothing back.
                lost = after.time - before.time - (after.step - before.step) * step_seconds
                lost = max(lost, resumed.time - began - step_seconds)
                figures[f"{layout}_{name}"] = 1 - lost / 60
                row(f"  {layout} {name}", resumed.time - began, lost, 1 - lost / 60)
    return {"goodput": figures}


def coordinator(_):
    figures = coordinator_cost.measure()
    row("The coordinator, with simulated workers")
    for name, figure in figures.items():
        row(f"  {name}", figure)
    return {"coordinator": figures}


PARTS = {part.__name__: part for part in (recovery, resize, overhead, checkpoint, goodput, coordinator)}


def main():
    names = sorted({name for name, _, _ in CONTENDERS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 16], help="millions of parameters")
    parser.add_argument("--trials", type=int, default=2)
    options = parser.parse_args()
    if "recovery" in options.parts and "torchft" in options.contenders and not is_sealed():
        rigs.install_torchft()
    reexec_sealed()
    figures = {}
    for part in options.parts:
        figures |= PARTS[part](options)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
