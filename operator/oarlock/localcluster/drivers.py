"""Which driver can work on this machine, and if none can, everything that is missing."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from oarlock.localcluster import cgroups, programs
from oarlock.localcluster.commands import ClusterError

KIND, NAMESPACES = "kind", "namespaces"
VARIABLE = "OARLOCK_CLUSTER_DRIVER"


def choose(nodes: int) -> str:
    """A control plane alone is always in namespaces: it needs no privilege, and kind has no such thing."""
    wanted = os.environ.get(VARIABLE, "")
    if wanted not in ("", KIND, NAMESPACES):
        raise ClusterError(f"{VARIABLE} is {wanted!r}; it can be {KIND} or {NAMESPACES}")
    if not nodes:
        if lacking := _lacking_for_control_plane():
            raise ClusterError(f"a control plane alone needs {'; '.join(lacking)}")
        return NAMESPACES
    ways = []
    if wanted != NAMESPACES:
        if _succeeds("docker", "info"):
            return KIND
        ways.append("a running Docker engine that this user may use (`docker info` must succeed)")
    if wanted != KIND:
        if not (lacking := _lacking_for_control_plane() or _lacking_for_nodes()):
            return NAMESPACES
        ways.append(f"{'; '.join(lacking)}, to run nodes in Linux namespaces")
    raise ClusterError("the local cluster needs\n  - " + "\n  - or ".join(ways))


def _lacking_for_control_plane() -> list[str]:
    if sys.platform != "linux":
        return ["Linux"]
    if not all(map(shutil.which, ["unshare", "nsenter", "setsid", "mount"])):
        return ["the system packages util-linux and mount"]
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    if not _succeeds("unshare", *user, "--pid", "--fork", "--mount-proc", "true"):
        return ["the right to make namespaces (root on a host or in a privileged container)"]
    return []


def _lacking_for_nodes() -> list[str]:
    packages = programs.missing_system_packages()
    needs = {
        "root (try sudo)": os.geteuid() == 0,
        "an x86-64 processor with AVX2": platform.machine() == "x86_64" and "avx2" in Path("/proc/cpuinfo").read_text(),
        "writable cgroups": os.geteuid() != 0 or any(os.access(found.own, os.W_OK) for found in cgroups.hierarchies()),
        "the system package g++": shutil.which("g++"),
        "Python's headers (the system package python3-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
        f"the system packages {', '.join(packages)}": not packages or shutil.which("apt-get"),
        "a system whose /lib is a link into /usr": Path("/lib").is_symlink(),
    }
    return [need for need, met in needs.items() if not met]


def _succeeds(*command: str) -> bool:
    try:
        return subprocess.run(command, capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False
