"""The controller against a real API server. The test is the kubelet: it runs real agents, with the pods' own tokens."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from oarlock.kube.client import ApiError
from oarlock_workers.agent.inject import inject
from oarlock_workers.agent.protocol import TOKEN_AUDIENCE, VERSION, encode
from tests.agent.harness import Worker
from tests.controllers.jobs import is_terminating, job, let_terminating_pods_go, pods_of, start
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
RING = [sys.executable, "-S", str(ROOT / "tests/agent/ring.py")]


def token_of(kube, pod, audience=TOKEN_AUDIENCE):
    bound = {"kind": "Pod", "apiVersion": "v1", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    request = {"spec": {"audiences": [audience] if audience else [], "boundObjectRef": bound}}
    return kube.request("POST", kube.path("ServiceAccount", "default", "token"), json=request)["status"]["token"]


def set_container(kube, name, phase, **state):
    container = {"name": "train", "image": "x", "imageID": "", "ready": False, "restartCount": 0, "state": state}
    kube.set_pod_status(name, phase=phase, containerStatuses=[container])


class Kubelet:
    def __init__(self, kube, folder):
        self.kube, self.folder, self.workers = kube, folder, {}

    def bound(self, count):
        """Waits for this many bound pods that it hasn't run yet."""

        def new():
            pods = [pod for pod in pods_of(self.kube, "job") if "nodeName" in pod["spec"] and not is_terminating(pod)]
            pods = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
            return len(pods) >= count and pods[:count]

        return eventually(new)

    def run(self, count):
        return [self._run(pod) for pod in self.bound(count)]

    def _run(self, pod):
        name, home = pod["metadata"]["name"], self.folder / str(len(self.workers))
        inject(home)
        (home / "token").mkdir()
        (home / "token/token").write_text(token_of(self.kube, pod))
        python, flag, _, *arguments = pod["spec"]["containers"][0]["command"]
        set_container(self.kube, name, "Running", running={})
        with (home / "log").open("w") as log:
            agent = subprocess.Popen(
                [python, flag, home / "agent.py", "--home=.", *arguments],
                env=os.environ | {"PYTHONPATH": str(ROOT / "workers"), "RING_DIR": str(self.folder)},
                cwd=home,
                stdout=log,
                stderr=log,
            )
        self.workers[name] = Worker(name, pod["spec"]["nodeName"], agent, home / "log")
        return self.workers[name]


@pytest.fixture
def kubelet(namespace, operator, tmp_path):
    for name in ("a", "b", "c"):
        namespace.add_node(name, gpus=1)
    kubelet = Kubelet(namespace, tmp_path)
    yield kubelet
    for worker in kubelet.workers.values():
        worker.signal_all(9)
        worker.agent.wait()
        print(worker.name, worker.log)


def status(kube):
    return kube.get("TrainingJob", "job").get("status", {})


def training(kube, workers, after=0):
    def check():
        now = status(kube)
        assert now.get("state") == "Running", now
        return now["workers"] == workers and now["membership"]["generation"] > after and now

    return eventually(check)


def edit(kube, **spec):
    kube.patch("TrainingJob", "job", {"spec": spec})


def test_a_job_on_the_library_is_resized_by_editing_workers_and_reports_its_progress(namespace, operator, kubelet):
    namespace.create(job("job", 2, container={"command": [*RING, "library"]}))
    first, second = kubelet.run(2)
    eventually(lambda: status(namespace).get("progress"))
    began = training(namespace, 2, after=1)["membership"]["generation"]
    process = first.processes()[0]
    with pytest.raises(ApiError, match=r"spec\.template: .* suspend the job first"):
        edit(namespace, template={"spec": {"priorityClassName": "other"}})

    edit(namespace, workers={"min": 3})
    [third] = kubelet.run(1)
    assert training(namespace, 3)["membership"]["generation"] == began + 1
    edit(namespace, workers={"min": 1})
    assert training(namespace, 1)["membership"]["pods"] == [first.name]
    eventually(lambda: sum(map(is_terminating, pods_of(namespace, "job"))) == 2)
    assert [second.agent.wait(60), third.agent.wait(60)] == [0, 0]
    assert first.processes()[0] == process
    assert "saved" not in first.log
    assert operator.metric("oarlock_training_step", namespace=namespace.namespace, training_job="job") > 0

    (kubelet.folder / "finish").touch()
    namespace.wait_for("TrainingJob", "job", "Succeeded")
    ended = status(namespace)
    assert f"finished at step {ended['progress']['step']}\n" in first.log
    assert 0 < ended["progress"]["goodput"] <= 1
    assert (ended["failures"], first.agent.wait(60)) == ([], 0)


def test_training_that_ends_while_an_extra_worker_is_pending_succeeds_and_removes_it(namespace, kubelet):
    namespace.create(job("job", 1, container={"command": RING}))
    [worker] = kubelet.run(1)
    training(namespace, 1)
    edit(namespace, workers={"max": 2})
    [extra] = kubelet.bound(1)
    (kubelet.folder / "finish").touch()
    namespace.wait_for("TrainingJob", "job", "Succeeded")
    eventually(lambda: is_terminating(namespace.get("Pod", extra["metadata"]["name"])))
    assert not is_terminating(namespace.get("Pod", worker.name))
    edit(namespace, ttlSecondsAfterFinished=0)
    eventually(lambda: not namespace.get("TrainingJob", "job"))


