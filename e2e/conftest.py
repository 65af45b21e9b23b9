"""One real cluster for all end-to-end tests, and a fresh namespace for each.

Set OARLOCK_E2E_CLUSTER to the name of a cluster from `oarlock cluster up` to use that one, as it is, and leave it up.
"""

import os

import pytest

from e2e.demo_fixture import demo  # noqa: F401
from e2e.prometheus import prometheus  # noqa: F401
from oarlock import localcluster
from tests.support.kube import Kube
from tests.support.waiting import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_NAMESPACES = ("kube-", "local-path-storage")


@pytest.fixture(scope="session")
def cluster():
    """Three nodes of two GPUs each, with the chart installed and MODEL available."""
    if name := os.environ.get("OARLOCK_E2E_CLUSTER"):
        running = localcluster.find(name)
        assert running, f"the cluster {name!r} is not running"
        running.add_model(MODEL)
        yield running
        return
    with localcluster.start(f"e2e-{os.getpid()}", nodes=3, gpus=2) as started:
        started.add_model(MODEL)
        started.install_chart()
        yield started


@pytest.fixture(scope="session")
def kube(cluster):
    """An administrator's client."""
    return Kube(cluster.kubeconfig)


@pytest.fixture
def namespace(cluster, kube):
    """A client for a fresh namespace. Afterwards every node is healthy again, and the test's pods are gone."""
    inside = kube.new_namespace()
    yield inside
    for name in cluster.node_names:
        cluster.node(name).recover()
    kube.delete("Namespace", inside.namespace)
    inside.delete("Pod", grace=1)
    eventually(lambda: not inside.list("Pod"), "the test's pods are gone", timeout=180)


@pytest.fixture
def kubectl(cluster, namespace):
    """Runs kubectl in the test's namespace and returns its output."""
    return lambda *arguments, input=None: cluster.kubectl(f"--namespace={namespace.namespace}", *arguments, input=input)


def pytest_collection_modifyitems(items):
    """Tests that break nodes or the operator run before the demo's engines start, and the demo's own tests next."""
    items.sort(key=lambda item: ("demo" in item.fixturenames) * (1 if item.path.name == "test_demo.py" else 2))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown" and (cluster := item.funcargs.get("cluster")):
        report.sections.append(("the cluster", "\n".join(_describe(cluster))))
    return report


def _describe(cluster):
    def ask(*arguments):
        try:
            return cluster.kubectl("--request-timeout=10s", *arguments)
        except localcluster.ClusterError as error:
            return str(error)

    yield ask("get", "nodes")
    yield ask("get", "pods", "--all-namespaces", "--output=wide")
    conditions = "NAME:.metadata.name,CONDITIONS:.status.conditions[*].reason,WHY:.status.conditions[*].message"
    for kind in ask("api-resources", "--api-group=oarlock.dev", "--output=name").split():
        yield f"{kind}\n" + ask("get", kind, "--all-namespaces", f"--output=custom-columns={conditions}")
    yield "\n".join(ask("events", "--all-namespaces").splitlines()[-60:])
    names = '--output=jsonpath={range .items[*]}{.metadata.namespace} {.metadata.name}{"\\n"}{end}'
    for line in ask("get", "pods", "--all-namespaces", names).splitlines():
        namespace, _, pod = line.partition(" ")
        if not namespace.startswith(SYSTEM_NAMESPACES):
            options = ("--all-containers", "--prefix", "--ignore-errors", "--tail=60")
            yield f"--- {namespace}/{pod}\n" + ask("logs", f"--namespace={namespace}", pod, *options)
