"""Leader election on a Lease.

The holder trusts the lease for less time than the others wait for it, so a leader that froze or lost the API server
has stopped writing before another takes over. Only local monotonic clocks are compared.
"""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from oarlock.kube.client import Api, ApiError
from oarlock.kube.kinds import LEASE, Json

log = logging.getLogger(__name__)


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str, seconds: int) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._interval = seconds / 8
        self._lease: Json = {}
        self._trusted_until = 0.0

    def held(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def acquire(self) -> bool:
        """Returns whether it had to wait for another holder."""
        version, changed_at, waited = None, time.monotonic(), False
        while True:
            try:
                self._lease = await self._api.get(LEASE, self._namespace, self._name) or {}
                if (current := self._lease.get("metadata", {}).get("resourceVersion")) != version:
                    version, changed_at = current, time.monotonic()
                spec = self._lease.get("spec", {})
                expired = time.monotonic() - changed_at > spec.get("leaseDurationSeconds", 0)
                # A restarted container finds its own pod's name there, and need not wait for itself.
                if expired or spec.get("holderIdentity", "") in ("", self._identity):
                    await self._write(self._identity)
                    return waited
                waited = True
            except ApiError as error:
                log.warning("cannot take the lease: %s", error)
            await asyncio.sleep(self._interval)

    async def keep(self) -> None:
        while self.held():
            await asyncio.sleep(self._interval)
            try:
                async with asyncio.timeout(self._trusted_until - time.monotonic()):
                    await self._renew()
            except (ApiError, TimeoutError) as error:
                log.warning("cannot renew the lease: %r", error)
        raise LeaseLostError("the lease was not renewed in time")

    async def release(self) -> None:
        if self.held():
            self._trusted_until = 0.0
            with contextlib.suppress(ApiError):
                await self._write("")

    async def _renew(self) -> None:
        try:
            await self._write(self._identity)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            # A renewal whose answer was lost leaves our copy out of date.
            self._lease = await self._api.get(LEASE, self._namespace, self._name) or {}
            if self._lease.get("spec", {}).get("holderIdentity", self._identity) != self._identity:
                self._trusted_until = 0.0
                raise LeaseLostError("another operator holds the lease") from error

    async def _write(self, holder: str) -> None:
        started = time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": self._seconds, "renewTime": now}
        if self._lease:
            self._lease = await self._api.replace(LEASE, self._lease | {"spec": spec})
        else:
            metadata = {"namespace": self._namespace, "name": self._name}
            self._lease = await self._api.create(LEASE, {"metadata": metadata, "spec": spec})
        self._trusted_until = started + self._seconds * 0.8 if holder else 0.0
