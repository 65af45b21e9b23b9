"""How routers hear of changes at a cost that depends on neither the number of names nor the traffic.

A writer puts a random token into one of 256 beacons, chosen by the name, and then into the root beacon. A router polls
the root alone, and lists the beacons only when it has changed. Beacons are overwritten, so they never pile up, and
neither an order nor a clock is involved.
"""

from __future__ import annotations

import os

from oarlock_workers.adapters.records import shard_of
from oarlock_workers.storage import ObjectNotFound, Objects

_ROOT = "changed"
_BEACONS = "changes"


def beacon_of(name: str) -> str:
    return shard_of(name)[:2]


def announce(objects: Objects, name: str | None) -> None:
    """`name` is None where no router can hold anything outdated of it, which spares them a bulk import."""
    token = os.urandom(16).hex().encode()
    if name is not None:
        objects.write(f"{_BEACONS}/{beacon_of(name)}", token)
    objects.write(_ROOT, token)


class Watcher:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._root: bytes | None = None
        self._versions: dict[str, str] = {}

    def poll(self) -> set[str] | None:
        """The beacons that have changed since the last call, or None if nothing at all has."""
        try:
            root = self._objects.read(_ROOT)
        except ObjectNotFound:
            root = b""
        if root == self._root:
            return None
        versions = {found.key.rpartition("/")[2]: found.version for found in self._objects.walk(_BEACONS)}
        changed = {beacon for beacon, version in versions.items() if self._versions.get(beacon) != version}
        self._root, self._versions = root, versions
        return changed
