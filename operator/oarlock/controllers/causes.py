"""Why a pod whose containers the kubelet restarts in place is not working, in words that stay put between restarts."""

from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.pods import Pods

# What a kubelet says in the moment before the API server knows that the pod is on its node.
_PASSING = ("no relationship found", "failed to sync secret cache")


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
    if problem and (problem.reason == "Unhealthy" or any(each in problem.message for each in _PASSING)):
        return None
    if problem and problem.reason in ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName"):
        return Problem("ImageUnavailable", problem.message)
    return problem
