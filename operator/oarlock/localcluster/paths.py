"""Where the project's files, the download cache and each cluster's state are."""

import os
import re
from pathlib import Path

from oarlock.localcluster.commands import ClusterError


def project_root() -> Path:
    """The folder with pyproject.toml, the sources, the Dockerfiles and the chart."""
    root = Path(__file__).resolve().parents[3]
    if not (root / "pyproject.toml").is_file():
        raise ClusterError("the local cluster builds its images from a checkout: run `make demo` in a clone of Oarlock")
    return root


def cache_root() -> Path:
    return _user_folder("XDG_CACHE_HOME", ".cache") / "oarlock"


def default_state(name: str) -> Path:
    return _user_folder("XDG_STATE_HOME", ".local/state") / "oarlock" / checked_name(name)


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise ClusterError(f"{name!r} can't name a cluster: use up to 40 lower-case letters, digits and inner hyphens")
    return name


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).resolve()
