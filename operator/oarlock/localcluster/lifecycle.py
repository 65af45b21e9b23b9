"""Starting, finding and removing clusters."""

from pathlib import Path

from oarlock.localcluster.cluster import Cluster
from oarlock.localcluster.commands import ClusterError
from oarlock.localcluster.control_plane import Flags
from oarlock.localcluster.namespaces import NamespaceCluster
from oarlock.localcluster.paths import checked_name, default_state
from oarlock.localcluster.state import Guard, State

DEFAULT_NAME = "oarlock"


def start(
    name: str = DEFAULT_NAME, *, folder: Path | None = None, nodes: int = 3, gpus: int = 2, flags: Flags | None = None
) -> Cluster:
    state = State((folder or default_state(name)).resolve(), checked_name(name), "namespaces", nodes, gpus)
    state.claim()
    cluster = NamespaceCluster(state, Guard(state))
    try:
        cluster.start(flags or Flags())
    except BaseException:
        cluster.down()
        raise
    return cluster
