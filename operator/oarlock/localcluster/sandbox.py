"""A set of Linux namespaces with an idle first process, in which other programs are started.

The namespaces have no names and are mounted nowhere. When the first process dies, the kernel ends every process
in them and drops their mounts, interfaces and firewall rules, so there is nothing else to track or to collide on.
"""

import os
import select
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from oarlock.localcluster.commands import ClusterError, Command, quote, run, tail, wait_until

DIRECT = {"NO_PROXY": "*", "no_proxy": "*"}  # the user's proxy is not for the cluster's own addresses
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# Until /proc is replaced it is the host's, so the process records the id under which the host knows it.
# With SIGCHLD ignored the kernel reaps the orphans that it inherits.
FIRST_PROCESS = f"""
read -r boot <{BOOT_ID}; read -r stat </proc/self/stat
echo "$boot $stat" >"$0.new"; mv "$0.new" "$0"
mount -t proc proc /proc
exec env --ignore-signal=CHLD sleep infinity
"""


@dataclass(frozen=True)
class Sandbox:
    folder: Path  # holds the first process's record and each daemon's log
    cgroups: Sequence[Path] = ()  # what runs here joins these
    env: Mapping[str, str] | None = None

    def create(self, namespaces: Sequence[str], within: "Sandbox | None" = None) -> None:
        """Make new PID and mount namespaces, and `namespaces`. A sandbox `within` another dies with it."""
        self.folder.mkdir(exist_ok=True)
        for stale in [self._record, self.folder / "first.log", *self.folder.glob("*.exit")]:
            stale.unlink(missing_ok=True)
        parent = ["nsenter", f"--target={within.pid}", "--pid"] if within else []
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        unshare = ["unshare", *user, "--pid", "--fork", "--mount", *(f"--{kind}" for kind in namespaces)]
        self._detach("first", [*self._join(), *parent], [*unshare, "sh", "-ec", FIRST_PROCESS, self._record])

        def idle() -> bool:
            if complaint := (self.folder / "first.log").read_text():
                raise ClusterError(f"could not make namespaces for {self.folder.name}: {complaint.strip()}")
            pid = self._living_pid()
            return pid is not None and Path(f"/proc/{pid}/comm").read_text() == "sleep\n"

        wait_until(idle, "new namespaces")

    @property
    def alive(self) -> bool:
        return self._living_pid() is not None

    @property
    def pid(self) -> int:
        if (pid := self._living_pid()) is None:
            raise ClusterError(f"{self.folder.name} is not running")
        return pid

    def run(self, command: Command) -> str:
        return run([*self._enter(), *command], env=self.env)

    def script(self, commands: Sequence[Command]) -> None:
        self.run(["sh", "-ec", "\n".join(map(quote, commands))])

    def start_daemon(self, name: str, command: Command, pass_fds: Sequence[int] = ()) -> None:
        watched: Command = ["sh", "-c", 'cd "${0%/*}"; "$@"; : >"$0"', self.folder / f"{name}.exit", *command]
        self._detach(name, self._enter(), watched, pass_fds)

    @contextmanager
    def attached(self, command: Command, pass_fds: Sequence[int]) -> Iterator[None]:
        """Run `command` until the block, this process or the sandbox ends."""
        until_input_ends = ["sh", "-c", '"$@" & read -r _; kill $!; wait', "attached"]
        full = [*self._enter(), *until_input_ends, *command]
        with subprocess.Popen(full, stdin=subprocess.PIPE, pass_fds=pass_fds, start_new_session=True) as process:
            try:
                yield
            finally:
                process.communicate(b"\n")

    def check_daemons(self) -> None:
        """Fail with the log of a daemon that has exited."""
        for marker in self.folder.glob("*.exit"):
            log = marker.with_suffix(".log").read_text(errors="replace")
            raise ClusterError(f"{marker.stem} exited on {self.folder.name}:\n{tail(log)}")

    def kill(self, meanwhile: Callable[[], None]) -> None:
        """End everything in the sandbox, and call `meanwhile` again and again until it is gone."""
        if (pid := self._living_pid()) is None:
            return
        try:
            handle = os.pidfd_open(pid)
        except ProcessLookupError:
            return
        try:
            # The handle can't come to mean another process, so this second look rules out a recycled id.
            if self._living_pid() == pid:
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                exited = select.poll()
                exited.register(handle, select.POLLIN)

                def gone() -> bool:
                    meanwhile()
                    return bool(exited.poll(0))

                wait_until(gone, f"the processes of {self.folder.name} to end")
        except ProcessLookupError:
            pass
        finally:
            os.close(handle)

    @property
    def _record(self) -> Path:
        return self.folder / "process"

    def _living_pid(self) -> int | None:
        try:
            boot, recorded = self._record.read_text().split(maxsplit=1)
            pid = int(recorded.split()[0])
            current = Path(f"/proc/{pid}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return None
        then, now = (stat.rpartition(")")[2].split() for stat in (recorded, current))
        state, start_time = 0, 19
        same = boot == BOOT_ID.read_text().strip() and then[start_time] == now[start_time]
        return pid if same and now[state] != "Z" else None

    def _join(self) -> list[str]:
        moves = [f"echo $$ >{quote([cgroup / 'cgroup.procs'])}" for cgroup in self.cgroups]
        return ["sh", "-ec", "\n".join([*moves, 'exec "$@"']), "join"] if moves else []

    def _enter(self) -> list[str]:
        namespaces = ["--all"] if os.geteuid() == 0 else ["--user", "--preserve-credentials", "--pid", "--mount"]
        return [*self._join(), "nsenter", f"--target={self.pid}", *namespaces]

    def _detach(self, name: str, enter: Command, command: Command, pass_fds: Sequence[int] = ()) -> None:
        with (self.folder / f"{name}.log").open("a") as log:
            done = subprocess.run(
                [*enter, "setsid", "--fork", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **DIRECT, **(self.env or {})},
                pass_fds=pass_fds,
                umask=0o022,
            )
        if done.returncode:
            raise ClusterError(f"could not start {name}:\n{tail(Path(log.name).read_text())}")
