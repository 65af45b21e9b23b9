"""The operator's configuration. The chart writes it, as JSON, into one environment variable."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from oarlock.api.base import Model
from oarlock.autoscaler.model import INTERVAL
from oarlock.kube.client import WATCH_SECONDS

SETTINGS_VARIABLE = "OARLOCK_SETTINGS"

Seconds = Annotated[float, Field(ge=0)]


class Images(Model):
    operator: str
    training: str
    vllm: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"


class SchedulerSettings(Model):
    model_config = ConfigDict(extra="forbid")

    bind_deadline_seconds: Seconds = 120
    minimum_run_seconds: Seconds = 300
    resize_cooldown_seconds: Seconds = 60


class Settings(Model):
    model_config = ConfigDict(extra="forbid")

    namespace: str  # the operator's own
    watched_namespaces: frozenset[str] = frozenset()  # none means all
    prometheus_namespace: str = ""  # from which engines may be scraped
    images: Images
    coordinator_host: str  # the operator's Service, as workers reach it
    coordinator_port: int = 7400
    listen_address: str = "0.0.0.0"
    metrics_port: int = 8080
    lease_seconds: Annotated[int, Field(ge=2)] = 10
    watch_seconds: Annotated[int, Field(ge=1)] = WATCH_SECONDS
    autoscaler_interval_seconds: Annotated[float, Field(gt=0)] = INTERVAL
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    scheduler: SchedulerSettings = SchedulerSettings()
