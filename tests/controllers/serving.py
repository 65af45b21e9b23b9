"""A ServingDeployment on a control plane with no kubelets: the test says what its pods do."""

from oarlock.kube.client import ApiError
from tests.controllers.jobs import is_terminating, let_terminating_pods_go
from tests.support.waiting import eventually

KIND, NAME = "ServingDeployment", "smol"
COMMIT = "c" * 40
MODEL = f"hf://example/tiny@{COMMIT}"


def name_of(pod):
    return pod["metadata"]["name"]


def label(pod, name):
    return pod["metadata"]["labels"][f"oarlock.dev/{name}"]


def container(pod, name):
    return next(
        each for each in pod["spec"]["containers"] + pod["spec"].get("initContainers", []) if each["name"] == name
    )


def exited(name, code, message, **more):
    state = {"terminated": {"exitCode": code, "reason": "Error", "message": message}}
    return {"name": name, "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state} | more


class Serving:
    def __init__(self, kube, **spec):
        self.kube = kube
        kube.create({"kind": KIND, "metadata": {"name": NAME}, "spec": {"model": {"uri": MODEL}} | spec})

    def change(self, **spec):
        self.kube.patch(KIND, NAME, {"spec": spec})

    @property
    def status(self):
        return self.kube.get(KIND, NAME).get("status", {})

    def wait_for(self, condition, status, reason):
        return self.kube.wait_for(KIND, NAME, condition, status, reason)["message"]

    def pods(self, selector="oarlock.dev/vllm"):
        return sorted((pod for pod in self.kube.list("Pod", selector) if not is_terminating(pod)), key=name_of)

    def bound(self, count, selector="oarlock.dev/vllm"):
        """Waits until exactly so many pods are staying and bound."""

        def check():
            pods = [pod for pod in self.pods(selector) if "nodeName" in pod["spec"]]
            assert len(pods) == count, [name_of(pod) for pod in pods]
            return pods

        return eventually(check)

    def make_ready(self, *pods):
        for pod in pods:
            try:
                self.kube.set_pod_status(
                    name_of(pod), phase="Running", conditions=[{"type": "Ready", "status": "True"}]
                )
            except ApiError as error:
                assert error.status == 404

    def run_to_completion(self, watch=lambda: None):
        """Plays healthy kubelets until the current spec is rolled out. Returns the engines' pods."""

        def complete():
            watch()
            pods = self.pods("oarlock.dev/servingdeployment")
            self.make_ready(*(pod for pod in pods if "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending"))
            let_terminating_pods_go(self.kube)
            resource = self.kube.get(KIND, NAME)
            found = {each["type"]: each for each in resource.get("status", {}).get("conditions", ())}.get("Progressing")
            assert found and found["reason"] == "Complete", found
            return found["observedGeneration"] == resource["metadata"]["generation"]

        eventually(complete)
        return self.pods()
