"""A catalog of a thousand names beside one of a million, on a volume.

Both hold the same thousand adapters, published in the usual way, and these are the names that are measured. The larger
gets its other names as links to their records: every name resolves, and the folders are as large as they would be, but
the build takes seconds and no space. The two take turns, so that other load on the machine falls on both.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from oarlock_workers.adapters import Catalog
from oarlock_workers.adapters.records import shard_of
from oarlock_workers.engine.protocol import ROUTER_PORT
from tests.adapters.catalogs import new_catalog
from tests.adapters.folders import peft_folder
from tests.support.sealed import reexec_sealed

SMALL = 1000
PUBLISHES, STARTS = 200, 5
NAMES = [f"real-{number}" for number in range(SMALL)]


def build(root: Path, size: int) -> tuple[Catalog, Catalog]:
    small = new_catalog(root / "small")
    for _, entry in small.publish_many((name, peft_folder(root / "peft" / name, n)) for n, name in enumerate(NAMES)):
        assert entry.sequence == 1
    large = shutil.copytree(root / "small", root / "large")
    (root / "links").mkdir()
    for name in NAMES:
        (root / "links" / name).symlink_to(large / "names" / shard_of(name) / name)
    shards = {}
    for number in range(size - SMALL):
        shards.setdefault(shard_of(name := f"filler-{number}"), []).append(name)
    for number, (shard, names) in enumerate(shards.items()):
        real = NAMES[number % SMALL]
        head, link = f"{large}/heads/{shard_of(real)}/{real}.json", f"{root}/links/{real}"
        for tree in ("heads", "names"):
            (large / tree / shard).mkdir(exist_ok=True)
        for name in names:
            os.link(head, f"{large}/heads/{shard}/{name}.json")
            os.link(link, f"{large}/names/{shard}/{name}", follow_symlinks=False)
    return small, Catalog.open(str(large))


def seconds(call, *arguments) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def start_router(catalog: Catalog, secret: Path) -> tuple[float, float]:
    """Seconds until it has resolved a name, and its memory after a listing and a thousand names."""
    command = [sys.executable, "-m", "oarlock_workers.router", "--model=base", "--engines=127.0.0.1"]
    command += [f"--keys={secret}", f"--tokens={secret}", "--drain-seconds=0"]
    url, headers = f"http://127.0.0.1:{ROUTER_PORT}/v1/models", {"Authorization": "Bearer key"}
    with httpx.Client(headers=headers, trust_env=False, timeout=60) as http:
        started = time.perf_counter()
        router = subprocess.Popen(command, env=os.environ | {"OARLOCK_CATALOG_URI": catalog.location.uri})
        try:
            while router.poll() is None:
                try:
                    http.get(f"{url}/{NAMES[0]}").raise_for_status()
                    break
                except httpx.ConnectError:
                    time.sleep(0.01)
            took = time.perf_counter() - started
            for path in ("", *(f"/{name}" for name in NAMES)):
                http.get(url + path).raise_for_status()
            return took, psutil.Process(router.pid).memory_info().rss / 1e6
        finally:
            router.kill()
            router.wait()


def measure(size: int) -> dict[str, list[float]]:
    """Each figure for the small catalog and the large one."""
    with tempfile.TemporaryDirectory(prefix="oarlock-bench-") as scratch:
        root = Path(scratch)
        catalogs = build(root, size)
        assert catalogs[1].resolve(f"filler-{size - SMALL - 1}")
        os.sync()
        (root / "secret").mkdir()
        (root / "secret" / "key").write_text("key")
        names = random.Random(0).choices(NAMES, k=5 * SMALL)
        starts = [[start_router(catalog, root / "secret") for catalog in catalogs] for _ in range(STARTS)]
        samples = {
            "lookup_ms": [[1e3 * seconds(catalog.resolve, name) for catalog in catalogs] for name in names],
            "publish_ms": [
                [1e3 * seconds(catalog.publish, f"new-{number}", folder) for catalog in catalogs]
                for number in range(PUBLISHES)
                for folder in [peft_folder(root / "new", SMALL + number)]
            ],
            "router_start_seconds": [[took for took, _ in pair] for pair in starts],
            "router_memory_mb": [[memory for _, memory in pair] for pair in starts],
        }
    return {figure: [*map(statistics.median, zip(*pairs, strict=True))] for figure, pairs in samples.items()}


if __name__ == "__main__":
    reexec_sealed()  # A router listens on every address, at fixed ports.
    print(json.dumps(measure(int(sys.argv[1]))))
