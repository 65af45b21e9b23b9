"""Why a pod whose containers the kubelet restarts in place is not working, in words that stay put between restarts."""

from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.pods import Pods


async def cause_of(pods: Pods, pod: Pod) -> Problem | None:
    """A container that failed is taken to be failing still until its pod is ready, also while it starts again."""
    for container in pod.containers:
        ended = container.exit or container.previous_exit
        if ended and ended.code:
            last_line = ended.message.strip().rpartition("\n")[2].removeprefix("Error: ")
            why = "it ran out of memory" if ended.reason == "OOMKilled" else last_line or ended.reason
            where = f"container {container.name} of pod {pod.name}"
            return Problem("ContainerFailed", f"{where} exited with {ended.code}: {why}")
    problem = await pods.diagnose(pod)
    # Probes fail while a pod starts, and for a moment the API server may not know that the pod is on its node.
    if problem and (problem.reason == "Unhealthy" or "no relationship found" in problem.message):
        return None
    if problem and problem.reason in ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName"):
        return Problem("ImageUnavailable", problem.message)
    return problem
