"""A cluster's folder, which records enough to remove the cluster from any other process, at any stage."""

import fcntl
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from oarlock.localcluster import cgroups
from oarlock.localcluster.cache import locked
from oarlock.localcluster.commands import ClusterError, run
from oarlock.localcluster.sandbox import Sandbox

FORMAT = 1
RECORD = "cluster.json"


@dataclass(frozen=True)
class State:
    folder: Path
    name: str
    nodes: int
    gpus: int
    cgroup_parents: list[str] = field(default_factory=list)
    kind: str = ""  # the program, where it made the cluster
    id: str = field(default_factory=lambda: secrets.token_hex(4))

    @staticmethod
    def load(folder: Path) -> "State | None":
        try:
            record = json.loads((folder / RECORD).read_text())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (PermissionError, ValueError) as error:
            raise ClusterError(f"can't read {folder / RECORD}: {error}") from None
        if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
            raise ClusterError(f"{folder / RECORD} was not written by this version of Oarlock")
        return State(folder, **record)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Take the folder, and count as `starting` within the block.

        `remove` will delete the folder, so it must hold nothing of anyone else's.
        """
        record = {key: value for key, value in asdict(self).items() if key != "folder"}
        with ExitStack() as held:
            with locked("clusters"):
                if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
                    raise ClusterError(f"{self.folder} is in use: a cluster needs a new or empty folder")
                self.folder.mkdir(parents=True, exist_ok=True)
                self.folder.chmod(0o700)
                file = held.enter_context((self.folder / RECORD).open("w"))
                fcntl.flock(file, fcntl.LOCK_EX)
                print(json.dumps({"format": FORMAT, **record}), file=file, flush=True)
            yield

    @property
    def starting(self) -> bool:
        with (self.folder / RECORD).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @property
    def unique_name(self) -> str:
        return f"{self.name}-{self.id}"

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def control(self) -> Sandbox:
        return Sandbox(self.folder / "control-plane")

    @property
    def node_names(self) -> list[str]:
        return [f"node-{number}" for number in range(1, self.nodes + 1)]

    def cgroups(self, node: str) -> list[Path]:
        return [Path(parent, f"oarlock-{self.id}-{node}") for parent in self.cgroup_parents]

    def remove(self) -> None:
        with locked("clusters"):
            if (current := State.load(self.folder)) is None or current.id != self.id:
                return
            if self.kind:
                run([self.kind, "delete", "cluster", "--name", self.unique_name, "--kubeconfig", self.kubeconfig])
                run(["docker", "volume", "rm", "--force", self.unique_name])
            groups = [cgroup for node in self.node_names for cgroup in self.cgroups(node)]
            self.control.kill(meanwhile=lambda: cgroups.thaw_tree(groups))
            cgroups.remove(groups)
            # The record goes last, so that an interrupted removal can be run again.
            for entry in self.folder.iterdir():
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                elif entry.name != RECORD:
                    entry.unlink()
            shutil.rmtree(self.folder)


class Guard:
    """Removes the cluster if this process ends, however it ends, before `release` is called.

    A detached shell waits on a pipe that only this process holds. The kernel closes it even on SIGKILL.
    """

    def __init__(self, state: State) -> None:
        reader, self._writer = os.pipe()
        remove = [sys.executable, "-m", "oarlock.localcluster.abandoned", str(state.folder), state.id]
        wait = ["setsid", "--fork", "sh", "-c", 'read -r _ || exec "$@"', "guard", *remove]
        subprocess.run(wait, stdin=reader, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/", check=True)
        os.close(reader)

    def release(self) -> None:
        with os.fdopen(self._writer, "w") as pipe:
            pipe.write("released\n")
