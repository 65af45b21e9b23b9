"""A real Prometheus in the cluster's network, with the chart's PodMonitors and alerts."""

import json
import re
import subprocess
import time

import pytest

from oarlock.localcluster.programs import from_conda_forge
from tools.generate import render_chart

SCRAPE_SECONDS = 4
_ADDRESS = "127.0.0.1:9090"


class Prometheus:
    def __init__(self, cluster):
        self._cluster = cluster
        self._started = time.time()

    def api(self, path, **parameters):
        fields = [word for name, value in parameters.items() for word in ("--data-urlencode", f"{name}={value}")]
        command = ["curl", "--silent", "--show-error", "--noproxy", "*", "--get", *fields, f"{_ADDRESS}/api/v1/{path}"]
        reply = json.loads(subprocess.run(self._cluster.inside(command), check=True, capture_output=True).stdout)
        if reply["status"] != "success":
            raise ValueError(f"{parameters}: {reply['error']}")
        return reply["data"]

    def ever_has_numbers(self, query):
        span = {"start": self._started, "end": time.time(), "step": SCRAPE_SECONDS}
        series = self.api("query_range", query=query, **span)["result"]
        return any(value != "NaN" for each in series for _, value in each["values"])


@pytest.fixture(scope="session")
def prometheus(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    manifests = render_chart("--set=monitoring.podMonitors=true,monitoring.alerts=true")
    (rules,) = (each["spec"] for each in manifests if each["kind"] == "PrometheusRule")
    jobs = [_scrape_job(each, cluster) for each in manifests if each["kind"] == "PodMonitor"]
    intervals = {"scrape_interval": f"{SCRAPE_SECONDS}s", "evaluation_interval": f"{SCRAPE_SECONDS}s"}
    (folder / "rules.json").write_text(json.dumps(rules))
    (folder / "config.json").write_text(
        json.dumps({"global": intervals, "rule_files": ["rules.json"], "scrape_configs": jobs})
    )
    program = from_conda_forge("prometheus", ["prometheus==2.34.0"]) / "bin/prometheus"
    command = [program, "--config.file=config.json", f"--web.listen-address={_ADDRESS}", "--log.level=warn"]
    with subprocess.Popen(cluster.inside(command), cwd=folder) as process:
        yield Prometheus(cluster)
        process.kill()


def _scrape_job(monitor, cluster):
    """What the Prometheus Operator makes of a PodMonitor."""
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    labels = ",".join(f"{key}={value}" for key, value in spec["selector"]["matchLabels"].items())
    discovery = {
        "role": "pod",
        "kubeconfig_file": str(cluster.state.folder / "pki/admin.kubeconfig"),
        "namespaces": {
            "names": [] if spec.get("namespaceSelector", {}).get("any") else [monitor["metadata"]["namespace"]]
        },
        "selectors": [{"role": "pod", "label": labels}],
    }
    relabelings = [
        {"action": "keep", "sourceLabels": ["__meta_kubernetes_pod_container_port_name"], "regex": endpoint["port"]},
        {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
        {"sourceLabels": ["__meta_kubernetes_pod_name"], "targetLabel": "pod"},
        *endpoint.get("relabelings", ()),
    ]
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in each.items()} for each in relabelings
        ],
    }
