"""Stand-ins for the base images that a registry would supply.

They hold little but an empty virtual environment. Python, the libraries and /usr are mounted into them.
"""

import json
import re
import shutil
import sys
from pathlib import Path

from oarlock.localcluster import cpu_vllm, environment, network
from oarlock.localcluster.commands import run

VENV = Path("/opt/venv")
# Nodes share the machine's cores, so a process that sized a thread pool by them would starve the rest.
ONE_THREAD = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "TOKENIZERS_PARALLELISM": "false",
}
ENVIRONMENT = {
    **ONE_THREAD,
    "PATH": f"{VENV}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "HF_ENDPOINT": f"http://{network.CONTROL_ADDRESS}:{network.HUB_PORT}",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    # pip's names for "use only what is installed".
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",
}
# What /usr's programs and links need of the host's /etc.
SYSTEM_FILES = ["alternatives", "ld.so.cache", "os-release", "ssl/certs"]


def env_instruction(variables: dict[str, str]) -> str:
    return "ENV " + " ".join(f"{name}={json.dumps(value)}" for name, value in variables.items())


def write_context(context: Path) -> None:
    """Write a Dockerfile with the stages `sandbox`, `base` and `vllm-base`, and the files that it copies."""
    _write_sandbox(context / "sandbox")
    _write_system(context / "base")
    _write_venv(context / "base" / VENV.relative_to("/"))
    shutil.copyfile(cpu_vllm.__file__, context / "vllm")
    (context / "Dockerfile").write_text(f"""
FROM scratch AS sandbox
COPY sandbox /
USER 65535:65535
ENTRYPOINT ["/sleep", "infinity"]

FROM scratch AS base
COPY base /
{env_instruction(ENVIRONMENT)}

FROM base AS vllm-base
COPY --chmod=755 vllm {VENV}/bin/vllm
{env_instruction(cpu_vllm.ENVIRONMENT)}
""")


def _write_sandbox(root: Path) -> None:
    """The process that holds a pod's namespaces gets no mounts, so it brings its libraries."""
    root.mkdir()
    sleep = shutil.copy("/bin/sleep", root)
    for library in re.findall(r"(/\S+) \(0x", run(["ldd", sleep])):
        target = root / library.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)


def _write_system(root: Path) -> None:
    for folder in ("etc/ssl", "root", "run", "tmp", "var/tmp", *environment.mounts()):
        (root / str(folder).lstrip("/")).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "var/run").symlink_to("../run")
    for name in SYSTEM_FILES:
        if (original := Path("/etc", name)).is_dir():
            shutil.copytree(original, root / "etc" / name, symlinks=True)
        elif original.exists():
            shutil.copyfile(original, root / "etc" / name)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "etc/nsswitch.conf").write_text("hosts: files dns\n")


def _write_venv(venv: Path) -> None:
    python = Path(sys.executable).resolve()
    (venv / "bin").mkdir(parents=True)
    (venv / "pyvenv.cfg").write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
    for name in ("python", "python3"):
        (venv / "bin" / name).symlink_to(python)
    (venv / environment.SITE_PACKAGES).mkdir(parents=True)
    libraries = environment.MOUNT / environment.SITE_PACKAGES
    (venv / environment.SITE_PACKAGES / "environment.pth").write_text(f"import site; site.addsitedir('{libraries}')\n")
    # Programs such as torchrun and ray name the interpreter by its path on the host.
    on_host = bytes(environment.folder())
    for program in (environment.folder() / "bin").iterdir():
        if program.is_file() and not program.is_symlink() and (text := program.read_bytes()).startswith(b"#!"):
            (venv / "bin" / program.name).write_bytes(text.replace(on_host, bytes(VENV)))
            (venv / "bin" / program.name).chmod(0o755)
