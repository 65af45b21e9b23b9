"""A node's control groups, on cgroup v1 and v2.

They stay beneath the caller's own where the kernel allows it, so that the caller's limits still apply.
"""

import errno
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from oarlock.localcluster.commands import ClusterError, Command, wait_until

ROOT = Path("/sys/fs/cgroup")
NEEDED = ["cpu", "cpuset", "memory", "pids"]


@dataclass(frozen=True)
class Hierarchy:
    mount: Path
    controllers: str  # as /proc/self/cgroup lists them; empty for v2
    own: Path  # the caller's cgroup


def hierarchies(proc: Path = Path("/proc/self")) -> list[Hierarchy]:
    mounts = [line.split() for line in (proc / "mounts").read_text().splitlines()]
    found = []
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for _, mount, kind, options, *_ in mounts:
            v1 = kind == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
            if v1 or (kind == "cgroup2" and not controllers):
                found.append(Hierarchy(Path(mount), controllers, Path(mount, own.lstrip("/"))))
                break
    return found


def remount_commands() -> list[Command]:
    """Mount each hierarchy again inside a cgroup namespace, where it shows only that namespace's part."""
    commands: list[Command] = []
    for hierarchy in hierarchies():
        options = hierarchy.controllers.replace("name=", "none,name=")
        kind = ["-t", "cgroup", "-o", options] if options else ["-t", "cgroup2"]
        commands += [["mkdir", "-p", hierarchy.mount], ["mount", *kind, "cgroup", hierarchy.mount]]
    # Controllers that share a hierarchy are found through links, such as cpu -> cpu,cpuacct.
    return commands + [["ln", "-s", link.readlink(), link] for link in ROOT.iterdir() if link.is_symlink()]


def is_v2(found: list[Hierarchy]) -> bool:
    return len(found) == 1 and not found[0].controllers


def parents(found: list[Hierarchy]) -> list[Path]:
    """Where to make nodes' cgroups."""
    if not is_v2(found):
        return [hierarchy.own for hierarchy in found]
    # On v2 a cgroup that holds processes can't hand out controllers, so the nearest ancestor that can is used.
    own, mount = found[0].own, found[0].mount
    for candidate in (path for path in [own, *own.parents] if path.is_relative_to(mount)):
        holds_processes = (candidate / "cgroup.procs").read_text() and (candidate / "cgroup.type").exists()
        if not holds_processes and set(NEEDED) <= set((candidate / "cgroup.controllers").read_text().split()):
            return [candidate]
    raise ClusterError(f"no cgroup above {own} can hand out the controllers {', '.join(NEEDED)}")


def create(cgroup: Path, v2: bool) -> None:
    if v2:
        _delegate(cgroup.parent, NEEDED)
    cgroup.mkdir()
    if not v2 and (cgroup / "cpuset.cpus").exists():
        for setting in ("cpuset.cpus", "cpuset.mems"):
            (cgroup / setting).write_text((cgroup.parent / setting).read_text())


def move_to_leaf(cgroup: Path, leaf: Path) -> None:
    """On v2, empty a node's cgroup so that its kubelet may make cgroups for pods beneath it."""
    leaf.mkdir()
    for pid in (cgroup / "cgroup.procs").read_text().split():
        with suppress(ProcessLookupError):
            (leaf / "cgroup.procs").write_text(pid)
    _delegate(cgroup, (cgroup / "cgroup.controllers").read_text().split())


def _delegate(cgroup: Path, controllers: list[str]) -> None:
    (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))


def freeze(cgroups: list[Path]) -> None:
    if states := [state for cgroup in cgroups if (state := cgroup / "freezer.state").exists()]:
        states[0].write_text("FROZEN")
        wait_until(lambda: states[0].read_text() == "FROZEN\n", "the node to freeze")
    else:
        (cgroups[0] / "cgroup.freeze").write_text("1")
        wait_until(lambda: "frozen 1" in (cgroups[0] / "cgroup.events").read_text(), "the node to freeze")


def thaw(cgroups: list[Path]) -> None:
    for cgroup in cgroups:
        for name, value in (("freezer.state", "THAWED"), ("cgroup.freeze", "0")):
            if (cgroup / name).exists():
                (cgroup / name).write_text(value)


def thaw_tree(cgroups: list[Path]) -> None:
    """A process frozen on v1 can't die, and runc freezes a container for a moment while it updates it."""
    for cgroup in cgroups:
        if (cgroup / "freezer.state").exists():
            for state in cgroup.rglob("freezer.state"):
                with suppress(OSError):  # the container has just gone
                    state.write_text("THAWED")


def remove(cgroups: list[Path]) -> None:
    def removed() -> bool:
        try:
            for cgroup in cgroups:
                for folder in sorted(cgroup.glob("**/"), reverse=True):
                    folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
            return False
        return True

    wait_until(removed, "the nodes' cgroups to empty")
