"""Starting, finding and removing clusters."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from oarlock.localcluster import cgroups, drivers, images, kind, programs
from oarlock.localcluster.cluster import Cluster
from oarlock.localcluster.commands import ClusterError
from oarlock.localcluster.control_plane import Flags
from oarlock.localcluster.namespaces import NamespaceCluster
from oarlock.localcluster.node import PRIVATE_FOLDERS
from oarlock.localcluster.paths import cache_root, checked_name, default_state
from oarlock.localcluster.state import Guard, State

DEFAULT_NAME = "oarlock"
DEFAULT_NODES = 3
DEFAULT_GPUS = 2
MAX_NODES = 16
MAX_GPUS = 64


def start(
    name: str = DEFAULT_NAME,
    *,
    folder: Path | None = None,
    nodes: int = DEFAULT_NODES,
    gpus: int = DEFAULT_GPUS,
    flags: Flags | None = None,
) -> Cluster:
    """Start a cluster with `gpus` stand-in GPUs on each node. With no nodes it is a control plane alone.

    It is removed when this process ends, unless `keep` is called.
    """
    if not (0 <= nodes <= MAX_NODES and 0 <= gpus <= MAX_GPUS):
        raise ClusterError(f"a local cluster has 0 to {MAX_NODES} nodes, with 0 to {MAX_GPUS} GPUs each")
    folder = _folder(name, folder)
    if drivers.choose(nodes) == drivers.KIND:
        state = State(folder, name, nodes, gpus, kind=str(kind.program()))
    else:
        state = State(folder, name, nodes, gpus, _node_cgroup_parents(folder) if nodes else [])
    if earlier := State.load(folder):
        if earlier.starting or find(name, folder=folder):
            raise ClusterError(f"the cluster {name!r} is already running: `oarlock cluster down` removes it")
        earlier.remove()  # what a reboot left
    with state.claimed():
        cluster = _driver(state)(state, Guard(state))
        try:
            cluster.start(flags or Flags())
        except BaseException:
            cluster.down()
            raise
    return cluster


def find(name: str = DEFAULT_NAME, *, folder: Path | None = None) -> Cluster | None:
    """The running cluster of this name."""
    state = State.load(_folder(name, folder))
    return cluster if state and (cluster := _driver(state)(state)).running else None


def down(name: str = DEFAULT_NAME, *, folder: Path | None = None) -> bool:
    """Remove the cluster or whatever is left of it, and say whether there was anything."""
    if state := State.load(_folder(name, folder)):
        state.remove()
    return state is not None


def prepare(models: Iterable[str] = ()) -> None:
    """Do, side by side, the downloads and builds that a cluster with nodes will need."""
    from oarlock.localcluster import hub  # slow to import

    tasks: list[Callable[[], object]] = [programs.kubectl]
    if drivers.choose(nodes=1) == drivers.KIND:
        tasks += [kind.program]
    else:
        tasks += [images.archives, programs.control_plane, programs.node_environment]
        tasks += [partial(hub.download, model) for model in models]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda task: task(), tasks))


def _folder(name: str, folder: Path | None) -> Path:
    checked_name(name)
    return (folder or default_state(name)).resolve()


def _driver(state: State) -> type[kind.KindCluster | NamespaceCluster]:
    return kind.KindCluster if state.kind else NamespaceCluster


def _node_cgroup_parents(folder: Path) -> list[str]:
    for path in (folder, cache_root()):
        if hidden := [private for private in PRIVATE_FOLDERS if path.is_relative_to(private)]:
            raise ClusterError(f"nodes have a {hidden[0]} of their own and would not see {path}: use another folder")
    return [str(parent) for parent in cgroups.parents(cgroups.hierarchies())]
