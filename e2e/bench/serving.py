"""`make bench-serving`: failed and wrong answers from real vLLM while a deployment is disturbed, and outside clients.

It runs on a local cluster, with one prefill and two decode engines at first. Clients never retry.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from e2e.disruptions import Deployment, Traffic, requests_for
from oarlock import localcluster
from oarlock.demo.first_act import MODEL
from oarlock.demo.stage import Stage
from oarlock.localcluster import environment, hub
from tests.support.kube import Kube

NAME = "smol"
CLIENT_REQUESTS = 8
DISRUPTIONS = {
    "scale-down": lambda deployment: deployment.change(decode={"replicas": {"min": 1}}),
    "router-restart": Deployment.restart_routers,
    "engine-kill": lambda deployment: deployment.kill_engine(deployment.pods("decode")[0]),
    "stuck-engine": lambda deployment: deployment.freeze_engine_core(deployment.pods("decode")[0]),
    "node-drain": lambda deployment: deployment.drain_node_of(deployment.pods("decode")[0]),
    "rollout": lambda deployment: deployment.change(args=["--seed=1"]),
}


def vllm_bench(url, key, tokenizer, result):
    command = [environment.folder() / "bin/vllm", "bench", "serve", f"--base-url={url}", f"--model={NAME}"]
    command += ["--backend=openai-chat", "--endpoint=/v1/chat/completions", f"--tokenizer={tokenizer}"]
    command += ["--random-input-len=64", "--random-output-len=8", f"--num-prompts={CLIENT_REQUESTS}"]
    return [*command, "--save-result", f"--result-filename={result}"], lambda report: report["completed"]


def guidellm(url, key, tokenizer, result):
    options = {
        "backend": f"kind=openai_http,target={url},model={NAME},api_key={key}",
        "profile": "kind=concurrent,streams=2",
        "constraint": f"kind=max_requests,count={CLIENT_REQUESTS}",
        "tokenizer": f"kind=huggingface_auto,model={tokenizer}",
        "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=8",
        "output": f"kind=json,path={result}",
    }
    command = [shutil.which("guidellm"), "run", "--disable-progress", *(f"--{k}={v}" for k, v in options.items())]
    return command, lambda report: report["benchmarks"][0]["metrics"]["request_totals"]["successful"]


CLIENTS = {"vllm-bench": vllm_bench, "guidellm": guidellm}


def run_client(client, stage):
    address, key = stage.get(f"service/{NAME}")["spec"]["clusterIP"], stage.api_key(NAME)
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_TARGET_DEVICE": "cpu", "no_proxy": "*"}
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command, completed = client(f"http://{address}", key, hub.download(MODEL), result)
        variables = os.environ | offline | {"OPENAI_API_KEY": key}
        done = subprocess.run(stage.cluster.inside(command), env=variables, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout[-3000:] + done.stderr[-3000:])
        return Counter(answers=CLIENT_REQUESTS, failed=CLIENT_REQUESTS - completed(json.loads(result.read_text())))


def run_disruption(disrupt, deployment, traffic):
    traffic.answered.clear()
    traffic.faults.clear()
    with traffic.running():
        traffic.wait_until_in_mid_stream()
        disrupt(deployment)
    for fault in traffic.faults[:3]:
        print(*fault)
    return Counter(kind for kind, _ in traffic.faults) + Counter(answers=traffic.answered.total())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*DISRUPTIONS, *CLIENTS], default=[*DISRUPTIONS, *CLIENTS])
    parts = parser.parse_args().parts
    if "guidellm" in parts and not shutil.which("guidellm"):
        parser.error("guidellm is not on PATH: install it in an environment of its own, or leave it out of --parts")

    figures = {}
    with localcluster.start(f"bench-{os.getpid()}", nodes=2, gpus=2) as cluster:
        cluster.add_model(MODEL)
        cluster.install_chart()
        kube = Kube(cluster.kubeconfig).new_namespace()
        deployment = Deployment(Stage(cluster, kube.namespace, print), kube, NAME)
        decode = {"replicas": {"min": 2 if "scale-down" in parts else 1}}
        spec = {"model": {"uri": f"hf://{MODEL}", "name": NAME}, "prefill": {}, "decode": decode}
        kube.create({"kind": "ServingDeployment", "metadata": {"name": NAME}, "spec": spec | {"stuckAfterSeconds": 20}})
        deployment.wait_until_complete()
        print(f"{'':<16}{'seconds':>8}{'answers':>9}{'failed':>8}{'wrong':>7}", flush=True)
        with deployment.stage.endpoint(NAME) as http:
            traffic = Traffic(http, requests_for(NAME, NAME, tokens=24))
            for part in parts:
                started = time.monotonic()
                if part in CLIENTS:
                    counts = run_client(CLIENTS[part], deployment.stage)
                else:
                    counts = run_disruption(DISRUPTIONS[part], deployment, traffic)
                row = figures[part] = {name: counts[name] for name in ("answers", "failed", "wrong")}
                seconds = time.monotonic() - started
                print(f"{part:<16}{seconds:>8.0f}{row['answers']:>9}{row['failed']:>8}{row['wrong']:>7}", flush=True)
    print(json.dumps(figures | {"failed_or_wrong": sum(row["failed"] + row["wrong"] for row in figures.values())}))


if __name__ == "__main__":
    main()
