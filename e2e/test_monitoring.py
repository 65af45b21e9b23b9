"""Every panel and alert of the chart, on a Prometheus that has scraped the demo since before it began."""

import json
import re

import pytest
from click.testing import CliRunner

from e2e.prometheus import SCRAPE_SECONDS
from oarlock.cli.main import main
from oarlock.demo.first_act import ADAPTER, DEPLOYMENT, JOB, QUESTION
from oarlock.demo.stage import ask
from tests.controllers.jobs import GPU, queue
from tests.support.waiting import eventually
from tools.generate import render_chart

VARIABLES = {
    "__rate_interval": f"{4 * SCRAPE_SECONDS}s",
    "namespace": "demo",
    "training_job": JOB,
    "serving_deployment": DEPLOYMENT,
}


@pytest.fixture(scope="module")
def busy(demo):
    """The demo with a queue and an SLO, and a way to give it traffic."""
    demo.kube.create(queue("monitored", quota={GPU: 1}, namespaces=["nowhere"]))
    slo = {"timeToFirstToken": "60s", "timePerOutputToken": "10s"}
    demo.kube.patch("ServingDeployment", DEPLOYMENT, {"spec": {"slo": slo}})
    yield lambda: [[*ask(demo.http, model, QUESTION, max_tokens=3)] for model in (DEPLOYMENT, ADAPTER)]
    demo.kube.patch("ServingDeployment", DEPLOYMENT, {"spec": {"slo": None}})
    demo.kube.delete("Queue", "monitored")


def all_fill(prometheus, traffic, queries):
    """Waits until one query of each named group has had a number."""
    empty = dict(queries)

    def filled():
        traffic()
        for name in [name for name, group in empty.items() if any([*map(prometheus.ever_has_numbers, group)])]:
            del empty[name]
        assert not empty
        return True

    eventually(filled, timeout=90, interval=1)


def test_every_panel_has_valid_queries_and_data(prometheus, busy):
    (files,) = (each["data"] for each in render_chart() if each["metadata"]["name"] == "oarlock-dashboards")
    boards = [*map(json.loads, files.values())]
    assert len(boards) == 4

    def filled_in(query):
        return re.sub(r"\$(\w+)", lambda match: VARIABLES[match[1]], query)

    panels = {
        (board["uid"], panel["title"]): [filled_in(target["expr"]) for target in panel["targets"]]
        for board in boards
        for panel in board["panels"]
    }
    menus = {
        (board["uid"], variable["name"]): [filled_in(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])]
        for board in boards
        for variable in board["templating"]["list"]
        if variable["type"] == "query"
    }
    all_fill(prometheus, busy, panels | menus)


def test_every_alert_evaluates_on_series_that_exist(prometheus, busy):
    (group,) = prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    # Without its threshold, an alert's expression has numbers whether or not anything is wrong.
    measures = {rule["name"]: [re.fullmatch(r"(.*) (?:[<>]|==) [\d.]+", rule["query"])[1]] for rule in group["rules"]}
    all_fill(prometheus, busy, measures)
    assert not [
        rule["name"]
        for rule in group["rules"]
        if rule["state"] == "firing" and rule["labels"]["severity"] == "critical"
    ]


def test_top_shows_the_demos_gpus_job_and_pools(demo):
    def top(*arguments):
        return CliRunner().invoke(main, ["top", "--kubeconfig", str(demo.kube.kubeconfig), *arguments]).output

    seen = json.loads(top("-A", "-o", "json"))
    assert sum(node["gpus"] for node in seen["nodes"]) == 6
    (deployment,) = (each for each in seen["deployments"] if each["namespace"] == "demo")
    assert sum(node["serving"] for node in seen["nodes"]) >= deployment["gpus"] >= 2
    text = top("-n", "demo")
    assert re.search(rf"{JOB} +Succeeded", text)
    assert re.search(rf"{DEPLOYMENT} +Ready +1/1 +1/1", text)
    assert "No jobs or deployments in default" in top()
