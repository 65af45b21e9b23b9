"""The chart, the plain manifests, and every manifest that the project shows to users."""

import re
import subprocess

import pytest
import yaml

from oarlock import localcluster
from oarlock.kube.client import ApiError
from tools.generate import CHART, ROOT, render_chart


def kustomized(folder):
    built = subprocess.run([localcluster.kubectl(), "kustomize", folder], check=True, capture_output=True).stdout
    # PyYAML takes 1e-10 for a string.
    return [*yaml.load_all(re.sub(rb"(?m): (\d)(e-\d+)$", rb": \1.0\2", built), yaml.CSafeLoader)]


def by_name(manifests):
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


def differences(wanted, live, path=""):
    """What a GitOps tool would see as out of sync: fields that the API server dropped or rewrote."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        return [each for key in wanted for each in differences(wanted[key], live.get(key), f"{path}.{key}")]
    if isinstance(wanted, list) and isinstance(live, list) and len(wanted) == len(live):
        return [each for pair in zip(wanted, live, strict=True) for each in differences(*pair, f"{path}[]")]
    return [] if wanted == live else [path]


def shown_manifests():
    """From the examples and the docs, where a lone `spec:` adds to the manifest before it, or to a plain deployment."""
    for path in sorted((ROOT / "manifests/examples").iterdir()):
        for manifest in kustomized(path) if path.is_dir() else yaml.safe_load_all(path.read_text()):
            yield path.name, manifest
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        whole = {"kind": "ServingDeployment", "metadata": {"name": "a"}, "spec": {"model": {"uri": "hf://org/model"}}}
        for block in re.findall(r"^```yaml\n(.*?)^```", path.read_text(), re.M | re.S):
            for manifest in yaml.safe_load_all(block):
                if "kind" in manifest:
                    yield path.name, (whole := manifest)
                elif [*manifest] == ["spec"]:
                    yield path.name, whole | {"spec": whole["spec"] | manifest["spec"]}


def test_kustomize_installs_what_the_chart_does():
    plain = by_name(kustomized(ROOT / "manifests"))
    assert plain.pop(("Namespace", localcluster.OPERATOR_NAMESPACE))
    assert plain == by_name(render_chart())


def test_the_api_server_stores_the_chart_as_it_is_written_and_its_pods_are_restricted(kube):
    restricted = kube.new_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    restricted.create({"kind": "ServiceAccount", "metadata": {"name": "oarlock"}})
    system = kube.within(localcluster.OPERATOR_NAMESPACE)
    for (kind, name), manifest in by_name(render_chart()).items():
        assert differences(manifest, system.get(kind, name) or system.create(manifest, dryRun="All")) == [], name
        if kind == "Deployment":
            restricted.create(
                {"kind": "Pod", "metadata": {"name": name}, "spec": manifest["spec"]["template"]["spec"]}, dryRun="All"
            )


@pytest.mark.parametrize(
    "value", ["replica=2", "replicas=two", "images.pullPolicy=Sometimes", "scheduler.minimumRun=1"]
)
def test_a_wrong_value_is_refused_by_name(value):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        render_chart(f"--set={value}")
    assert re.split("[.=]", value)[-2] in refusal.value.stderr


def test_with_watched_namespaces_the_operator_may_write_only_there():
    manifests = render_chart("--set=watchedNamespaces={red,blue}")
    bindings = [each for each in manifests if each.get("roleRef", {}).get("name") == "oarlock-workloads"]
    assert [(each["kind"], each["metadata"]["namespace"]) for each in bindings] == [
        ("RoleBinding", "red"),
        ("RoleBinding", "blue"),
    ]


def test_every_manifest_in_the_docs_and_examples_is_accepted(kube):
    refused, count = [], 0
    for source, manifest in shown_manifests():
        count += 1
        try:
            kube.create(manifest | {"metadata": {"name": manifest["metadata"]["name"]}}, dryRun="All")
        except ApiError as error:
            refused.append(f"{source}: {error}")
    assert refused == []
    assert count > 15


def test_every_alert_is_in_the_runbook():
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    sections = re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert sections == [rule["alert"] for rule in group["rules"]]


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", page.read_text(), re.M)
        }

    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
