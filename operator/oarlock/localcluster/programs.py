"""The programs that a cluster is made of, unpacked into the cache. Nothing is installed on the system."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from oarlock.localcluster.cache import cached, digest
from oarlock.localcluster.commands import run
from oarlock.localcluster.paths import cache_root

KUBERNETES = "1.34.3"
CLIENTS = [f"kubernetes-client=={KUBERNETES}", "kubernetes-helm==4.2.0"]
CONTROL_PLANE = [f"kubernetes-server=={KUBERNETES}", "etcd==3.4.16"]
NODE = [f"kubernetes-node=={KUBERNETES}", "cni-plugins==1.3.0", "coredns==1.8.4", "buildah==1.43.0", "runc==1.4.1"]
# What conda-forge lacks: program, and the Debian or Ubuntu package that has it.
SYSTEM_PACKAGES = {
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
}


def from_conda_forge(name: str, specs: list[str]) -> Path:
    """A prefix with these packages in it."""

    def build(prefix: Path) -> None:
        run([sys.executable, "-I", Path(__file__).with_name("conda.py"), prefix, cache_root() / "conda", *specs])

    return cached(name, digest(specs), f"Fetching {', '.join(specs)} from conda-forge", build)


def kubectl() -> Path:
    return from_conda_forge("clients", CLIENTS) / "bin/kubectl"


def helm() -> Path:
    return from_conda_forge("clients", CLIENTS) / "bin/helm"


def control_plane() -> Path:
    return from_conda_forge("control-plane", CONTROL_PLANE)


def node() -> Path:
    return from_conda_forge("node", NODE)


def missing_system_packages() -> list[str]:
    return [package for program, package in SYSTEM_PACKAGES.items() if not shutil.which(program)]


def node_environment() -> dict[str, str]:
    """The variables under which a node finds all of its programs."""
    path = [str(node() / "bin"), os.environ["PATH"]]
    if not (missing := missing_system_packages()):
        return {"PATH": os.pathsep.join(path)}
    title = f"Unpacking the system packages {', '.join(missing)} into the cache"
    root = cached("system", digest(missing), title, lambda folder: _unpack(missing, folder))
    path += [str(root / folder) for folder in ("usr/sbin", "usr/bin", "sbin", "bin")]
    libraries = [*root.glob("usr/lib/*-linux-gnu"), *root.glob("lib/*-linux-gnu")]
    variables = {"PATH": os.pathsep.join(path), "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
    for extensions in root.glob("usr/lib/*-linux-gnu/xtables"):
        variables["XTABLES_LIBDIR"] = str(extensions)
    return variables


def _unpack(packages: list[str], root: Path) -> None:
    """Unpack without installing, so that no package's script runs and containerd's service isn't started."""
    with tempfile.TemporaryDirectory() as scratch:
        lists, archives = Path(scratch, "lists"), Path(scratch, "archives")
        for folder in (lists, archives):
            (folder / "partial").mkdir(parents=True)
        settings = [f"Dir::State::Lists={lists}", f"Dir::Cache={scratch}", "Debug::NoLocking=1"]
        apt = ["apt-get", *(word for setting in settings for word in ("-o", setting))]
        run([*apt, "update"])
        run([*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages])
        for archive in archives.glob("*.deb"):
            run(["dpkg", "--extract", archive, root])
    # The package's script would have chosen between the nftables and the legacy back end.
    for program in (root / "usr/sbin").glob("ip*tables-nft*"):
        program.with_name(re.sub("-nft", "", program.name)).symlink_to(program.name)
