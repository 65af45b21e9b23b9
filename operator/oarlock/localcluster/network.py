"""The cluster's network: a bridge in the control plane's namespace, and a cable from it to each node.

No interface joins it to the host and nothing but a pod has a default route, so a packet for the outside is
refused at once by the pod's own node.
"""

from oarlock.localcluster.commands import Command

CONTROL_ADDRESS = "10.77.0.1"
SERVICES = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"
PODS = "10.244.0.0/16"
HUB_PORT = 8080
BRIDGE = "cluster"


def node_address(number: int) -> str:
    return f"10.77.0.{number + 1}"


def pod_subnet(number: int) -> str:
    return f"10.244.{number}.0/24"


def control_plane_commands(nodes: int) -> list[Command]:
    return [
        ["ip", "link", "set", "lo", "up"],
        # A bridge otherwise takes the lowest address among its ports, which changes as nodes come and go.
        ["ip", "link", "add", BRIDGE, "address", "02:00:0a:4d:00:01", "type", "bridge"],
        *_interface_commands(BRIDGE, CONTROL_ADDRESS, range(1, nodes + 1)),
        # The bridge is a plain switch: kube-proxy's rules here are not for traffic between nodes.
        ["sh", "-c", "f=/proc/sys/net/bridge/bridge-nf-call-iptables; [ ! -e $f ] || echo 0 >$f"],
    ]


def node_commands(number: int, nodes: int) -> list[Command]:
    return [
        ["ip", "link", "set", "lo", "up"],
        # The same address after a restart keeps the neighbours' ARP entries true.
        ["ip", "link", "set", "eth0", "address", f"02:00:0a:4d:00:{number + 1:02x}"],
        *_interface_commands("eth0", node_address(number), range(1, nodes + 1), skip=number),
        ["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"],
    ]


def _interface_commands(interface: str, address: str, nodes: range, skip: int = 0) -> list[Command]:
    return [
        ["ip", "address", "add", f"{address}/24", "dev", interface],
        ["ip", "link", "set", interface, "up"],
        ["ip", "route", "add", SERVICES, "dev", interface],
        *(["ip", "route", "add", pod_subnet(other), "via", node_address(other)] for other in nodes if other != skip),
    ]
