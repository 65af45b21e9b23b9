"""Keeps a ServingDeployment's routers, Services, keys and engines as its spec says."""

import secrets
import time

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.causes import cause_of
from oarlock.controllers.ownership import owned
from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.runtime import Context, Controller
from oarlock.controllers.serving import front, names
from oarlock.controllers.serving.conditions import Observation
from oarlock.controllers.serving.engine_pods import revision_of
from oarlock.controllers.serving.engines import Engines, slot_of
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import DEPLOYMENT, NETWORK_POLICY, SECRET, SERVICE

_LOOK_AGAIN_SECONDS = 5
_SECRET_SECONDS = 60
_MAX_DIAGNOSED = 8
_ON_ITS_WAY = ("Binding", "WaitingForPods")


class ServingController(Controller[ServingDeployment]):
    resource = ServingDeployment
    owns = (DEPLOYMENT, NETWORK_POLICY, SERVICE)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._secrets_made: dict[str, tuple[int, float]] = {}  # by uid: for which generation, and when
        context.resources.cache(AdapterCatalog).listen(self._catalog_changed)

    def forget(self, resource: ServingDeployment) -> None:
        self._secrets_made.pop(resource.uid, None)

    async def reconcile(self, resource: ServingDeployment) -> None:
        context = self.context
        catalog, problem = self._catalog_of(resource)
        revision = None if problem else revision_of(resource, catalog, context.settings.images)
        engines = Engines(context, resource, revision)
        if revision:
            problem = await self._ensure_front(resource, catalog)
        if not problem or engines.pods():
            await engines.apply()

        routers = [pod for pod in context.pods.of(resource) if pod.labels.get(names.COMPONENT_LABEL) == names.ROUTER]
        seen = Observation(
            resource,
            revision.name if revision else resource.status.revision,
            engines.pods(),
            routers,
            context.children.get(resource, DEPLOYMENT, names.router_name(resource)),
            problem or await self._problem(resource, engines, routers, revision.name if revision else None),
        )
        findings = seen.findings()
        await context.statuses.update(
            resource,
            findings,
            revision=seen.revision,
            url=front.url(resource),
            api_key_secret=names.api_key_secret(resource),
            prefill=seen.pool("prefill"),
            decode=seen.pool("decode"),
        )
        settled = findings[-1].reason == "Complete"
        context.wake(resource, _SECRET_SECONDS if settled else _LOOK_AGAIN_SECONDS)  # Some causes show only in events.

    def _catalog_of(self, deployment: ServingDeployment) -> tuple[AdapterCatalog | None, Problem | None]:
        """With a problem, nothing is changed: what runs goes on serving."""
        name = deployment.spec.adapter_catalog
        if name is None:
            return None, None
        catalog = self.context.resources.cache(AdapterCatalog).get(deployment.namespace, name)
        if catalog is None:
            return None, Problem("CatalogNotFound", f"There is no AdapterCatalog {name} in this namespace")
        base, model = catalog.spec.base_model, deployment.spec.model.variant_of or deployment.hub_repository
        if model and model.lower() != base.lower():
            hint = f"if it is a copy of that model, set model.variantOf to {base}"
            return None, Problem("CatalogMismatch", f"AdapterCatalog {name} is for {base}, not {model}; {hint}")
        # Engines are replaced also while a catalog that they have been using is checked again.
        if not catalog.status.is_true("Ready") and not self.context.pods.of(deployment):
            ready = catalog.status.condition("Ready")
            cause = f": {ready.message}" if ready else ""
            return None, Problem("CatalogNotReady", f"AdapterCatalog {name} is not Ready{cause}")
        return catalog, None

    def _catalog_changed(self, before: AdapterCatalog | None, after: AdapterCatalog | None) -> None:
        if catalog := after or before:
            for deployment in self.context.resources.cache(ServingDeployment):
                if (deployment.namespace, deployment.spec.adapter_catalog) == (catalog.namespace, catalog.name):
                    self.context.wake(deployment)

    async def _ensure_front(self, deployment: ServingDeployment, catalog: AdapterCatalog | None) -> Problem | None:
        children, images = self.context.children, self.context.settings.images
        try:
            await self._ensure_secrets(deployment)
            await children.ensure(deployment, NETWORK_POLICY, front.network_policy(deployment))
            await children.ensure(deployment, SERVICE, front.engines_service(deployment))
            await children.ensure(deployment, SERVICE, front.service(deployment))
            await children.ensure(deployment, DEPLOYMENT, front.routers(deployment, catalog, images))
        except ApiError as error:
            if not error.is_refusal or "has been modified" in error.message:
                raise
            return Problem("NameTaken" if error.status == 409 else "Refused", error.message)
        return None

    async def _ensure_secrets(self, deployment: ServingDeployment) -> None:
        """The operator can't read Secrets. It offers new ones now and then, and those that exist stay as they are."""
        generation, made_at = self._secrets_made.get(deployment.uid, (0, 0))
        if generation == deployment.metadata.generation and time.monotonic() - made_at < _SECRET_SECONDS - 1:
            return
        wanted = {names.token_secret(deployment): "token"}
        if deployment.spec.api_key_secret_ref is None:
            wanted[names.api_key_secret(deployment)] = "api-key"
        for name, key in wanted.items():
            secret = {"metadata": {"name": name}, "stringData": {key: f"oar-{secrets.token_urlsafe(32)}"}}
            try:
                await self.context.api.create(SECRET, owned(deployment, secret))
            except ApiError as error:
                # Admission comes first, so a full quota refuses even a Secret that exists.
                if error.status != 409 and not (error.status == 403 and deployment.status.is_true("Ready")):
                    raise
        self._secrets_made[deployment.uid] = (deployment.metadata.generation, time.monotonic())

    async def _problem(
        self, deployment: ServingDeployment, engines: Engines, routers: list[Pod], revision: str | None
    ) -> Problem | None:
        starting = [pod for pod in engines.pods() if pod.node and slot_of(pod).revision == revision] + routers
        for pod in [pod for pod in starting if pod.active and not pod.ready][:_MAX_DIAGNOSED]:
            if problem := await cause_of(self.context.pods, pod):
                return problem
        for gang in engines.gangs.values():
            if gang.scheduled and not gang.scheduled.holds and gang.scheduled.reason not in _ON_ITS_WAY:
                older = any(pod.active and slot_of(pod).revision != revision for pod in engines.pods())
                hint = " The old engines serve meanwhile; deleting one makes room." if older else ""
                return Problem(gang.scheduled.reason, gang.scheduled.message + ("" if gang.refusal else hint))
        routing = self.context.children.get(deployment, DEPLOYMENT, names.router_name(deployment)) or {}
        for condition in routing.get("status", {}).get("conditions", ()):
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
                return Problem("PodRefused", f"The API server refuses the router's pods: {condition['message']}")
        return None
