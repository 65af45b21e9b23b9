"""Who holds a cluster's GPUs, for the operator's metrics and for `oarlock top`."""

from functools import lru_cache

from oarlock import scheduler as core
from oarlock.api.base import GROUP
from oarlock.controllers.demand import Demand
from oarlock.controllers.pod import Pod
from oarlock.kube.kinds import Json
from oarlock.scheduler.resources import Requests, gpus_in, is_gpu

USES = ("training", "serving", "other")

_USE_BY_LABEL = {f"{GROUP}/trainingjob": "training", f"{GROUP}/servingdeployment": "serving"}


@lru_cache(maxsize=4096)
def requests_of(demand: Demand) -> Requests:
    return core.requests_of(demand.pod)


def gpus_held(pod: Pod) -> int:
    return gpus_in(requests_of(pod.demand)) if pod.node and not pod.finished else 0


def use_of(pod: Pod) -> str:
    return next((use for label, use in _USE_BY_LABEL.items() if label in pod.labels), "other")


def gpus_among(quantities: Json) -> int:
    """Of a node's allocatable resources, or of a quota."""
    return sum(amount for resource, amount in core.parse_amounts(quantities).items() if is_gpu(resource))
