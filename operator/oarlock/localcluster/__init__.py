"""A Kubernetes cluster on this machine, for the demo, the tests and the benchmarks."""

from oarlock.localcluster.cluster import OPERATOR_NAMESPACE, Cluster, Node
from oarlock.localcluster.commands import ClusterError
from oarlock.localcluster.control_plane import Flags
from oarlock.localcluster.lifecycle import DEFAULT_NAME, down, find, prepare, start
from oarlock.localcluster.programs import helm, kubectl

__all__ = [
    "DEFAULT_NAME",
    "OPERATOR_NAMESPACE",
    "Cluster",
    "ClusterError",
    "Flags",
    "Node",
    "down",
    "find",
    "helm",
    "kubectl",
    "prepare",
    "start",
]
