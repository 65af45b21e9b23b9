"""The autoscaler against a real API server. Its pods are HTTP servers on loopback addresses of their own."""

import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from oarlock.cli.explain import explain
from oarlock.kube.client import ApiError
from oarlock_workers.engine.protocol import ROUTER_METRICS_PORT, SIDECAR_PORT
from tests.autoscaler.pages import engine_page, router_page
from tests.controllers.serving import KIND, MODEL, NAME, Serving, container, name_of
from tests.support.waiting import eventually

READY = [{"type": "Ready", "status": "True"}]
ROUTERS = "app.kubernetes.io/component=router"
PREFETCHERS = "app.kubernetes.io/component=prefetch"


class Pods:
    """One router and one engine answer. The engine is always busy and serves 20 requests/s, whatever is offered."""

    def __init__(self):
        self.address = f"127.{random.randrange(64, 255)}.{random.randrange(255)}.2"
        self.rate = self.in_flight = self.scrapes = 0
        self.broken = False
        self._offered = self._busy = 0.0
        self._at = {"router": time.monotonic(), "engine": time.monotonic()}
        self.servers = [self._serve(ROUTER_METRICS_PORT, self._router), self._serve(SIDECAR_PORT, self._engine)]

    def _elapsed(self, page):
        before, self._at[page] = self._at[page], time.monotonic()
        return self._at[page] - before

    def _router(self):
        self.scrapes += 1
        self._offered += self._elapsed("router") * self.rate
        return router_page(int(self._offered), self.in_flight or self.rate)

    def _engine(self):
        self._busy += self._elapsed("engine") * bool(self.rate)
        return engine_page(busy=100 + self._busy, requests=20 * self._busy, batch=20)

    def _serve(self, port, page):
        pods = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = page()
                self.send_response(500 if pods.broken else 200)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer((self.address, port), Handler)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return server

    def stand_for(self, kube, pod):
        kube.set_pod_status(name_of(pod), phase="Running", podIP=self.address, conditions=READY)

    def wait_for_scrapes(self, count):
        goal = self.scrapes + count
        eventually(lambda: self.scrapes >= goal)


@pytest.fixture
def pods():
    made = Pods()
    yield made
    for server in made.servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def deploy(namespace, operator, pods):
    namespace.add_node("node-1")

    def deploy(least, most, **spec):
        serving = Serving(namespace, decode={"replicas": {"min": least, "max": most}}, router={"replicas": 1}, **spec)
        for pod in serving.bound(1, ROUTERS) + (serving.bound(least) if least else []):
            pods.stand_for(namespace, pod)
        return serving

    return deploy


def test_load_adds_replicas_with_an_explanation_and_they_go_when_it_passes(deploy, pods, namespace):
    serving = deploy(1, 3, slo={"timePerOutputToken": "25ms"}, autoscaling={"scaleDownAfter": "1s"})
    pods.rate = 200
    serving.bound(3)
    assert "25 ms per token" in serving.wait_for("Autoscaled", "False", "AtMaximum")
    arguments = [f"serving/{NAME}", "-n", namespace.namespace, "--kubeconfig", str(namespace.kubeconfig)]
    eventually(lambda: "Scaled decode 1 to" in CliRunner().invoke(explain, arguments).output)
    pods.rate = 0
    serving.wait_for("Autoscaled", "True", "Idle")
    serving.bound(1)


def test_failed_scrapes_hold_the_size_and_a_new_operator_keeps_it_and_what_was_learned(deploy, pods, operator):
    serving = deploy(1, 9, autoscaling={"scaleDownAfter": "1s", "gpuBudget": 2})
    pods.rate = 200
    serving.wait_for("Autoscaled", "False", "GpuBudget")
    engines = [name_of(pod) for pod in serving.bound(2)]
    pods.broken = True
    serving.wait_for("Autoscaled", "False", "NoMetrics")
    operator.stop()
    operator.start()
    pods.wait_for_scrapes(10)
    assert [name_of(pod) for pod in serving.bound(2)] == engines
    pods.servers[1].RequestHandlerClass.do_GET = lambda handler: handler.send_error(500)  # Nothing new to learn from.
    pods.broken = False
    assert "requests/s" in serving.wait_for("Autoscaled", "False", "GpuBudget")


def test_at_zero_nothing_is_written_until_a_held_request_wakes_an_engine(deploy, pods, namespace):
    serving = deploy(0, 2)
    serving.wait_for("Autoscaled", "True", "Idle")
    serving.run_to_completion()
    assert serving.wait_for("Ready", "True", "ScaledToZero")
    version = namespace.get(KIND, NAME)["metadata"]["resourceVersion"]
    pods.wait_for_scrapes(10)
    assert namespace.get(KIND, NAME)["metadata"]["resourceVersion"] == version
    pods.in_flight = 1
    serving.bound(1)


def test_kubectl_scale_drives_decode_and_an_hpa_finds_its_pods(namespace, operator, control_plane):
    namespace.add_node("node-1")
    serving = Serving(namespace, slo={"timeToFirstToken": "500ms"})
    assert "replicas.max" in serving.wait_for("Autoscaled", "False", "FixedSize")
    control_plane.kubectl("-n", namespace.namespace, "scale", f"servingdeployment/{NAME}", "--replicas=3")
    serving.bound(3)
    serving.run_to_completion()
    scale = namespace.request("GET", namespace.path(KIND, NAME, "scale"))
    assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (3, 3)
    assert len(serving.pods(scale["status"]["selector"])) == 3


def test_the_model_is_prefetched_to_suitable_nodes_and_new_replicas_go_there(namespace, operator):
    for number, gpus in enumerate((1, 2, 2, 4, 8)):
        namespace.add_node(f"node-{number}", gpus, taints=[{"key": "other", "effect": "NoSchedule"}] * (gpus == 8))
    model = {"uri": MODEL, "cache": {"hostPath": "/mnt/models"}}
    serving = Serving(namespace, model=model, decode={"replicas": {"min": 1, "max": 2}})
    assert serving.bound(1)[0]["spec"]["nodeName"] == "node-0"
    serving.make_ready(*serving.bound(1))
    [prefetcher] = serving.bound(1, PREFETCHERS)
    assert prefetcher["spec"]["nodeName"] == "node-3"
    assert container(prefetcher, "download")["env"] == container(serving.pods()[0], "download")["env"]
    assert "nvidia.com/gpu" not in str([each["resources"] for each in prefetcher["spec"]["containers"]])
    namespace.set_pod_status(name_of(prefetcher), phase="Succeeded")
    eventually(lambda: serving.status["warmNodes"]["nodes"] == ["node-0", "node-3"] and not serving.pods(PREFETCHERS))
    serving.change(decode={"replicas": {"min": 2}})
    assert sorted(pod["spec"]["nodeName"] for pod in serving.bound(2)) == ["node-0", "node-3"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"decode": {"replicas": {"min": 3, "max": 2}}}, "must be at least min"),
        ({"slo": {"timeToFirstToken": "500"}}, "timeToFirstToken"),
        ({"slo": {"timePerOutputToken": "0ms"}}, "must be above 0"),
    ],
)
def test_mistakes_are_refused_at_apply(namespace, spec, message):
    with pytest.raises(ApiError, match=message):
        Serving(namespace, **spec)
