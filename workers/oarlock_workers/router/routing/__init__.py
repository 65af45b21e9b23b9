"""Which request goes next, and to which engines. Pure: no I/O and no clock, so the simulator runs this same code."""

from oarlock_workers.router.routing.balancer import MAX_WAIT_SECONDS, MAX_WAITING, Balancer
from oarlock_workers.router.routing.choice import Route, choose
from oarlock_workers.router.routing.replica import Demand, Replica, Work

__all__ = ["MAX_WAITING", "MAX_WAIT_SECONDS", "Balancer", "Demand", "Replica", "Route", "Work", "choose"]
