"""Queues, priorities, preemption and elastic jobs, through the API."""

import json

import pytest
from click.testing import CliRunner

from oarlock.cli.main import main
from tests.controllers.jobs import (
    GPU,
    foreign_pod,
    job,
    leaving,
    let_terminating_pods_go,
    nodes_of,
    pods_of,
    queue,
    settle,
    start,
    started,
    unschedulable,
    waits,
)
from tests.support.waiting import eventually


@pytest.fixture
def urgent(namespace):
    namespace.create({"kind": "PriorityClass", "metadata": {"name": namespace.namespace}, "value": 1000})
    return {"priorityClassName": namespace.namespace}


def add_queue(kube, name, gpus, **spec):
    kube.create(queue(name, quota={GPU: gpus}, **spec))
    kube.wait_for("Queue", name, "Ready")


def test_nothing_is_evicted_when_that_would_not_make_room(namespace, operator, urgent):
    for index in range(4):
        namespace.add_node(f"n{index}", gpus=8)
        namespace.create(foreign_pod(f"protected-{index}", f"n{index}", gpus=6))
    for index in range(3):
        start(namespace, job(f"small-{index}", 1, 2))
    namespace.create(job("large", 1, 8, pod=urgent))
    waits(namespace, "large", "NoRoom")

    assert start(namespace, job("small-3", 1, 2))
    assert not any("deletionTimestamp" in pod["metadata"] for pod in namespace.list("Pod"))


def test_freed_space_is_held_for_the_preemptor_also_across_a_restart(namespace, operator, urgent):
    namespace.add_node("a", gpus=8)
    namespace.add_node("b", gpus=8)
    start(namespace, job("one", 2, 4))
    start(namespace, job("two", 2, 4))
    namespace.create(job("urgent", 1, 8, pod=urgent))
    victim = eventually(lambda: next((name for name in ("one", "two") if len(leaving(namespace, name)) == 2), None))
    survivor = "two" if victim == "one" else "one"
    assert any(
        f"TrainingJob {namespace.namespace}/urgent" in each["message"]
        for each in eventually(lambda: [each for each in namespace.events(victim) if each["reason"] == "Preempted"])
    )
    assert nodes_of(namespace, "urgent") == []

    operator.kill()
    operator.start()
    settle(namespace)
    let_terminating_pods_go(namespace)
    assert len(started(namespace, "urgent")) == 1
    waits(namespace, victim, "NoRoom")
    assert len(nodes_of(namespace, survivor)) == 2


def test_exactly_one_worker_of_an_elastic_job_leaves_and_it_grows_back(namespace, operator):
    namespace.add_node("a", gpus=11)
    assert len(start(namespace, job("elastic", 1, 1, most=11))) == 11
    namespace.create(job("single"))
    eventually(lambda: leaving(namespace, "elastic"))
    let_terminating_pods_go(namespace)
    started(namespace, "single")
    assert len(nodes_of(namespace, "elastic")) == 10
    assert namespace.condition("TrainingJob", "elastic", "Scheduled")["status"] == "True"

    namespace.delete("TrainingJob", "single")
    eventually(lambda: leaving(namespace, "single"))
    let_terminating_pods_go(namespace)
    eventually(lambda: len(nodes_of(namespace, "elastic")) == 11)


def test_a_disruption_budget_protects_a_job_until_it_is_removed(namespace, operator, urgent):
    namespace.add_node("a", gpus=2)
    start(namespace, job("guarded", 2, 1, labels={"app": "guarded"}))
    budget = {"minAvailable": 2, "selector": {"matchLabels": {"app": "guarded"}}}
    namespace.create({"kind": "PodDisruptionBudget", "metadata": {"name": "keep"}, "spec": budget})
    eventually(lambda: namespace.get("PodDisruptionBudget", "keep")["status"].get("observedGeneration"))
    namespace.create(job("urgent", 1, 1, pod=urgent))
    waits(namespace, "urgent", "NoRoom")
    assert leaving(namespace, "guarded") == []

    namespace.delete("PodDisruptionBudget", "keep")
    eventually(lambda: len(leaving(namespace, "guarded")) == 2)


