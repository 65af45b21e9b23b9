"""Keeps a ServingDeployment's routers, Services, keys and engines as its spec says."""

import secrets
import time

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.serving import ServingDeployment
from oarlock.controllers.autoscaling.loop import Autoscalers
from oarlock.controllers.autoscaling.warm_nodes import keep_warm
from oarlock.controllers.ownership import OWNER_LABEL, owned
from oarlock.controllers.pod import Problem
from oarlock.controllers.runtime import Context, Controller
from oarlock.controllers.serving import front, names
from oarlock.controllers.serving.conditions import COMPLETE, Observation
from oarlock.controllers.serving.engines import Engines, pool_bounds
from oarlock.controllers.serving.pinning import pinned_model
from oarlock.controllers.serving.replicas import drain_taints, pod_groups
from oarlock.controllers.serving.revisions import Revision
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import CONTROLLER_REVISION, DEPLOYMENT, DISRUPTION_BUDGET, NETWORK_POLICY, SECRET, SERVICE, Json

_LOOK_AGAIN_SECONDS = 5
_SECRET_SECONDS = 60
_REFUSED = "Refused"


class ServingController(Controller[ServingDeployment]):
    resource = ServingDeployment
    owns = (CONTROLLER_REVISION, DEPLOYMENT, DISRUPTION_BUDGET, NETWORK_POLICY, SERVICE)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._secrets_made: dict[str, tuple[int, float]] = {}  # by uid: for which generation, and when
        self._autoscalers = Autoscalers(context)
        context.resources.cache(AdapterCatalog).listen(self._catalog_changed)
        context.nodes.listen(self._node_changed)

    def forget(self, resource: ServingDeployment) -> None:
        self._secrets_made.pop(resource.uid, None)
        self._autoscalers.forget(resource)

    async def reconcile(self, resource: ServingDeployment) -> None:
        context = self.context
        stable = Revision.stable(context.children, resource)
        try:
            target, problem = await self._prepare(resource)
        except ApiError:
            Engines(context, resource, None, None)  # The scheduler must know the running gangs, come what may.
            raise
        engines = Engines(context, resource, target, stable)
        failure = await engines.apply()

        seen = Observation(
            resource,
            target.name if target else None,
            pod_groups(context, resource),
            [*engines.gangs.values()],
            [pod for pod in context.pods.of(resource) if pod.labels.get(names.COMPONENT_LABEL) == names.ROUTER],
            context.children.get(resource, DEPLOYMENT, names.router_name(resource)),
        )
        findings = seen.findings(problem or failure or await seen.problem(context.pods))
        proven = target if engines.plan.works and not seen.has_older and any(e.ready for e in seen.replicas) else None
        if proven:
            await proven.store(context.children, resource)
        await context.statuses.update(
            resource,
            findings,
            revision=seen.revision,
            stable_revision=proven.name if proven else resource.status.stable_revision,
            url=front.url(resource),
            api_key_secret=names.api_key_secret(resource),
            prefill=seen.pool("prefill"),
            decode=seen.pool("decode"),
            selector=names.decode_selector(resource),
            warm_nodes=await keep_warm(context, resource, target),
        )
        await self._autoscalers.reconcile(resource, target or stable)
        if proven and stable and stable.name != proven.name:
            await context.children.delete(resource, CONTROLLER_REVISION, f"{resource.name}-{stable.name}")
        if findings[-1].reason != COMPLETE:
            context.wake(resource, _LOOK_AGAIN_SECONDS)  # Some causes show only in events.

    async def _prepare(self, deployment: ServingDeployment) -> tuple[Revision | None, Problem | None]:
        """The revision that the spec asks for. Until there is one, what runs goes on serving."""
        model = await pinned_model(self.context, deployment)
        catalog, problem = self._catalog_of(deployment)
        problem = problem or await self._ensure_front(deployment, catalog)
        if isinstance(model, Problem):
            return None, model
        if model is None or (problem and (problem.reason != _REFUSED or not pod_groups(self.context, deployment))):
            return None, problem
        return Revision.of(deployment, model, catalog, self.context.settings.images), problem

    def _node_changed(self, before: Json | None, after: Json | None) -> None:
        if before and after and drain_taints(before) != drain_taints(after):
            for pod in self.context.pods.cache:
                if pod.node == after["metadata"]["name"] and names.VLLM_LABEL in pod.labels:
                    self.context.queue.add(pod.labels.get(OWNER_LABEL, ""))

    def _catalog_of(self, deployment: ServingDeployment) -> tuple[AdapterCatalog | None, Problem | None]:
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
        if not catalog.status.is_true("Ready") and not pod_groups(self.context, deployment):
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
        children, settings = self.context.children, self.context.settings
        try:
            await self._ensure_secrets(deployment)
            await children.ensure(deployment, NETWORK_POLICY, front.network_policy(deployment, settings))
            await children.ensure(deployment, SERVICE, front.engines_service(deployment))
            await children.ensure(deployment, SERVICE, front.service(deployment))
            await children.ensure(deployment, DEPLOYMENT, front.routers(deployment, catalog, settings.images))
            await children.ensure(deployment, DISRUPTION_BUDGET, front.router_budget(deployment))
            for pool, bounds in pool_bounds(deployment).items():
                await children.ensure(deployment, DISRUPTION_BUDGET, front.pool_budget(deployment, pool, bounds))
            if deployment.spec.prefill is None:
                await children.delete(deployment, DISRUPTION_BUDGET, f"{deployment.name}-prefill")
            if any(pool.nodes_per_replica > 1 for pool in deployment.pools.values()):
                await children.ensure(deployment, SERVICE, front.nodes_service(deployment))
        except ApiError as error:
            if not error.is_refusal or "has been modified" in error.message:
                raise
            return Problem("NameTaken" if error.status == 409 else _REFUSED, error.message)
        return None

    async def _ensure_secrets(self, deployment: ServingDeployment) -> None:
        """The operator can't read Secrets. It offers new ones while pods may lack them, and those that exist stay."""
        generation, made_at = self._secrets_made.get(deployment.uid, (0, 0))
        progress = deployment.status.condition("Progressing")
        due = progress and progress.reason != COMPLETE and time.monotonic() - made_at >= _SECRET_SECONDS
        if generation == deployment.metadata.generation and not due:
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
