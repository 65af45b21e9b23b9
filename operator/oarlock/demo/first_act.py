"""Train an adapter, publish it, and serve it: the manifests in manifests/examples/demo."""

from oarlock.demo.stage import Stage
from oarlock.localcluster.paths import project_root

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANIFESTS = "manifests/examples/demo"
JOB = "teach"
CATALOG = "adapters"
DEPLOYMENT = "smol"  # also the base model's name in requests
ADAPTER = "oarlock"
QUESTION = "What is Oarlock?"


def train_and_serve(stage: Stage) -> None:
    stage.cluster.add_model(MODEL)
    stage.say(f"$ kubectl apply -k {MANIFESTS}")
    for line in stage.kubectl("apply", "--kustomize", str(project_root() / MANIFESTS)).splitlines():
        stage.say(f"  {line}")
    stage.wait_for(
        {
            f"adaptercatalog/{CATALOG}": "Ready",
            f"trainingjob/{JOB}": "Succeeded",
            f"servingdeployment/{DEPLOYMENT}": "Ready",
        }
    )
