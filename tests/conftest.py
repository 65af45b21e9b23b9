"""One control plane, with no kubelets, and one operator for all controller tests."""

import os

import pytest

from oarlock import localcluster
from oarlock.api.resources import RESOURCES
from tests.support.kube import Kube
from tests.support.operator import Operator, install_without_pods
from tests.support.waiting import eventually

_UNTHROTTLED = ["--kube-api-qps=1000", "--kube-api-burst=1000"]


@pytest.fixture(scope="session")
def control_plane():
    flags = localcluster.Flags(controller_manager=_UNTHROTTLED, scheduler=_UNTHROTTLED)
    with localcluster.start(f"test-{os.getpid()}", nodes=0, flags=flags) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def chart_settings(control_plane):
    return install_without_pods(Kube(control_plane.kubeconfig))


@pytest.fixture(scope="session")
def kube(control_plane, chart_settings):
    """An administrator's client. The CRDs are installed."""
    return Kube(control_plane.kubeconfig)


@pytest.fixture
def namespace(kube):
    """A client for a fresh namespace. Afterwards the cluster has no Oarlock resource, pod or node."""
    yield kube.new_namespace()

    def is_clean():
        kinds = [*(each.__name__ for each in RESOURCES), "Deployment", "Pod", "Node"]
        found = {(kind, each["metadata"].get("namespace", "")) for kind in kinds for each in kube.within("").list(kind)}
        for kind, name in sorted(found, key=lambda each: kinds.index(each[0])):
            kube.within(name).delete(kind, grace=0)
        return not found

    eventually(is_clean)


@pytest.fixture(scope="session")
def _operator(kube, chart_settings, tmp_path_factory):
    eager = {"minimumRunSeconds": 0, "resizeCooldownSeconds": 0}
    settings = chart_settings | {"scheduler": chart_settings["scheduler"] | eager, "autoscalerIntervalSeconds": 0.2}
    operator = Operator(kube, settings, tmp_path_factory.mktemp("operator")).start()
    yield operator
    operator.stop()


@pytest.fixture
def operator(_operator):
    """The running operator. A test fails if it logs a traceback or is denied a request."""
    if _operator.process.poll() is not None:
        _operator.start()
    start = _operator.log.stat().st_size
    yield _operator
    logged = _operator.log.read_bytes()[start:].decode()
    print(logged)
    assert "Traceback" not in logged
    assert "system:serviceaccount" not in logged
