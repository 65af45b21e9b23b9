"""The demo's deployment, started once and shared: real vLLM takes a minute to start."""

import contextlib
from dataclasses import dataclass

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from oarlock.demo import first_act
from oarlock.demo.stage import Stage
from tests.support.kube import Kube


@dataclass
class Demo:
    """Its resources are named in `oarlock.demo.first_act`. A test leaves it Ready, and the adapter as it is."""

    stage: Stage
    kube: Kube  # in the demo's namespace
    http: httpx.Client  # at the router's /v1, with the key
    openai: openai.OpenAI

    def pods(self, pool):
        selector = f"oarlock.dev/servingdeployment={first_act.DEPLOYMENT},oarlock.dev/pool={pool}"
        return [pod for pod in self.kube.list("Pod", selector) if "deletionTimestamp" not in pod["metadata"]]

    def metric(self, pool, name, **labels):
        """The sum over the pool's engines of the samples that have these labels."""
        paths = (self.kube.path("Pod", pod["metadata"]["name"]) + ":8000/proxy/metrics" for pod in self.pods(pool))
        pages = (self.kube.http.get(path).raise_for_status().text for path in paths)
        samples = (each for page in pages for family in text_string_to_metric_families(page) for each in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@pytest.fixture(scope="session")
def demo(cluster, prometheus):
    """Prometheus starts first, so that it sees the training."""
    kube = Kube(cluster.kubeconfig).within("demo")
    if not kube.get("Namespace", "demo"):
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        kube.create({"kind": "Namespace", "metadata": {"name": "demo", "labels": restricted}})
    stage = Stage(cluster, kube.namespace, print)
    first_act.train_and_serve(stage)
    with contextlib.ExitStack() as stack:
        http = stack.enter_context(stage.endpoint(first_act.DEPLOYMENT))
        options = {"api_key": stage.api_key(first_act.DEPLOYMENT), "max_retries": 0}
        transport = openai.DefaultHttpxClient(trust_env=False)
        client = stack.enter_context(openai.OpenAI(base_url=str(http.base_url), http_client=transport, **options))
        yield Demo(stage, kube, http, client)
