"""The Python environment that pods run on: torch, vLLM and the project's dependencies, for the CPU.

There may be no registry to pull a base image from, and copying gigabytes to each node at each start would be slow.
So the environment is built once in the cache, and every container has it mounted read-only.
"""

import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oarlock.localcluster import project
from oarlock.localcluster.cache import cached, digest, locked
from oarlock.localcluster.commands import run, step
from oarlock.localcluster.paths import cache_root, project_root
from oarlock.localcluster.vllm_kernels import FLAGS, HEAD_SIZES, MODULES, compile_kernels

MOUNT = Path("/opt/environment")
SITE_PACKAGES = Path(f"lib/python{sysconfig.get_python_version()}/site-packages")
EXTRAS = ["operator", "serving", "recipes", "ray"]


def folder() -> Path:
    return cache_root() / f"environment-cp{sys.version_info.major}{sys.version_info.minor}"


def mounts() -> dict[Path, Path]:
    """Source by target. The interpreter keeps its path, since it finds its own libraries by it."""
    python = Path(sys.base_prefix).resolve()
    interpreter = {} if python.is_relative_to("/usr") else {python: python}
    return {Path("/usr"): Path("/usr"), **interpreter, MOUNT: folder()}


def prepare() -> str:
    """Build the environment or bring it up to date, and return a digest of what it holds."""
    constraints = (project_root() / "constraints.txt").read_text()
    key = digest(project.requirements(EXTRAS), project.vllm_version(), constraints, sys.base_prefix, FLAGS, HEAD_SIZES)
    stamp = folder() / ".complete"
    with locked("environment"):
        if not stamp.exists() or stamp.read_text() != key:
            stamp.unlink(missing_ok=True)
            _build()
            stamp.write_text(key)
    return key


def _build() -> None:
    version = project.vllm_version()
    source = cached("vllm-source", version, f"Fetching vLLM {version}'s source", _fetch_source)
    with step("Installing torch for pods"):
        run([sys.executable, "-m", "venv", "--without-pip", folder()])
        _install("--no-deps", "torch")
    with ThreadPoolExecutor() as pool:
        kernels = pool.submit(_kernels, source)
        with step("Installing vLLM, Ray and the other libraries for pods"):
            _install("-r", source / "requirements/common.txt", "numba", "pip", *project.requirements(EXTRAS))
            # Their own requirements are those of a GPU.
            _install("--no-deps", f"vllm=={version}", "nixl", "nixl-cu12")
            # vLLM takes an installed Triton for its CPU fork, and then leaves its own kernels unused.
            _pip("uninstall", "--yes", "triton")
        with step("Compiling the libraries' bytecode"):
            _compile_bytecode()
        for module in MODULES:
            target = folder() / SITE_PACKAGES / f"vllm/{module}.abi3.so"
            target.unlink(missing_ok=True)  # a running pod may have it mapped
            target.hardlink_to(kernels.result() / "kernels.so")


def _pip(*arguments: str | Path) -> None:
    run([sys.executable, "-m", "pip", "--python", folder() / "bin/python", *arguments])


def _install(*arguments: str | Path) -> None:
    _pip("install", "--quiet", "--no-compile", "--constraint", project_root() / "constraints.txt", *arguments)


def _fetch_source(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        archive = download_sdist("vllm", project.vllm_version(), Path(scratch))
        with tarfile.open(archive) as release:
            for member in release:
                member.name = member.name.partition("/")[2]
                if re.match("(cmake|csrc|requirements)/", member.name):
                    release.extract(member, target, filter="data")


def _kernels(source: Path) -> Path:
    packages = folder() / SITE_PACKAGES
    torch = next(packages.glob("torch-*.dist-info")).name

    def build(target: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(source, Path(scratch, "vllm"))
            compile_kernels(copy, packages / "torch", target / "kernels.so")

    key = digest(source.name, torch, FLAGS, HEAD_SIZES)
    return cached("vllm-kernels", key, "Compiling vLLM's CPU kernels (a few minutes, once)", build)


def _compile_bytecode() -> None:
    """Pods can't write it, and without it each would spend most of its start-up compiling torch."""
    # Some packages ship files that are not valid Python, so the result of compile_dir says nothing.
    script = "import compileall, re, sys; compileall.compile_dir(sys.argv[1], quiet=2, workers=0, rx=re.compile(sys.argv[2]))"
    run([folder() / "bin/python", "-c", script, folder() / SITE_PACKAGES, "/tests/"], env={"PYTHONPYCACHEPREFIX": ""})
