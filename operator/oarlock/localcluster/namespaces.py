"""The driver that needs no Docker: real Kubernetes components, in Linux namespaces."""

from oarlock.localcluster import control_plane
from oarlock.localcluster.cluster import Cluster


class NamespaceCluster(Cluster):
    def start(self, flags):
        control_plane.start(self.state, flags)
        control_plane.wait_for(self.state, "/api/v1/namespaces/default/serviceaccounts/default")


NamespaceCluster.__abstractmethods__ = frozenset()