def test_two_queues_and_one_free_node_admit_one_job(namespace, operator):
    for name in ("red", "blue"):
        add_queue(namespace, name, 8)
        namespace.create(job(name, 1, 8, queue=name))
        namespace.wait_for("TrainingJob", name, "Scheduled", "False")
    namespace.add_node("a", gpus=8)
    eventually(lambda: nodes_of(namespace, "red") + nodes_of(namespace, "blue"))
    settle(namespace)
    assert nodes_of(namespace, "red") + nodes_of(namespace, "blue") == ["a"]


def test_a_job_that_waits_on_quota_is_not_marked_unschedulable(namespace, operator):
    namespace.add_node("a", gpus=4)
    add_queue(namespace, "team", 4, borrowingLimit={GPU: 4})
    start(namespace, job("first", 4, 1, queue="team"))
    namespace.create(job("second", 2, 1, queue="team"))
    eventually(lambda: unschedulable(namespace, "second") == 2)

    namespace.patch("Queue", "team", {"spec": {"borrowingLimit": {GPU: 0}}})
    assert "team" in waits(namespace, "second", "WaitingForQuota")
    eventually(lambda: unschedulable(namespace, "second") == 0)
    assert len(pods_of(namespace, "second")) == 2
    eventually(lambda: namespace.get("Queue", "team")["status"].get("gpus") == 4)


def test_a_queue_reclaims_its_quota_from_a_borrower(namespace, operator):
    namespace.add_node("a", gpus=8)
    add_queue(namespace, "red", 4)
    add_queue(namespace, "blue", 4)
    for name in ("red-1", "red-2"):
        start(namespace, job(name, 1, 4, queue="red"))
    namespace.create(job("blue-1", 1, 4, queue="blue"))
    eventually(lambda: leaving(namespace, "red-1") + leaving(namespace, "red-2"))
    let_terminating_pods_go(namespace)
    started(namespace, "blue-1")
    assert nodes_of(namespace, "red-1") + nodes_of(namespace, "red-2") == ["a"]


def test_a_queue_serves_only_its_namespaces_and_an_unknown_one_is_named(namespace, operator):
    namespace.add_node("a", gpus=8)
    add_queue(namespace, "private", 8, namespaces=["elsewhere"])
    namespace.create(job("intruder", queue="private"))
    namespace.create(job("typo", queue="privat"))
    assert namespace.namespace in waits(namespace, "intruder", "NamespaceNotAllowed")
    assert "privat" in waits(namespace, "typo", "UnknownQueue")

    namespace.patch("Queue", "private", {"spec": {"namespaces": [namespace.namespace]}})
    assert started(namespace, "intruder") == ["a"]


def test_explain_gives_the_cause_and_a_place_that_moves_up(namespace, operator):
    namespace.add_node("a", gpus=8)
    namespace.create(foreign_pod("other", "a", gpus=8))
    for name in ("ahead", "behind"):
        namespace.create(job(name, 1, 8))
        waits(namespace, name, "NoRoom")

    def explain(*arguments):
        where = ["--kubeconfig", str(namespace.kubeconfig), "-n", namespace.namespace]
        return CliRunner().invoke(main, ["explain", *arguments, *where])

    text = " ".join(explain("trainingjob/behind").output.split())
    assert "Scheduled: no (NoRoom)" in text
    assert "number 2 of 2" in text
    assert "1 waiting for a node" in text

    namespace.delete("TrainingJob", "ahead")
    eventually(lambda: "number 1 of 1" in str(json.loads(explain("TrainingJobs", "behind", "-o", "json").output)))
    missing = explain("trainingjob/ahead")
    assert (missing.exit_code, "there is no TrainingJob ahead" in missing.output) == (1, True)
    assert "is not one of" in explain("pod/other").output
