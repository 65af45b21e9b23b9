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
from oarlock.localcluster.commands import ClusterError, Command, run, step
from oarlock.localcluster.paths import cache_root, project_root
from oarlock.localcluster.vllm_kernels import FLAGS, HEAD_SIZES, MODULES, compile_kernels

MOUNT = Path("/opt/environment")
SITE_PACKAGES = Path(f"lib/python{sysconfig.get_python_version()}/site-packages")
EXTRAS = ["operator", "serving", "recipes", "ray"]
_PATCHES = (
    # NIXL's progress thread polls with no timeout, so an idle engine takes a whole core. Events still wake it at once.
    ("nixl_cu12/_api.py", "pthrDelay = 0\n", "pthrDelay = 20_000\n"),
    # A pipeline's later stages get their buffers in the warm-up, which an eager engine on the CPU skips.
    (
        "vllm/v1/worker/gpu_model_runner.py",
        "        assert self.intermediate_tensors is not None\n",
        "        if self.intermediate_tensors is None:\n"
        "            sizes = self.max_num_tokens, self.model_config.dtype, self.device\n"
        "            self.intermediate_tensors = self.model.make_empty_intermediate_tensors(*sizes)\n",
    ),
)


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
    if not (folder() / "bin/pip").exists() or (folder() / "bin/python").resolve() != Path(sys.executable).resolve():
        run([sys.executable, "-m", "venv", "--clear", folder()])
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(cached, "vllm-source", version, f"Fetching vLLM {version}'s source", _fetch_source)
        with step("Installing torch for pods"):
            _install("--no-deps", "torch")
        source = fetching.result()
        kernels = pool.submit(_kernels, source)
        with step("Installing vLLM, Ray and the other libraries for pods"):
            listed = (source / "requirements/common.txt").read_text().splitlines()
            common = [name for line in listed if (name := line.partition("#")[0].strip()) and "xgrammar" not in name]
            _install(*common, "numba", "apache-tvm-ffi", *project.requirements(EXTRAS))
            # These would bring CUDA's libraries and Triton, which is of no use without a GPU.
            _install("--no-deps", f"vllm=={version}", "nixl", "nixl-cu12", "xgrammar")
        _patch()
        with step("Compiling the libraries' bytecode"):
            _compile_bytecode()
        for module in MODULES:
            target = folder() / SITE_PACKAGES / f"vllm/{module}.abi3.so"
            target.unlink(missing_ok=True)  # a running pod may have it mapped
            target.hardlink_to(kernels.result() / "kernels.so")


def _install(*arguments: str) -> None:
    pip: Command = [folder() / "bin/python", "-I", "-m", "pip"]
    run([*pip, "install", "--quiet", "--no-compile", "--constraint", project_root() / "constraints.txt", *arguments])


def _patch() -> None:
    for file, old, new in _PATCHES:
        path = folder() / SITE_PACKAGES / file
        path.write_text(path.read_text().replace(old, new))


def _fetch_source(target: Path) -> None:
    # `pip download` would run the release's build script, so the index that pip is set to use is asked directly.
    from pypi_simple import PYPI_SIMPLE_ENDPOINT, PyPISimple

    settings = run([folder() / "bin/python", "-m", "pip", "config", "list"])
    indexes = re.findall(r"\.index-url='(.+)'", settings)
    name = f"vllm-{project.vllm_version()}.tar.gz"
    with PyPISimple(indexes[0] if indexes else PYPI_SIMPLE_ENDPOINT) as index, tempfile.TemporaryDirectory() as scratch:
        try:
            files = {file.filename: file for file in index.get_project_page("vllm", timeout=60).packages}
            index.download_package(files[name], Path(scratch, name), timeout=60)
        except (OSError, KeyError, ValueError) as error:
            raise ClusterError(f"could not download {name}: {error!r}") from None
        with tarfile.open(Path(scratch, name)) as release:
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
    script = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2, workers=0)"
    run([folder() / "bin/python", "-I", "-c", script, folder() / SITE_PACKAGES])
