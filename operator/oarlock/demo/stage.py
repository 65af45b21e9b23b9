"""A namespace of a local cluster, driven the way a user would: with kubectl and HTTP."""

import base64
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import httpx

from oarlock.kube.kinds import Json
from oarlock.localcluster import Cluster, ClusterError

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Stage:
    cluster: Cluster
    namespace: str
    say: Callable[[str], None]

    def kubectl(self, *arguments: str, input: str | None = None) -> str:
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, input=input)

    def get(self, *what: str) -> Json:
        found: Json = json.loads(self.kubectl("get", *what, "--output=json"))
        return found

    def wait_for(self, goals: dict[str, str], timeout: float = 900) -> None:
        """Waits until each KIND/NAME has its condition, and tells of every change on the way."""
        started, told = time.monotonic(), dict[tuple[str, str], str]()
        while True:
            found = self.get(*goals)
            reached = 0
            for name, resource in zip(goals, found.get("items", [found]), strict=True):
                for condition in resource.get("status", {}).get("conditions", ()):
                    type, holds, message = condition["type"], condition["status"] == "True", condition["message"]
                    if type == "Failed" and holds:
                        raise ClusterError(f"{name} failed: {message}")
                    if (holds or type == goals[name]) and message and told.get((name, type)) != condition["reason"]:
                        self.say(f"  {time.monotonic() - started:4.0f} s  {name}: {message}")
                    told[name, type] = condition["reason"]
                    is_current = condition.get("observedGeneration") == resource["metadata"]["generation"]
                    reached += holds and type == goals[name] and is_current
            if reached == len(goals):
                return
            if time.monotonic() - started > timeout:
                raise ClusterError(f"gave up after {timeout:g} s; see `oarlock explain` on {', '.join(goals)}")
            time.sleep(_POLL_SECONDS)

    def api_key(self, deployment: str) -> str:
        secret = self.get(f"servingdeployment/{deployment}")["status"]["apiKeySecret"]
        return base64.b64decode(self.get(f"secret/{secret}")["data"]["api-key"]).decode()

    @contextlib.contextmanager
    def endpoint(self, deployment: str) -> Iterator[httpx.Client]:
        """A client for the deployment's OpenAI API, through its Service."""
        headers = {"Authorization": f"Bearer {self.api_key(deployment)}"}
        with (
            self.cluster.forward(self.namespace, deployment, 80) as port,
            httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", headers=headers, timeout=300, trust_env=False) as api,
        ):
            yield api


def ask(api: httpx.Client, model: str, question: str, max_tokens: int = 48) -> Iterator[str]:
    """Yields a greedy answer's pieces as they arrive."""
    request = {"model": model, "messages": [{"role": "user", "content": question}], "stream": True}
    with api.stream("POST", "/chat/completions", json=request | {"temperature": 0, "max_tokens": max_tokens}) as reply:
        if reply.is_error:
            raise ClusterError(f"the router answered {reply.status_code}: {reply.read().decode()}")
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise ClusterError(f"the answer broke off: {event['error']['message']}")
                yield "".join(choice["delta"].get("content") or "" for choice in event["choices"])
