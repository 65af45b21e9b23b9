"""Steady greedy traffic whose every answer is checked, and the things that can happen to a deployment meanwhile."""

import json
import threading
from collections import Counter
from contextlib import contextmanager

import httpx

from tests.support.waiting import eventually

START_SECONDS = 600
_STORY = "Write a long story about a lighthouse keeper."
# vLLM's API server is the launcher's child, and its core is among that one's.
_SERVER = "$(cut -d' ' -f1 /proc/1/task/1/children)"
_CORE = f"$(for p in $(cat /proc/{_SERVER}/task/*/children); do grep -q EngineCor /proc/$p/comm && echo $p; done)"


def requests_for(model, adapter, tokens):
    chat = {"messages": [{"role": "user", "content": _STORY}], "max_tokens": tokens, "temperature": 0}
    completion = {"prompt": "The history of rowing begins", "max_tokens": tokens, "temperature": 0}
    return [
        ("/chat/completions", chat | {"model": model, "stream": True, "logprobs": True}),
        ("/completions", completion | {"model": model, "stream": True, "stop": ["THE END"]}),
        ("/chat/completions", chat | {"model": adapter, "stream": True}),
        ("/completions", completion | {"model": adapter}),
    ]


class Traffic:
    """One client for each request, asking again and again with no retry. A wrong answer differs from the first."""

    def __init__(self, http, requests):
        self._http, self._requests = http, requests
        self.chunks = [0] * len(requests)  # of the answer that each client is reading
        self._expected = [self._ask(index) for index in range(len(requests))]
        assert all(self._expected)
        self.answered, self.faults = Counter(), []

    @contextmanager
    def running(self):
        stop = threading.Event()
        clients = [threading.Thread(target=self._client, args=(index, stop)) for index in range(len(self._requests))]
        for client in clients:
            client.start()
        try:
            yield self
        finally:
            stop.set()
            for client in clients:
                client.join()

    def wait_until_in_mid_stream(self):
        eventually(lambda: sum(2 <= count <= 6 for count in self.chunks), "a stream has just begun", 300, 0.01)

    def _client(self, index, stop):
        while not stop.is_set():
            try:
                if (text := self._ask(index)) != self._expected[index]:
                    self.faults.append(("wrong", f"{text!r}, not {self._expected[index]!r}"))
            except (httpx.HTTPError, AssertionError) as error:
                self.faults.append(("failed", repr(error)))
                stop.wait(0.5)
            self.answered[index] += 1

    def _ask(self, index):
        path, body = self._requests[index]
        documents = []
        with self._http.stream("POST", path, json=body) as reply:
            assert reply.status_code == 200, reply.read()
            if body.get("stream"):
                for line in filter(None, reply.iter_lines()):
                    documents.append(line.removeprefix("data: "))
                    self.chunks[index] = len(documents)
                self.chunks[index] = 0
                assert documents[-1:] == ["[DONE]"], documents[-1:]
            else:
                documents = [reply.read(), None]
        parsed = [json.loads(document) for document in documents[:-1]]
        assert all("choices" in each for each in parsed), parsed[-1]
        choices = [choice for each in parsed for choice in each["choices"]]
        return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


class Deployment:
    def __init__(self, stage, kube, name):
        self.stage, self.kube, self.name = stage, kube, name

    def pods(self, pool):
        pods = self.kube.list("Pod", f"oarlock.dev/servingdeployment={self.name},oarlock.dev/pool={pool}")
        return sorted(pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"])

    def wait_until_complete(self):
        def complete():
            generation = self.kube.get("ServingDeployment", self.name)["metadata"]["generation"]
            condition = self.kube.condition("ServingDeployment", self.name, "Progressing")
            assert (condition.get("reason"), condition.get("observedGeneration")) == ("Complete", generation), condition
            return True

        eventually(complete, "the deployment is complete", START_SECONDS, 0.5)

    def change(self, **spec):
        self.kube.patch("ServingDeployment", self.name, {"spec": spec})
        self.wait_until_complete()

    def restart_routers(self):
        selector = f"oarlock.dev/servingdeployment={self.name},app.kubernetes.io/component=router"
        old = [pod["metadata"]["name"] for pod in self.kube.list("Pod", selector)]
        self.stage.kubectl("rollout", "restart", f"deployment/{self.name}-router")
        eventually(lambda: not any(self.kube.get("Pod", pod) for pod in old), "the old routers are gone", 300, 0.5)

    def kill_engine(self, pod):
        self._signal_and_await_restart(pod, f"kill -KILL {_SERVER}")

    def freeze_engine_core(self, pod):
        """vLLM's /health stays green."""
        self._signal_and_await_restart(pod, f"kill -STOP {_CORE}")

    def drain_node_of(self, pod):
        node = self.kube.get("Pod", pod)["spec"]["nodeName"]
        try:
            selector = f"--pod-selector=oarlock.dev/servingdeployment={self.name}"
            self.stage.kubectl("drain", node, selector, "--delete-emptydir-data", f"--timeout={START_SECONDS}s")
            self.wait_until_complete()
        finally:
            self.stage.kubectl("uncordon", node)

    def _signal_and_await_restart(self, pod, script):
        def vllm():
            return next(
                each for each in self.kube.get("Pod", pod)["status"]["containerStatuses"] if each["name"] == "vllm"
            )

        restarts = vllm()["restartCount"]
        self.stage.kubectl("exec", pod, "--container=vllm", "--", "sh", "-c", f"({script}) >/dev/null 2>&1 &")
        eventually(lambda: vllm()["restartCount"] > restarts and vllm()["ready"], "vLLM is back", START_SECONDS, 0.5)
        self.wait_until_complete()
