"""Real vLLM, on the demo's deployment of one prefill and one decode engine."""

import re
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from e2e.disruptions import Deployment, Traffic, requests_for
from oarlock import localcluster
from oarlock.demo.first_act import ADAPTER, DEPLOYMENT
from oarlock_workers.engine.protocol import VLLM_PORT
from tests.engine.contract import CLAUSES, Pair
from tests.support.waiting import eventually


@contextmanager
def vllm_of(demo, pool):
    """vLLM itself, which listens only on its pod's loopback."""
    pod, cluster = demo.pods(pool)[0]["metadata"]["name"], demo.stage.cluster
    command = [localcluster.kubectl(), f"--kubeconfig={cluster.kubeconfig}", f"--namespace={demo.kube.namespace}"]
    command += ["port-forward", "--address=127.0.0.1", pod, f":{VLLM_PORT}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cluster.env, text=True) as forward:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
            with httpx.Client(base_url=f"http://{address}", timeout=120, trust_env=False) as client:
                yield client
        finally:
            forward.kill()


@pytest.mark.parametrize("clause", CLAUSES, ids=lambda clause: clause.__name__)
def test_real_vllm_keeps_the_contract(demo, clause):
    reply = demo.http.post("/completions", json={"model": ADAPTER, "prompt": "a", "max_tokens": 1}).raise_for_status()
    with ExitStack() as stack:
        prefill, decode = (stack.enter_context(vllm_of(demo, pool)) for pool in ("prefill", "decode"))
        clause(Pair(prefill, decode, DEPLOYMENT, f"/oarlock/adapters/{reply.headers['X-Oarlock-Revision']}"))


def test_an_engine_can_be_reached_only_through_a_router(demo):
    address = demo.pods("decode")[0]["status"]["podIP"]

    def status(port):
        curl = [
            "curl",
            "--silent",
            "--noproxy",
            "*",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
            "-d",
            "{}",
        ]
        command = demo.stage.cluster.inside([*curl, f"http://{address}:{port}/v1/completions"])
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert (status(8000), status(VLLM_PORT)) == ("401", "000")


@pytest.mark.timeout(1500)
def test_no_answer_fails_or_changes_through_a_router_restart_an_engine_kill_and_a_rollout(demo):
    deployment = Deployment(demo.stage, demo.kube, DEPLOYMENT)
    traffic = Traffic(demo.http, requests_for(DEPLOYMENT, ADAPTER, tokens=16))
    old = deployment.pods("prefill") + deployment.pods("decode")
    with traffic.running():
        deployment.restart_routers()
        traffic.wait_until_in_mid_stream()
        deployment.kill_engine(deployment.pods("decode")[0])
        eventually(lambda: demo.metric("decode", "oarlock_engine_adapter_loads_total") >= 2, "the adapter is back")
        deployment.change(stuckAfterSeconds=180)
    assert traffic.faults == []
    assert min(traffic.answered.values()) >= 3
    assert not {*deployment.pods("prefill"), *deployment.pods("decode")} & set(old)
