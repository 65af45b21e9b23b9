"""Which pod is calling. The API server vouches for its token, which is bound to the pod and to the coordinator."""

from oarlock.controllers.pod import Pod
from oarlock.controllers.runtime import Context
from oarlock.coordinator.server import RefusedError
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import TOKEN_REVIEW
from oarlock_workers.agent.protocol import TOKEN_AUDIENCE

_EXTRA = "authentication.kubernetes.io/pod-"


async def identify(context: Context, token: str) -> Pod:
    try:
        review = await context.api.create(TOKEN_REVIEW, {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}})
    except ApiError as error:
        raise RefusedError("the token could not be checked") from error
    status = review.get("status", {})
    user = status.get("user", {})
    account, extra = user.get("username", "").split(":"), user.get("extra", {})
    valid = status.get("authenticated") and TOKEN_AUDIENCE in status.get("audiences", ())
    if not valid or account[:2] != ["system", "serviceaccount"] or f"{_EXTRA}uid" not in extra:
        raise RefusedError("the token is not a worker's")
    pod = context.pods.cache.get(account[2], extra[f"{_EXTRA}name"][0])
    if pod is None or [pod.uid] != extra[f"{_EXTRA}uid"]:
        raise RefusedError("this pod is not known")
    return pod
