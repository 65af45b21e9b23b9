"""The API server as plain JSON.

The `kubernetes` client turns each reply into models, which costs several times what the request does. A scheduler
makes thousands of requests a second and reads a few fields of each reply.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Literal, Self

import aiohttp
import orjson
from prometheus_client import Counter

from oarlock.kube.connection import Connection
from oarlock.kube.kinds import Json, Kind

REQUESTS = Counter("oarlock_api_requests", "Requests to the API server.", ["method", "resource", "code"])

MAX_IN_FLIGHT = 64
PAGE_SIZE = 500
WATCH_SECONDS = 60
STALLED_AFTER = 1.5  # times the length of a watch: the server has ended a healthy one by then
_THROTTLED_ATTEMPTS = 5
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

PatchType = Literal["merge", "strategic-merge", "json"]


class ApiError(Exception):
    """The server's refusal, or status 0 if it gave no answer: such a write may still have happened."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message

    @property
    def cause(self) -> str:
        """The message without the name of the object that was forbidden."""
        return self.message.partition(" is forbidden: ")[2] or self.message

    @property
    def is_refusal(self) -> bool:
        """Whether the server would say the same if asked again at once."""
        return 400 <= self.status < 500 and self.status not in (401, 408, 429)


class Api:
    def __init__(self, connection: Connection, watch_seconds: int = WATCH_SECONDS) -> None:
        self._watch_seconds = watch_seconds
        self._server = connection.server
        self._session = connection.session()
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self.may_write: Callable[[], bool] = lambda: True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @property
    def busy(self) -> bool:
        return self._slots.locked()

    async def quiet(self, patience: float = 1) -> None:
        """Waits until requests no longer queue up, or patience ends. Writes that can wait call this first."""
        for _ in range(int(patience / 0.05)):
            if not self.busy:
                return
            await asyncio.sleep(0.05)

    async def get(self, kind: Kind, namespace: str, name: str) -> Json | None:
        try:
            return await self._json("GET", kind, kind.path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self, kind: Kind, namespace: str = "", selectors: Mapping[str, str] = {}, *, metadata_only: bool = False
    ) -> AsyncIterator[Json]:
        query = {**selectors, "limit": str(PAGE_SIZE)}
        headers = {"Accept": _METADATA_ONLY} if metadata_only else {}
        while True:
            page = await self._json("GET", kind, kind.path(namespace), query=query, headers=headers)
            page["items"] = page.get("items") or []
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def list_all(self, kind: Kind, namespace: str = "", selectors: Mapping[str, str] = {}) -> list[Json]:
        return [item async for page in self.pages(kind, namespace, selectors) for item in page["items"]]

    async def create(self, kind: Kind, manifest: Json) -> Json:
        path = kind.path(manifest.get("metadata", {}).get("namespace", ""))
        body = {"apiVersion": kind.api_version, "kind": kind.name} | manifest
        # Skipping the search for unknown fields saves the server a second parse.
        return await self._json("POST", kind, path, body, query={"fieldValidation": "Ignore"})

    async def post(self, kind: Kind, namespace: str, name: str, subresource: str, body: Json) -> None:
        await self._json("POST", kind, kind.path(namespace, name, subresource), body)

    async def replace(self, kind: Kind, manifest: Json) -> Json:
        metadata = manifest["metadata"]
        path = kind.path(metadata.get("namespace", ""), metadata["name"])
        return await self._json("PUT", kind, path, {"apiVersion": kind.api_version, "kind": kind.name} | manifest)

    async def patch(
        self, kind: Kind, namespace: str, name: str, patch: object, subresource: str = "", type: PatchType = "merge"
    ) -> Json:
        headers = {"Content-Type": f"application/{type}-patch+json"}
        return await self._json("PATCH", kind, kind.path(namespace, name, subresource), patch, headers=headers)

    async def delete(
        self, kind: Kind, namespace: str, name: str, *, uid: str | None = None, grace_seconds: int | None = None
    ) -> Json | None:
        """Returns None if the object, or the one with this uid, is already gone."""
        options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds}
        try:
            return await self._json("DELETE", kind, kind.path(namespace, name), options)
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise

    async def watch(
        self, kind: Kind, namespace: str, since: str, selectors: Mapping[str, str] = {}
    ) -> AsyncIterator[list[Json]]:
        """Yields events in the batches in which they arrive. Ends when the server closes the watch."""
        query = {**selectors, "watch": "true", "allowWatchBookmarks": "true", "resourceVersion": since}
        query["timeoutSeconds"] = str(self._watch_seconds)
        timeout = aiohttp.ClientTimeout(connect=10, sock_read=self._watch_seconds * STALLED_AFTER)
        async with self._open("GET", kind, kind.path(namespace), None, query, {}, timeout) as response:
            if response.status >= 400:
                raise _error(response.status, await response.read())
            partial = b""
            async for chunk in response.content.iter_any():
                *lines, partial = (partial + chunk).split(b"\n")
                yield [orjson.loads(line) for line in lines]
            yield []  # a proper end is a sign of life too

    async def _json(
        self,
        method: str,
        kind: Kind,
        path: str,
        body: object = None,
        query: Mapping[str, str] = {},
        headers: Mapping[str, str] = {},
    ) -> Json:
        data = None if body is None else orjson.dumps(body)
        headers = {"Content-Type": "application/json", **headers}
        attempts = 0
        async with self._slots:
            while True:
                if method != "GET" and not self.may_write():
                    raise ApiError(0, "this operator no longer holds the lease")
                async with self._open(method, kind, path, data, query, headers, _TIMEOUT) as response:
                    reply = await response.read()
                attempts += 1
                if response.status < 400:
                    parsed: Json = orjson.loads(reply)
                    return parsed
                if response.status != 429 or attempts == _THROTTLED_ATTEMPTS:
                    raise _error(response.status, reply)
                await asyncio.sleep(min(float(response.headers.get("Retry-After", 1)), 5))

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        kind: Kind,
        path: str,
        data: bytes | None,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method, self._server + path, data=data, params=query, headers=headers, timeout=timeout
            ) as response:
                REQUESTS.labels(method, kind.plural, response.status).inc()
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or type(error).__name__
            raise ApiError(0, f"no answer from the API server at {self._server}: {cause}") from error


def _error(status: int, reply: bytes) -> ApiError:
    try:
        return ApiError(status, orjson.loads(reply)["message"])
    except (ValueError, KeyError, TypeError):
        return ApiError(status, reply.decode(errors="replace").strip())
