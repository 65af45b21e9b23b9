"""From a publish to its first answer on real vLLM, with the demo's deployment, from outside the cluster."""

import contextlib
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from e2e.demo_fixture import Demo
from oarlock import localcluster
from oarlock.adapters import connect
from oarlock.demo.first_act import CATALOG, DEPLOYMENT, MANIFESTS, MODEL
from oarlock.demo.stage import Stage
from oarlock.localcluster.paths import project_root
from tests.adapters.folders import adapter_for
from tests.support.kube import Kube

ROUNDS = 7


@contextlib.contextmanager
def deployment(cluster_name: str | None):
    with contextlib.ExitStack() as stack:
        if cluster_name:
            cluster = localcluster.find(cluster_name)
            assert cluster, f"the cluster {cluster_name!r} is not running"
        else:
            cluster = stack.enter_context(localcluster.start("bench-adapters", nodes=1, gpus=2))
            cluster.install_chart()
        cluster.add_model(MODEL)
        kube = Kube(cluster.kubeconfig).within("demo")
        if not kube.get("Namespace", "demo"):
            kube.create({"kind": "Namespace", "metadata": {"name": "demo"}})
        stage = Stage(cluster, "demo", lambda _: None)
        for manifest in ("catalog.yaml", "serving.yaml"):
            stage.kubectl("apply", "--filename", str(project_root() / MANIFESTS / manifest))
        stage.wait_for({f"adaptercatalog/{CATALOG}": "Ready", f"servingdeployment/{DEPLOYMENT}": "Ready"})
        yield Demo(stage, kube, stack.enter_context(stage.endpoint(DEPLOYMENT)), None)


def measure(cluster_name: str | None) -> dict[str, float]:
    with (
        deployment(cluster_name) as demo,
        connect(CATALOG, namespace="demo", kubeconfig=demo.kube.kubeconfig) as catalog,
        tempfile.TemporaryDirectory() as scratch,
    ):

        def ask(name: str) -> tuple[str, float]:
            """One token, for a prompt that no cache has."""
            started = time.perf_counter()
            body = {"model": name, "prompt": "Say hello.", "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
            reply = demo.http.post("/completions", json=body).raise_for_status()
            return reply.headers["X-Oarlock-Revision"], time.perf_counter() - started

        def until_answered_by(name: str, change) -> float:
            started = time.perf_counter()
            revision = change().state.current
            while ask(name)[0] != revision:
                assert time.perf_counter() - started < 120
            return time.perf_counter() - started

        def load_seconds(step: str) -> float:
            return demo.metric("decode", "oarlock_engine_adapter_load_seconds_sum", step=step)

        def one_round() -> dict[str, float]:
            name = f"bench-{uuid.uuid4().hex[:8]}"
            first, second = (adapter_for(catalog.info(), Path(scratch, each), uuid.uuid4().int) for each in "ab")
            before = load_seconds("vllm"), load_seconds("fetch")
            started = time.perf_counter()
            catalog.publish(name, first)
            _, cold = ask(name)
            figures = {"publish_to_first_answer_seconds": time.perf_counter() - started}
            warm = statistics.median(ask(name)[1] for _ in range(3))
            return figures | {
                "warm_request_seconds": warm,
                "cold_added_seconds": cold - warm,
                "vllm_load_seconds": load_seconds("vllm") - before[0],
                "fetch_seconds": load_seconds("fetch") - before[1],
                "new_revision_seconds": until_answered_by(name, lambda: catalog.publish(name, second)),
                "rollback_seconds": until_answered_by(name, lambda: catalog.rollback(name)),
            }

        rounds = [one_round() for _ in range(1 + ROUNDS)][1:]  # vLLM's first adapter is slower.
    medians = {figure: statistics.median(each[figure] for each in rounds) for figure in rounds[0]}
    return medians | {"slowest_rollback_seconds": max(each["rollback_seconds"] for each in rounds)}
