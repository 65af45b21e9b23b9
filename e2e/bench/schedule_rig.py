"""A control plane with many nodes, and one contender's way of making gangs on it."""

import asyncio
import contextlib
import json
import os
import re
import tempfile
import time
from pathlib import Path

import aiohttp
import orjson
import psutil

from oarlock import localcluster
from oarlock.api.training import TrainingJob
from oarlock.kube.client import Api
from oarlock.kube.kinds import NODE, POD, Kind, kind_of
from tests.controllers.jobs import job
from tests.support.kube import Kube, node_manifest
from tests.support.operator import Operator, install_without_pods

# Both baselines have their rate limits raised. The second also scores the fewest nodes that kube-scheduler allows.
CONTENDERS = ["oarlock", "indexed-job", "indexed-job-least-scoring"]

_JOB = Kind("batch/v1", "Job", "jobs")
_RATE = 5000
_NO_TIMEOUT = aiohttp.ClientTimeout()
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}


class Rig:
    def __init__(self, kube, api, operator, folder):
        self.operator = operator
        self._kube = kube
        self._api = api
        self._folder = folder

    async def create_all(self, kind, manifests):
        async def create():
            for manifest in manifests:
                manifest["metadata"]["namespace"] = "" if kind is NODE else self._kube.namespace
                await self._api.create(kind, manifest)

        await asyncio.gather(*(create() for _ in range(32)))

    async def submit(self, names, gang, gpus=1):
        manifests = (job(name, gang, gpus) for name in names)
        if self.operator:
            await self.create_all(kind_of(TrainingJob), manifests)
        else:
            await self.create_all(_JOB, map(_as_indexed_job, manifests))

    async def run(self, names, gang):
        return await self._seconds_until_bound(len(names) * gang, lambda: self.submit(names, gang))

    async def finish_and_await_next(self, name, gang):
        """From the last pod of a running job succeeding to a waiting job's pod being bound."""
        pods = self._kube.list("Pod", f"oarlock.dev/trainingjob={name}")
        assert len(pods) == gang

        async def finish():
            done = {"status": {"phase": "Succeeded"}}
            names = (pod["metadata"]["name"] for pod in pods)
            await asyncio.gather(*(self._api.patch(POD, self._kube.namespace, each, done, "status") for each in names))

        return await self._seconds_until_bound(1, finish)

    def cpu_seconds(self):
        daemons = (
            each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(str(self._folder))
        )
        processes = {each.name(): each for each in daemons} | {"client": psutil.Process()}
        if self.operator:
            processes["operator"] = psutil.Process(self.operator.process.pid)
        return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}

    def writes(self):
        """All that the API server has been asked to write, but for leases, once the writes that trail have ended."""
        before, now = -1, self._writes_so_far()
        while now != before:
            time.sleep(1.2)  # the Job controller batches for a second
            before, now = now, self._writes_so_far()
        return now

    def _writes_so_far(self):
        counts = re.findall(r"^apiserver_request_total\{(.*)\} (\S+)$", self._kube.http.get("/metrics").text, re.M)
        is_write = re.compile('verb="(POST|PUT|PATCH|APPLY)"').search
        return sum(float(count) for labels, count in counts if is_write(labels) and '"leases"' not in labels)

    async def _seconds_until_bound(self, count, action):
        path = self._kube.path("Pod")
        version = self._kube.request("GET", path, params={"limit": 1})["metadata"]["resourceVersion"]
        url, acting = self._kube.connection.server + path, None
        async with asyncio.timeout(1800), self._kube.connection.session() as session:
            while True:  # the server drops a watch that falls behind
                query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": version}
                async with session.get(url, params=query, headers=_METADATA_ONLY, timeout=_NO_TIMEOUT) as watch:
                    if acting is None:
                        started, acting = time.monotonic(), asyncio.create_task(action())
                    async for line in watch.content:
                        event = orjson.loads(line)
                        assert event["type"] != "ERROR", event
                        version = event["object"]["metadata"]["resourceVersion"]
                        count -= event["type"] == "ADDED"
                        if not count:
                            seconds = time.monotonic() - started
                            await acting
                            return seconds


def _as_indexed_job(manifest):
    template, size = manifest["spec"]["template"], manifest["spec"]["workers"]["min"]
    template["spec"]["restartPolicy"] = "Never"
    spec = {"completionMode": "Indexed", "completions": size, "parallelism": size, "template": template}
    return {"metadata": manifest["metadata"], "spec": spec}


def _flags(contender, folder, kubeconfig):
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig), "qps": _RATE, "burst": _RATE},
        "leaderElection": {"leaderElect": False},
        "percentageOfNodesToScore": 1 if contender == "indexed-job-least-scoring" else 0,
    }
    (folder / "scheduler.json").write_text(json.dumps(configuration))
    return localcluster.Flags(
        controller_manager=[f"--kube-api-qps={_RATE}", f"--kube-api-burst={_RATE}", "--concurrent-job-syncs=32"],
        scheduler=[f"--config={folder / 'scheduler.json'}"],
    )


@contextlib.asynccontextmanager
async def rig(contender, nodes):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = _flags(contender, folder, folder / "cluster" / "kubeconfig")
        cluster = localcluster.start(f"bench-{os.getpid()}", folder=folder / "cluster", nodes=0, flags=flags)
        kube = Kube(stack.enter_context(cluster).kubeconfig)
        operator = None
        if contender == "oarlock":
            operator = Operator(kube, install_without_pods(kube), folder).start()
            stack.callback(operator.kill)
        async with Api(kube.connection) as api:
            bench = Rig(kube.new_namespace(), api, operator, folder)
            await bench.create_all(NODE, (node_manifest(f"node-{index}") for index in range(nodes)))
            yield bench
