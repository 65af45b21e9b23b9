"""Reaches a catalog's storage through a pod in its namespace.

A volume can't be mounted from outside the cluster, and a bucket may be private to it. So the user starts a pod that has
the storage, and runs a command in it, both with their own rights. Whoever may do that could reach the storage already.
The operator takes no part, nothing listens on a port, and no credential leaves the cluster.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from oarlock.adapters.channel import tunnel_to
from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.catalog.tasks import CONTAINER, access_pod
from oarlock.controllers.ownership import OWNER_LABEL
from oarlock.controllers.pod import reduce_pod
from oarlock.controllers.serving.names import COMPONENT_LABEL, ROUTER
from oarlock.kube.client import Api, ApiError
from oarlock.kube.connection import Connection
from oarlock.kube.kinds import EVENT, POD, kind_of
from oarlock_workers.adapters import AdapterError, Catalog
from oarlock_workers.adapters.tunnel import Tunnel
from oarlock_workers.storage import StorageError

_START_SECONDS = 180
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def connect(
    name: str | None = None,
    *,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: Path | None = None,
    urgent: bool = False,
) -> Iterator[Catalog]:
    """The AdapterCatalog `name`, or the namespace's only one.

    `urgent` uses the pod of a running router, where there is one, and so waits for no pod to start. That is for small
    changes such as a rollback: uploads would compete with the router's traffic.
    """
    connection = Connection.load(kubeconfig, context)
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    opening = stack.enter_async_context(_tunnel(connection, namespace or connection.namespace, name, urgent))
    opened = asyncio.run_coroutine_threadsafe(opening, loop)
    try:
        catalog = Catalog(opened.result())
        catalog.info()
        yield catalog
    finally:
        opened.cancel()
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.asynccontextmanager
async def _tunnel(connection: Connection, namespace: str, name: str | None, urgent: bool) -> AsyncIterator[Tunnel]:
    async with Api(connection) as api, contextlib.AsyncExitStack() as stack:
        catalog = await _find(api, namespace, name)

        async def through(pod: str, container: str) -> Tunnel:
            uri = catalog.spec.storage.uri
            return await stack.enter_async_context(tunnel_to(connection, namespace, pod, container, uri))

        tunnel = None
        with contextlib.suppress(ApiError, StorageError):
            if urgent and (router := await _router_pod(api, catalog)):
                tunnel = await through(router, ROUTER)
        if tunnel is None:
            pod = await _running_pod(api, catalog)
            try:
                tunnel = await through(pod, CONTAINER)
            except (ApiError, StorageError) as error:
                if isinstance(error, ApiError) and error.status == 403:
                    raise
                await asyncio.sleep(2)  # The pod may have just reached the end of its idle time.
                tunnel = await through(await _running_pod(api, catalog), CONTAINER)
        yield tunnel


async def _find(api: Api, namespace: str, name: str | None) -> AdapterCatalog:
    kind = kind_of(AdapterCatalog)
    if name is None:
        found = await api.list_all(kind, namespace)
    else:
        found = [raw] if (raw := await api.get(kind, namespace, name)) else []
    if not found:
        raise AdapterError(f"there is no AdapterCatalog {f'{name} ' if name else ''}in the namespace {namespace}")
    if len(found) > 1:
        names = ", ".join(each["metadata"]["name"] for each in found[:20])
        raise AdapterError(f"the namespace {namespace} has several catalogs; name one of {names}")
    return AdapterCatalog.model_validate(found[0])


async def _router_pod(api: Api, catalog: AdapterCatalog) -> str | None:
    for raw in await api.list_all(kind_of(ServingDeployment), catalog.namespace):
        if raw["spec"].get("adapterCatalog") != catalog.name:
            continue
        selector = f"{OWNER_LABEL}={raw['metadata']['uid']},{COMPONENT_LABEL}={ROUTER}"
        for pod in await api.list_all(POD, catalog.namespace, {"labelSelector": selector}):
            command = (part for container in pod["spec"]["containers"] for part in container.get("command", ()))
            # During a rollout, a router may still have the catalog that the deployment named before.
            if (seen := reduce_pod(pod)).ready and seen.active and f"--catalog={catalog.spec.storage.uri}" in command:
                return seen.name
    return None


async def _running_pod(api: Api, catalog: AdapterCatalog) -> str:
    if catalog.status.image is None:
        ready = catalog.status.condition("Ready")
        raise AdapterError(f"AdapterCatalog {catalog.name} is not Ready" + (f": {ready.message}" if ready else " yet"))
    manifest = access_pod(catalog, catalog.status.image)
    namespace, name = catalog.namespace, str(manifest["metadata"]["name"])
    deadline, uid, may_replace = time.monotonic() + _START_SECONDS, "", True
    while time.monotonic() < deadline:
        if (raw := await api.get(POD, namespace, name)) is None:
            may_replace = False
            try:
                await api.create(POD, manifest)
            except ApiError as error:
                if error.status != 409:
                    raise
            continue
        pod, container = reduce_pod(raw), reduce_pod(raw).container(CONTAINER)
        uid = pod.uid
        if pod.active and container and container.running:
            return name
        if (pod.finished or pod.problem()) and not pod.terminating:
            await api.delete(POD, namespace, name, uid=uid, grace_seconds=0)
            if (problem := pod.problem()) and not may_replace:
                raise AdapterError(f"the pod that opens the storage can't start: {problem.message}")
        await asyncio.sleep(_POLL_SECONDS)
    raise AdapterError(f"the pod {name} didn't start in {_START_SECONDS} s{await _last_warning(api, namespace, uid)}")


async def _last_warning(api: Api, namespace: str, uid: str) -> str:
    with contextlib.suppress(ApiError):
        if events := await api.list_all(EVENT, namespace, {"fieldSelector": f"involvedObject.uid={uid},type=Warning"}):
            return f": {events[-1]['message']}"
    return ""
