"""One pool: training fills the cluster, hands a GPU to serving when requests pile up, and takes it back afterwards."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

import httpx

from oarlock.demo.first_act import DEPLOYMENT
from oarlock.demo.stage import Stage, ask
from oarlock.kube.kinds import Json
from oarlock.localcluster import ClusterError
from oarlock.localcluster.paths import project_root

MANIFESTS = "manifests/examples/one-pool"
JOB = "elastic"
GPU = "nvidia.com/gpu"
_SERVING = f"servingdeployment/{DEPLOYMENT}"
_CLIENTS = 32  # Twice what a local engine runs at a time.
_PATIENCE = 600


@dataclass
class Story:
    steps: list[tuple[int, int]] = field(default_factory=list)
    """Each step that a worker logged, and on how many workers it ran."""
    answered: int = 0
    failures: list[str] = field(default_factory=list)
    explanation: str = ""
    new_replica_tokens: float = 0
    start_up: dict[str, float] = field(default_factory=dict)
    """Seconds, to the nearest one."""


def trade_gpus(stage: Stage) -> Story:
    """The first act's deployment must be serving. It is left as it was, and the job is removed."""
    manifests = str(project_root() / MANIFESTS)
    try:
        stage.say(f"$ kubectl apply -k {MANIFESTS}")
        stage.kubectl("apply", "--kustomize", manifests)
        _patch(stage, {"decode": {"replicas": {"max": 2}}, "autoscaling": {"scaleDownAfter": "10s"}})
        stage.say(f"  {_SERVING} may now have up to 2 decode engines")
        return _play(stage)
    finally:
        _patch(stage, {"decode": {"replicas": {"max": None}}, "autoscaling": None})
        stage.kubectl("delete", "--kustomize", manifests, "--ignore-not-found", "--cascade=foreground")


def _play(stage: Stage) -> Story:
    story, began = Story(), time.monotonic()

    def until(check: Callable[[], object], news: str) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not check():
            if time.monotonic() > deadline:
                raise ClusterError(f"gave up waiting until: {news}; see `oarlock explain {_SERVING}`")
            time.sleep(1)
        stage.say(f"  {time.monotonic() - began:4.0f} s  {news}")

    def trains_on(workers: int, news: str) -> None:
        until(lambda: [size for pod in _workers(stage)[:1] for _, size in _steps(stage, pod)[-1:]] == [workers], news)

    def decode(count: str) -> int:
        return int(stage.get(_SERVING)["status"]["decode"][count])

    spare = sum(int(node["status"]["allocatable"].get(GPU, 0)) for node in stage.get("nodes")["items"]) - 2
    trains_on(spare, f"Training runs on all {spare} GPUs that serving leaves")
    old = {pod["metadata"]["name"] for pod in _decode_pods(stage)}
    earlier = _scale_ups(stage).keys()
    with _clients(stage, story):
        stage.say(f"  {time.monotonic() - began:4.0f} s  {_CLIENTS} clients start asking")
        until(lambda: _scale_ups(stage).keys() - earlier, "The autoscaler wants a second decode engine:")
        decision = next(event for uid, event in _scale_ups(stage).items() if uid not in earlier)
        story.explanation = decision["message"]
        stage.say(f"            {story.explanation}")
        trains_on(spare - 1, f"Training goes on with {spare - 1} workers")
        until(lambda: decode("ready") == 2, "The new engine is ready")
        new = next(pod for pod in _decode_pods(stage) if pod["metadata"]["name"] not in old)
        until(lambda: _generated(stage, new), "It answers requests")
        story.new_replica_tokens = _generated(stage, new)
        story.start_up = start_up_of(new, since=decision["firstTimestamp"])
        stage.say("            " + ", ".join(f"{part} {seconds:.0f} s" for part, seconds in story.start_up.items()))
    stage.say(
        f"  {time.monotonic() - began:4.0f} s  The clients stop: {story.answered} answers, {len(story.failures)} failed"
    )
    until(lambda: decode("desired") == 1, "The autoscaler gives the engine up")
    trains_on(spare, f"Training is back at {spare} workers")
    story.steps = max((_steps(stage, pod) for pod in _workers(stage)), key=len)
    lost = len(story.steps) - len({step for step, _ in story.steps})
    stage.say(f"            It has run {len(story.steps)} steps, and had to repeat {lost}")
    return story


def start_up_of(pod: Json, since: str) -> dict[str, float]:
    """From a decision until the pod had its GPU, until it had the weights, and until vLLM answered."""
    reached = {each["type"]: each["lastTransitionTime"] for each in pod["status"]["conditions"]}
    moments = (since, reached["PodScheduled"], reached["Initialized"], reached["Ready"])
    decided, bound, downloaded, ready = (datetime.fromisoformat(moment).timestamp() for moment in moments)
    return {"GPU freed": bound - decided, "weights": downloaded - bound, "vLLM": ready - downloaded}


@contextmanager
def _clients(stage: Stage, story: Story) -> Iterator[None]:
    """Each asks again as soon as it has its answer, and none retries."""
    stop = threading.Event()

    def client(api: httpx.Client, number: int) -> int:
        answered = 0
        while not stop.is_set():
            try:
                "".join(ask(api, DEPLOYMENT, f"Tell a long story about boat {number}.", max_tokens=12 + number // 2))
                answered += 1
            except (ClusterError, httpx.HTTPError) as error:
                story.failures.append(repr(error))
                stop.wait(1)
        return answered

    with stage.endpoint(DEPLOYMENT) as api, ThreadPoolExecutor(_CLIENTS) as threads:
        clients = [threads.submit(client, api, number) for number in range(_CLIENTS)]
        try:
            yield
        finally:
            stop.set()
        story.answered = sum(each.result() for each in clients)


def _patch(stage: Stage, spec: Json) -> None:
    stage.kubectl("patch", _SERVING, "--type=merge", f"--patch={json.dumps({'spec': spec})}")


def _scale_ups(stage: Stage) -> dict[str, Json]:
    events = stage.get("events", f"--field-selector=reason=Scaled,involvedObject.name={DEPLOYMENT}")["items"]
    return {event["metadata"]["uid"]: event for event in events if "decode 1 to 2" in event["message"]}


def _workers(stage: Stage) -> list[str]:
    return [*stage.get(f"trainingjob/{JOB}").get("status", {}).get("membership", {}).get("pods", ())]


def _steps(stage: Stage, worker: str) -> list[tuple[int, int]]:
    try:
        log = stage.kubectl("logs", worker, "--container=train")
    except ClusterError:  # It has just left.
        return []
    return [(int(step), int(size)) for step, size in re.findall(r"step (\d+) workers (\d+)", log)]


def _decode_pods(stage: Stage) -> list[Json]:
    return [*stage.get("pods", f"--selector={stage.get(_SERVING)['status']['selector']}")["items"]]


def _generated(stage: Stage, pod: Json) -> float:
    path = f"/api/v1/namespaces/{stage.namespace}/pods/{pod['metadata']['name']}:8000/proxy/metrics"
    return sum(map(float, re.findall(r"\nvllm:generation_tokens_total\S* (\S+)", stage.kubectl("get", "--raw", path))))
