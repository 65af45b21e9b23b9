"""The chart's Grafana dashboards, built with Grafana's Foundation SDK."""

import json
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import StackingMode
from grafana_foundation_sdk.models.dashboard import DataSourceRef, VariableRefresh

_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_JOB = 'namespace=~"$namespace", training_job=~"$training_job"'
_SERVING = 'namespace=~"$namespace", serving_deployment=~"$serving_deployment"'


class Panel(NamedTuple):
    title: str
    unit: str
    queries: dict[str, str]  # by legend
    stacked: bool = False


def _rate(metric, by="", where=_SERVING):
    return f"sum by ({by}) (rate({metric}{{{where}}}[$__rate_interval]))"


def _quantile(share, histogram, by="", where=_SERVING):
    return f"histogram_quantile({share}, {_rate(f'{histogram}_bucket', f'le, {by}' if by else 'le', where)})"


def _against_slo(histogram, objective):
    quantiles = {"p50": _quantile(0.5, histogram), "p99": _quantile(0.99, histogram)}
    return quantiles | {"SLO": f'min(oarlock_serving_slo_seconds{{{_SERVING}, objective="{objective}"}})'}


def _of_job(metric):
    return {"{{namespace}}/{{training_job}}": f"max by (namespace, training_job) (oarlock_training_{metric}{{{_JOB}}})"}


_CLUSTER = [
    Panel("GPUs", "none", {"{{use}}": "max by (use) (oarlock_gpus)"}, stacked=True),
    Panel("Share of GPUs in use", "percentunit", {"in use": 'sum(oarlock_gpus{use!="free"}) / sum(oarlock_gpus)'}),
    Panel(
        "Queues against their quota",
        "none",
        {
            "{{queue}}": "max by (queue) (oarlock_queue_gpus)",
            "{{queue}} quota": "max by (queue) (oarlock_queue_quota_gpus)",
        },
    ),
    Panel("Waiting gangs", "none", {"waiting": "max(oarlock_scheduler_waiting_gangs)"}),
    Panel("Training jobs", "none", {"{{state}}": "max by (state) (oarlock_training_jobs)"}, stacked=True),
    Panel(
        "Scheduler's actions",
        "ops",
        {
            "pods placed ({{path}})": _rate("oarlock_scheduler_pods_placed_total", "path", ""),
            "{{action}}": _rate("oarlock_scheduler_preemptions_total", "action", ""),
            "rollbacks": _rate("oarlock_scheduler_rollbacks_total", "", ""),
        },
    ),
    Panel(
        "Operator's latency, p99",
        "s",
        {
            "scheduling cycle": _quantile(0.99, "oarlock_scheduler_cycle_duration_seconds", "", ""),
            "reconcile of {{kind}}": _quantile(0.99, "oarlock_reconcile_duration_seconds", "kind", ""),
        },
    ),
    Panel(
        "Requests to the API server",
        "reqps",
        {"{{method}} {{code}}": _rate("oarlock_api_requests_total", "method, code", "")},
    ),
]
_TRAINING = [
    Panel("Loss", "none", _of_job("loss")),
    Panel("Goodput", "percentunit", _of_job("goodput_ratio")),
    Panel("Step", "none", _of_job("step")),
    Panel("Samples a second", "none", _of_job("samples_per_second")),
    Panel("Workers", "none", _of_job("workers")),
    Panel(
        "Restarts by cause", "none", {"{{cause}}": f"sum by (cause) (oarlock_training_restarts_total{{{_JOB}}})"}, True
    ),
    Panel("Jobs held up by a slow worker", "none", _of_job("slow_workers")),
]
_SERVING_PANELS = [
    Panel("Time to first token", "s", _against_slo("oarlock_router_first_chunk_seconds", "time_to_first_token")),
    Panel("Time per output token", "s", _against_slo("oarlock_router_token_seconds", "time_per_output_token")),
    Panel("Requests by status", "reqps", {"{{code}}": _rate("oarlock_router_requests_total", "code")}, stacked=True),
    Panel(
        "Tokens a second",
        "none",
        {
            "offered prompt": _rate("oarlock_router_offered_prompt_tokens_sum"),
            "output": _rate("oarlock_router_output_tokens_total"),
        },
    ),
    Panel(
        "Pools",
        "none",
        {"{{pool}} {{state}}": f'sum by (pool, state) (oarlock_serving_replicas{{{_SERVING}, state!="updated"}})'},
    ),
    Panel(
        "Autoscaler's decisions",
        "none",
        {"{{reason}}": f"sum by (reason) (oarlock_serving_autoscaler_decision{{{_SERVING}}})"},
        stacked=True,
    ),
    Panel(
        "Prefix cache hits",
        "percentunit",
        {"{{pool}}": " / ".join(_rate(f"vllm:prefix_cache_{each}_total", "pool") for each in ("hits", "queries"))},
    ),
    Panel("KV cache in use", "percentunit", {"{{pool}}": f"avg by (pool) (vllm:kv_cache_usage_perc{{{_SERVING}}})"}),
    Panel(
        "Requests in the routers",
        "none",
        {state: f"sum(oarlock_router_requests_{state}{{{_SERVING}}})" for state in ("in_flight", "queued")},
    ),
    Panel("Where prompts are computed", "reqps", {"{{place}}": _rate("oarlock_router_prefills_total", "place")}, True),
]
_ADAPTERS = [
    Panel(
        "Requests by revision",
        "reqps",
        {
            "{{adapter}}@{{revision}} {{outcome}}": _rate(
                "oarlock_router_revision_requests_total", "adapter, revision, outcome"
            )
        },
    ),
    Panel(
        "Time to first token by revision, p90",
        "s",
        {
            "{{adapter}}@{{revision}}": _quantile(
                0.9, "oarlock_router_revision_first_chunk_seconds", "adapter, revision"
            )
        },
    ),
    Panel("Cold loads", "ops", {"{{outcome}}": _rate("oarlock_engine_adapter_loads_total", "outcome")}),
    Panel("Reads of the catalog", "ops", {"{{outcome}}": _rate("oarlock_router_adapter_lookups_total", "outcome")}),
    Panel(
        "Revisions rolled back", "none", {"rolled back": f"sum(oarlock_router_adapter_rejections_total{{{_SERVING}}})"}
    ),
    Panel("Adapters on disk", "bytes", {"{{pod}}": f"max by (pod) (oarlock_engine_adapter_disk_bytes{{{_SERVING}}})"}),
]