def test_a_pod_stuck_terminating_is_fenced_at_its_deadline_and_the_job_goes_on(namespace, kubelet):
    policy = {"maxRestarts": 0}
    namespace.create(job("job", 2, container={"command": RING}, failurePolicy=policy))
    stuck, other = kubelet.run(2)
    training(namespace, 2)
    stuck.signal_all(19)
    namespace.delete("Pod", stuck.name, grace=1)
    [replacement] = kubelet.run(1)
    now = training(namespace, 2, after=1)
    assert set(now["membership"]["pods"]) == {replacement.name, other.name}
    assert now["membership"]["fenced"] == [stuck.name]
    assert now["restarts"] == {"user": 0, "infrastructure": 0, "preemption": 1}
    stuck.signal_all(18)
    assert stuck.agent.wait(60) == 0
    assert not stuck.processes()


def test_a_worker_that_ran_out_of_memory_is_the_users_failure_and_its_pod_stays(namespace, kubelet):
    namespace.create(job("job", 2, container={"command": RING}, failurePolicy={"maxRestarts": 0}))
    _, victim = kubelet.run(2)
    training(namespace, 2)
    victim.signal_all(9)
    eventually(lambda: status(namespace)["failures"])
    set_container(namespace, victim.name, "Failed", terminated={"exitCode": 137, "reason": "OOMKilled"})
    message = namespace.wait_for("TrainingJob", "job", "Failed", reason="RestartsExhausted")["message"]
    assert f"Rank 1 (pod {victim.name} on node {victim.node})" in message
    assert "out of memory" in message
    assert not is_terminating(namespace.get("Pod", victim.name))


def test_suspending_gives_notice_and_resuming_starts_new_pods(namespace, kubelet):
    namespace.create(job("job", 2, container={"command": [*RING, "library"]}))
    workers = kubelet.run(2)
    eventually(lambda: status(namespace).get("progress"))
    edit(namespace, suspend=True)
    eventually(lambda: all(map(is_terminating, pods_of(namespace, "job"))))
    assert all("saved step" in worker.log for worker in workers)
    let_terminating_pods_go(namespace)
    eventually(lambda: status(namespace)["membership"]["pods"] == [])
    suspended = status(namespace)
    assert (suspended["state"], suspended["failures"], "startTime" in suspended) == ("Suspended", [], False)
    assert suspended["progress"]["checkpointStep"] == suspended["progress"]["step"]
    edit(namespace, suspend=False, template={"metadata": {"labels": {"edited": "yes"}}})
    assert all(pod["metadata"]["labels"]["edited"] for pod in kubelet.bound(2))


def test_a_missing_image_shows_in_a_condition_and_correcting_it_replaces_the_pods(namespace, kubelet):
    namespace.create(job("job"))
    [pod] = kubelet.bound(1)
    waiting = {"reason": "ErrImagePull", "message": "example.test/train:1 not found"}
    set_container(namespace, pod["metadata"]["name"], "Pending", waiting=waiting)
    condition = namespace.wait_for("TrainingJob", "job", "Running", "False", "ImageUnavailable")
    assert "example.test/train:1 not found" in condition["message"]
    edit(namespace, template=job("job", container={"image": "example.test/train:2"})["spec"]["template"])
    eventually(lambda: is_terminating(namespace.get("Pod", pod["metadata"]["name"])))
    let_terminating_pods_go(namespace)
    assert kubelet.bound(1)[0]["spec"]["containers"][0]["image"] == "example.test/train:2"
    assert not status(namespace)["failures"]


def test_a_job_fails_at_its_deadline_and_gets_notice_to_save(namespace, kubelet):
    namespace.create(job("job", 2, container={"command": [*RING, "library"]}))
    workers = kubelet.run(2)
    eventually(lambda: status(namespace).get("progress"))
    edit(namespace, activeDeadlineSeconds=1)
    namespace.wait_for("TrainingJob", "job", "Failed", reason="DeadlineExceeded")
    assert [worker.agent.wait(60) for worker in workers] == [1, 1]
    assert all("saved step" in worker.log for worker in workers)


def test_only_a_workers_own_token_lets_it_join(namespace, operator, kubelet):
    def answer(token):
        with socket.create_connection(("127.0.0.1", operator.settings["coordinatorPort"]), 60) as connection:
            connection.sendall(
                encode("hello", version=VERSION, token=token, host="127.0.0.1", probe_port=1, processes=1)
            )
            return json.loads(connection.makefile().readline())

    start(namespace, job("job", 2))
    worker = pods_of(namespace, "job")[0]
    neighbour = namespace.new_namespace()
    copied = {key: worker["metadata"][key] for key in ("name", "labels", "ownerReferences")}
    lookalike = {"kind": "Pod", "metadata": copied | {"finalizers": ["example.test/keep"]}}
    lookalike = neighbour.create(lookalike | {"spec": {"containers": [{"name": "train", "image": "x"}]}})
    try:
        assert answer(token_of(neighbour, lookalike))["type"] == "refused"
    finally:
        neighbour.patch("Pod", copied["name"], {"metadata": {"finalizers": None}})
    assert answer("nonsense")["why"] == "the token is not a worker's"
    assert answer(token_of(namespace, worker, audience=None))["why"] == "the token is not a worker's"
    eventually(lambda: answer(token_of(namespace, worker))["type"] == "welcome")
