"""The operator heals by itself from trouble with the API server."""

import pytest

from tests.controllers.jobs import foreign_pod, job, nodes_of, start, started, waits
from tests.support.faulty_api import FaultyApi
from tests.support.operator import Operator
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def troubled(kube, _operator, tmp_path_factory):
    """An operator, in the place of the usual one, behind a faulty API server and with short watches."""
    _operator.stop()
    settings = _operator.settings | {"watchSeconds": 1}
    with FaultyApi(kube.connection) as api:
        operator = Operator(kube, settings, tmp_path_factory.mktemp("troubled"), api.url).start()
        yield api, operator
        print(operator.log.read_text())
        operator.stop()


@pytest.fixture
def api(troubled):
    yield troubled[0]
    troubled[0].fault = None


@pytest.fixture
def operator(troubled):
    return troubled[1]


def test_a_gang_is_bound_through_429s(namespace, api):
    namespace.add_node("a")
    api.fault = "throttled"
    assert start(namespace, job("patient", 4, 1)) == ["a"] * 4
    assert api.refused > 0


def test_what_was_deleted_while_watches_expire_is_noticed(namespace, api, operator):
    namespace.add_node("a")
    namespace.create(foreign_pod("other", "a", gpus=8))
    for name in ("deleted", "next"):
        namespace.create(job(name, 1, 8))
        waits(namespace, name, "NoRoom")
    api.fault = "expired"
    namespace.delete("TrainingJob", "deleted")
    eventually(lambda: operator.metric("oarlock_scheduler_waiting_gangs") == 1)
    namespace.delete("Pod", "other", grace=0)
    assert started(namespace, "next") == ["a"]


def test_stalled_watches_fail_liveness_and_then_heal(namespace, api, operator):
    api.fault = "stalled"
    eventually(lambda: "pods" in operator.get("/healthz").text, interval=0.2)
    namespace.add_node("a")
    namespace.create(job("unseen"))
    assert operator.get("/healthz").status_code == 503

    api.fault = None
    assert started(namespace, "unseen") == ["a"]
    eventually(lambda: operator.get("/healthz").is_success)


def test_work_that_arrived_during_an_outage_is_done_after_it(namespace, api, operator):
    namespace.add_node("a")
    start(namespace, job("before"))
    api.fault, refused = "down", api.refused
    eventually(lambda: api.refused > refused + 20)
    namespace.create(job("during", 2, 1))
    assert nodes_of(namespace, "during") == []

    api.fault = None
    assert started(namespace, "during") == ["a", "a"]
    assert nodes_of(namespace, "before") == ["a"]
    assert operator.process.poll() is None