def dashboards():
    """Yields each dashboard's file name and JSON."""
    serving = ("oarlock_serving_ready", "serving_deployment")
    for name, title, panels, scope in (
        ("cluster", "Cluster and queues", _CLUSTER, None),
        ("training", "Training", _TRAINING, ("oarlock_training_workers", "training_job")),
        ("serving", "Serving", _SERVING_PANELS, serving),
        ("adapters", "Adapters", _ADAPTERS, serving),
    ):
        board = dashboard.Dashboard(f"Oarlock: {title}").uid(f"oarlock-{name}").tags(["oarlock"])
        board.refresh("30s").time("now-3h", "now").with_variable(
            dashboard.DatasourceVariable("datasource").type("prometheus")
        )
        if scope:
            metric, label = scope
            board.with_variable(_variable("namespace", metric))
            board.with_variable(_variable(label, f'{metric}{{namespace=~"$namespace"}}'))
        for panel in panels:
            board.with_panel(_panel(panel))
        built = json.loads(JSONEncoder().encode(board.build()))
        yield f"oarlock-{name}.json", json.dumps(built, sort_keys=True) + "\n"


def _variable(label, series):
    variable = dashboard.QueryVariable(label).datasource(_SOURCE).query(f"label_values({series}, {label})")
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED).multi(True).include_all(True).all_value(".*")


def _panel(panel):
    built = timeseries.Panel().title(panel.title).datasource(_SOURCE).unit(panel.unit).min(0).span(12).height(8)
    built.legend(common.VizLegendOptions().show_legend(True))
    if panel.stacked:
        built.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(40)
    for reference, (legend, query) in zip("ABCDEF", panel.queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().ref_id(reference).expr(query).legend_format(legend))
    return built
