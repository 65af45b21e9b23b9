"""What the cluster reads from the project: its requirements, and the files that go into its images."""

import re
import tomllib
from collections.abc import Iterable
from typing import Any

from oarlock.localcluster.paths import project_root

DOCKERFILES = {"operator": "Dockerfile", "training": "Dockerfile.training", "vllm": "Dockerfile.vllm"}


def image_references() -> dict[str, str]:
    """The images have the names of the release's, so that manifests which name them work unchanged."""
    version = _pyproject()["project"]["version"]
    return {name: f"oarlock/{name}:{version}" for name in DOCKERFILES}


def vllm_version() -> str:
    """The CPU runs the release that the GPU image is built on."""
    dockerfile = (project_root() / DOCKERFILES["vllm"]).read_text()
    return str(re.findall(r"^ARG BASE=\S+:v(\S+)$", dockerfile, re.MULTILINE)[0])


def requirements(extras: Iterable[str]) -> list[str]:
    """What building the project and installing it with these extras needs."""
    pyproject = _pyproject()
    project = pyproject["project"]
    found = {*pyproject["build-system"]["requires"], *project["dependencies"]}
    for extra in extras:
        for requirement in project["optional-dependencies"][extra]:
            own = re.fullmatch(r"oarlock\[(.+)\]", requirement)
            found.update(requirements(own[1].split(",")) if own else [requirement])
    return sorted(found)


def build_context() -> dict[str, bytes]:
    """Each file that the Dockerfiles need, by its path in the project."""
    root = project_root()
    files = [root / name for name in ("pyproject.toml", "README.md", "constraints.txt", *DOCKERFILES.values())]
    files += [file for folder in ("operator", "workers") for file in sorted((root / folder).rglob("*"))]
    return {
        str(file.relative_to(root)): file.read_bytes()
        for file in files
        if file.is_file() and "__pycache__" not in file.parts
    }


def _pyproject() -> dict[str, Any]:
    return tomllib.loads((project_root() / "pyproject.toml").read_text())
