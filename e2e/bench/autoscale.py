"""`make bench-autoscale`: real vLLM's start-up with a cold and a warm node, and the simulator's error against it.

The engine model is fitted to a short profile, as users' are. Then the same requests go to vLLM and to the simulator.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from oarlock import localcluster
from oarlock.demo.first_act import MODEL
from oarlock.demo.second_act import start_up_of
from oarlock.demo.stage import Stage
from oarlock.simulator.serving.fleet import Scenario
from oarlock.simulator.serving.scenarios import fixed
from oarlock.simulator.serving.timing import DecodeTime, PrefillTime, fit
from oarlock.simulator.serving.workload import Workload
from tests.support.kube import Kube
from tests.support.waiting import eventually

NAME, KIND = "smol", "ServingDeployment"
RANDOM = np.random.default_rng(0)
PATIENCE = 300


def token_times(http, prompt, output):
    """Seconds from the request to each token. Prompts are random, so no prefix is cached."""
    request = {"model": NAME, "prompt": prompt, "max_tokens": int(output), "ignore_eos": True, "stream": True}
    began = time.monotonic()
    with http.stream("POST", "/completions", json=request | {"temperature": 0}) as reply:
        return [
            time.monotonic() - began for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")
        ]


def prompt_of(tokens):
    return RANDOM.integers(1000, 40_000, tokens).tolist()


def profile(http, threads):
    prefills = [PrefillTime(n, 1, token_times(http, prompt_of(n), 1)[0]) for n in (16, 32, 64, 128, 256, 512)]
    decodes = []
    for batch, context in ((1, 16), (1, 256), (2, 16), (3, 16), (4, 16), (4, 128), (8, 16)):
        answers = threads.map(token_times, [http] * batch, [prompt_of(context) for _ in range(batch)], [16] * batch)
        last = max(answers, key=lambda times: times[0])
        decodes.append(DecodeTime(batch, batch * (context + 8), statistics.median(np.diff(last))))
    return fit("cpu", 1, 10_000, prefills, decodes)


def model_error(http, seconds):
    with ThreadPoolExecutor(32) as threads:
        timing, prefill_error, decode_error = profile(http, threads)
        count = max(round(seconds * 0.25 / timing.prefill_seconds(80)), 5)  # Prompts take a quarter of the time.
        arrivals = np.sort(RANDOM.uniform(0, seconds, count))
        workload = Workload(arrivals, RANDOM.integers(20, 140, count), RANDOM.integers(10, 40, count), seconds)
        began, answers = time.monotonic(), []
        for arrival, prompt, output in zip(arrivals, workload.prompts, workload.outputs, strict=True):
            time.sleep(max(began + arrival - time.monotonic(), 0))
            answers.append(threads.submit(token_times, http, prompt_of(prompt), output))
    times = [answer.result() for answer in answers]
    simulated = fixed(Scenario(workload, timing, 1, 1, 0, {}), {"decode": 1})
    figures = {"requests": count, "prefill_fit_error": prefill_error, "decode_fit_error": decode_error}
    for name, model, real in (
        ("ttft", simulated.first_token, np.array([each[0] for each in times])),
        ("tpot", simulated.per_token, np.array([each[-1] - each[0] for each in times]) / (workload.outputs - 1)),
    ):
        figures |= {f"{name}_mean_real_s": real.mean(), f"{name}_mean_simulated_s": model.mean()}
        figures |= {f"{name}_p90_real_s": np.quantile(real, 0.9), f"{name}_p90_simulated_s": np.quantile(model, 0.9)}
        figures[f"{name}_error_per_request"] = np.abs(model / real - 1).mean()
    return {name: round(float(value), 3) for name, value in figures.items()}


def ready_engine(kube, other_than=()):
    def check():
        for pod in kube.list("Pod", "app.kubernetes.io/component=engine"):
            conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
            if conditions.get("Ready") == "True" and pod["metadata"]["name"] not in other_than:
                return pod
        return None

    return eventually(check, "an engine is ready", PATIENCE, interval=0.5)


def breakdown(label, pod):
    parts = start_up_of(pod, since=pod["metadata"]["creationTimestamp"])
    print(
        f"{label:<28}{pod['spec']['nodeName']:<8}" + "".join(f"{v:>6.0f} s {k}" for k, v in parts.items()), flush=True
    )
    return {"weights_s": parts["weights"], "vllm_s": parts["vLLM"], "total_s": sum(parts.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of requests to compare the simulator on")
    seconds, figures = parser.parse_args().seconds, {}
    with localcluster.start(f"bench-{os.getpid()}", nodes=2, gpus=1) as cluster:
        cluster.add_model(MODEL)
        cluster.install_chart()
        kube = Kube(cluster.kubeconfig).new_namespace()
        stage = Stage(cluster, kube.namespace, lambda _: None)
        model = {"uri": f"hf://{MODEL}", "name": NAME, "cache": {"hostPath": "/var/lib/oarlock-models"}}
        spec = {"model": model, "decode": {"replicas": {"min": 0, "max": 1}}, "router": {"replicas": 1}}
        kube.create({"kind": KIND, "metadata": {"name": NAME}, "spec": spec})
        stage.wait_for({f"servingdeployment/{NAME}": "Ready"})
        with stage.endpoint(NAME) as http:
            figures["first_token_from_zero_s"] = round(token_times(http, prompt_of(64), 16)[0], 1)
            first = ready_engine(kube)
            figures["cold"] = breakdown("A cold node, from zero", first)
            figures["engine_model"] = model_error(http, seconds)
            print(*(f"{name:<28}{value:g}" for name, value in figures["engine_model"].items()), sep="\n")
            print(kube.condition(KIND, NAME, "Autoscaled")["message"], flush=True)
        kube.patch(KIND, NAME, {"spec": {"decode": {"replicas": {"min": 1, "max": 2}}}})
        eventually(lambda: len(kube.get(KIND, NAME)["status"]["warmNodes"]["nodes"]) == 2, "a prefetch", PATIENCE, 0.5)
        kube.patch(KIND, NAME, {"spec": {"decode": {"replicas": {"min": 2}}}})
        figures["prefetched"] = breakdown("A prefetched node", ready_engine(kube, [first["metadata"]["name"]]))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
