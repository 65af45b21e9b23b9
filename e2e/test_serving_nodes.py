"""Real vLLM spread over two nodes, with the model in a cache."""

import json

import pytest

from e2e.disruptions import Deployment
from oarlock.demo.first_act import ADAPTER, CATALOG, DEPLOYMENT, MODEL, QUESTION
from oarlock.demo.stage import ask
from tests.support.waiting import eventually

NAME = "spread"


def manifests():
    mine = {"labelSelector": {"matchLabels": {"oarlock.dev/servingdeployment": NAME, "oarlock.dev/pool": "decode"}}}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [mine | {"topologyKey": "kubernetes.io/hostname"}]}
    pod = {"affinity": {"podAntiAffinity": apart}}
    spec = {
        "model": {"uri": f"hf://{MODEL}", "name": DEPLOYMENT, "cache": {"claimName": NAME}},
        "adapterCatalog": CATALOG,
        "router": {"replicas": 1},
        "decode": {"nodesPerReplica": 2, "template": {"spec": pod}},
    }
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    return [
        {"kind": "PersistentVolumeClaim", "metadata": {"name": NAME}, "spec": claim},
        {"kind": "ServingDeployment", "metadata": {"name": NAME}, "spec": spec},
    ]


@pytest.mark.timeout(1200)
def test_a_pipeline_over_two_nodes_answers_as_one_node_does_and_deleting_it_leaves_nothing(demo):
    kube, deployment = demo.kube, Deployment(demo.stage, demo.kube, NAME)
    try:
        for manifest in manifests():
            kube.create(manifest)
        deployment.wait_until_complete()
        pods = deployment.pods("decode")
        assert len({kube.get("Pod", pod)["spec"]["nodeName"] for pod in pods}) == 2
        links = {demo.stage.kubectl("exec", pod, "-c", "vllm", "--", "readlink", "/oarlock/model") for pod in pods}
        assert len(links) == 1
        with demo.stage.endpoint(NAME) as http:
            for model in (DEPLOYMENT, ADAPTER):
                assert "".join(ask(http, model, QUESTION, 12)) == "".join(ask(demo.http, model, QUESTION, 12))
    finally:
        kube.delete("ServingDeployment", NAME)
        kube.delete("PersistentVolumeClaim", NAME)
    kinds = "pods,services,secrets,deployments,networkpolicies,poddisruptionbudgets,controllerrevisions"
    selector = f"--selector=oarlock.dev/servingdeployment={NAME}"
    eventually(
        lambda: not json.loads(demo.stage.kubectl("get", kinds, selector, "-ojson"))["items"], timeout=180, interval=1
    )
