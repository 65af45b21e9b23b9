"""The variables that torchrun would set, and the `torchrun` that a rank's shell script should find."""

from __future__ import annotations

import os
import shlex
import socket
import sys
import tempfile
from pathlib import Path

from .protocol import SOCKET_VARIABLE, Message

SECRET_VARIABLE = "OARLOCK_GANG_SECRET"


def entry_point(module: str, function: str) -> list[str]:
    """A command that calls into this package, which isn't installed in the user's Python."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.insert(0, {root!r}); from {__package__}.{module} import {function}; {function}()"
    return [sys.executable, "-S", "-c", code]


def install_torchrun(folder: Path) -> None:
    script = folder / "torchrun"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(entry_point("command", "run_as_torchrun"))} "$@"\n')
    script.chmod(0o755)


def rank_environment(order: Message, local_rank: int, processes: int, folder: Path) -> dict[str, str]:
    rank, world_size = order["worker"] * processes + local_rank, order["workers"] * processes
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if processes > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    # An image that was built for root has no home or name for the pod's user, and torch needs both.
    defaults["USER"] = "oarlock"
    homeless = {"HOME": tempfile.gettempdir()} if os.environ.get("HOME", "/") == "/" else {}
    values = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": order["worker"],
        "NODE_RANK": order["worker"],
        "ROLE_NAME": "default",
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": processes,
        "GROUP_WORLD_SIZE": order["workers"],
        "MASTER_ADDR": order["host"],
        "MASTER_PORT": order["port"],
        # Defaults for a real torchrun, where a script runs one as the worker's only process.
        "PET_NNODES": order["workers"],
        "PET_NODE_RANK": order["worker"],
        "PET_MASTER_ADDR": order["host"],
        "PET_MASTER_PORT": order["port"],
        "TORCHELASTIC_RUN_ID": os.environ.get("OARLOCK_JOB_UID", "none"),
        "TORCHELASTIC_RESTART_COUNT": order["restarts"],
        "TORCHELASTIC_MAX_RESTARTS": order["max_restarts"],
        "OARLOCK_GENERATION": order["generation"],
        SECRET_VARIABLE: order["secret"],
        SOCKET_VARIABLE: folder / "link",
        "PATH": f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
    }
    return {**defaults, **os.environ, **homeless, **{name: str(value) for name, value in values.items()}}


def bind_any_port() -> socket.socket:
    """Binds on every address, IPv6 too where there is any."""
    both = socket.has_dualstack_ipv6()
    holder = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.bind(("", 0))
    return holder
