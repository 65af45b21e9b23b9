"""Nothing that the scheduler needs lives only in memory."""

import signal
from collections import Counter

import pytest

from tests.controllers.jobs import (
    foreign_pod,
    is_terminating,
    job,
    let_terminating_pods_go,
    nodes_of,
    pods_of,
    settle,
    start,
    started,
)
from tests.support.operator import Operator
from tests.support.waiting import eventually

LIVE = ("POST", "PUT", "PATCH", "DELETE")


def writes(operator):
    every = sum(operator.metric("oarlock_api_requests_total", method=method) for method in LIVE)
    return every - operator.metric("oarlock_api_requests_total", resource="leases", method="PUT")


def test_killing_the_operator_in_mid_bind_leaves_whole_gangs_and_no_node_overcommitted(namespace, operator):
    for index in range(25):
        namespace.add_node(f"n{index}", gpus=8)
    names = [f"gang-{index}" for index in range(3)]
    with namespace.http.stream(
        "GET", namespace.path("Pod"), params={"watch": "1", "fieldSelector": "spec.nodeName!="}
    ) as bound:
        for name in names:
            namespace.create(job(name, 96, 1))
        next(bound.iter_lines())
        operator.kill()
    operator.start()

    eventually(lambda: sorted(len(nodes_of(namespace, name)) for name in names) == [0, 96, 96])
    settle(namespace)
    used = Counter(pod["spec"].get("nodeName") for pod in namespace.list("Pod"))
    assert max(count for node, count in used.items() if node) == 8


@pytest.fixture
def impatient(operator):
    """The operator, stopped. It starts again with a short deadline."""
    operator.stop()
    usual = operator.settings["scheduler"]
    operator.settings["scheduler"] = usual | {"bindDeadlineSeconds": 2}
    yield operator
    operator.stop()
    operator.settings["scheduler"] = usual
    operator.start()


def test_a_half_bound_gang_whose_room_was_taken_meanwhile_is_rolled_back(namespace, operator, request):
    namespace.create(job("pair", 2, 8))
    namespace.wait_for("TrainingJob", "pair", "Scheduled", "False")
    impatient = request.getfixturevalue("impatient")
    namespace.add_node("a")
    namespace.add_node("b")
    name = pods_of(namespace, "pair")[0]["metadata"]["name"]
    binding = {"metadata": {"name": name}, "target": {"name": "a"}}
    namespace.request("POST", namespace.path("Pod", name, "binding"), json=binding)
    namespace.create(foreign_pod("squatter", "b", gpus=8))
    impatient.start()

    eventually(lambda: is_terminating(namespace.get("Pod", name)))
    let_terminating_pods_go(namespace)
    assert nodes_of(namespace, "pair") == []
    namespace.delete("Pod", "squatter", grace=0)
    assert sorted(started(namespace, "pair")) == ["a", "b"]


def test_a_standby_takes_over_from_a_frozen_leader_which_then_stops_without_writing(
    kube, namespace, operator, tmp_path
):
    namespace.add_node("a", gpus=2)
    start(namespace, job("before"))
    standby = Operator(kube, operator.settings, tmp_path).start(leading=False)
    try:
        assert standby.metric("oarlock_leader") == 0
        operator.process.send_signal(signal.SIGSTOP)
        assert start(namespace, job("during")) == ["a"]
        pods = [pod["metadata"]["uid"] for pod in namespace.list("Pod")]

        operator.process.send_signal(signal.SIGCONT)
        assert operator.process.wait(60) == 1
        assert [pod["metadata"]["uid"] for pod in namespace.list("Pod")] == pods
    finally:
        assert standby.stop() == 0
        operator.kill()
        operator.start()


def test_a_restart_changes_nothing_and_an_idle_cluster_causes_no_writes(namespace, operator):
    namespace.add_node("a", gpus=4)
    start(namespace, job("running", 2, 1))
    namespace.create(job("waiting", 1, 4))
    eventually(lambda: pods_of(namespace, "waiting") and pods_of(namespace, "waiting")[0]["status"].get("conditions"))
    namespace.wait_for("TrainingJob", "waiting", "Scheduled", "False")
    operator.stop()
    operator.start()
    eventually(lambda: operator.metric("oarlock_scheduler_waiting_gangs") == 1)
    renewals = operator.metric("oarlock_api_requests_total", resource="leases", method="PUT")
    eventually(
        lambda: operator.metric("oarlock_api_requests_total", resource="leases", method="PUT") >= renewals + 3,
        interval=0.5,
    )
    assert writes(operator) == 0
