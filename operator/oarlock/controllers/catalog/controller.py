"""A catalog is Ready once a pod has written to its storage. Then its declared adapters are published, a pod for each.

Deleting the resource removes only those pods: nothing here ever deletes from the storage.
"""

from oarlock.api.catalog import AdapterCatalog, HelperImage, PublishedAdapter
from oarlock.controllers.catalog.tasks import CONTAINER, TASK_LABEL, check_pod, pin_pod, publish_pod, task_of
from oarlock.controllers.causes import cause_of
from oarlock.controllers.pod import Pod, Problem
from oarlock.controllers.runtime import Controller
from oarlock.controllers.statuses import Finding
from oarlock.kube.client import ApiError
from oarlock.kube.kinds import Json

MAX_PUBLISHING = 4
_LOOK_AGAIN_SECONDS = 5

# What a task's pod said on success, why it is failing, or None while it works.
Outcome = str | Problem | None


class CatalogController(Controller[AdapterCatalog]):
    resource = AdapterCatalog

    async def reconcile(self, resource: AdapterCatalog) -> None:
        context = self.context
        images, pins = context.settings.images, sorted(each.name for each in resource.spec.adapters if each.pinned)
        # The operator's image is left out, so that an upgrade doesn't take every catalog out of service for a check.
        settings = task_of(check_pod(resource, images.model_copy(update={"operator": ""})))
        unfinished: set[str] = set()
        if resource.status.checked != settings or not resource.status.is_true("Ready"):
            check = check_pod(resource, images, pins)
            outcome = await self._run(resource, check)
            if isinstance(outcome, str):
                ready = Finding("Ready", True, "StorageChecked", outcome)
                stored = await context.statuses.update(
                    resource, [ready], checked=settings, pinned=pins, image=self._image
                )
                resource = resource.model_copy(update={"status": stored.status})
            else:
                unfinished.add(task_of(check))
                waiting = Finding("Ready", False, "Checking", f"A pod is checking {resource.spec.storage.uri}")
                await context.statuses.update(resource, [_failed("Ready", outcome) if outcome else waiting])
        if not unfinished:
            unfinished = await self._apply_declarations(resource, pins)
        for pod in self._pods(resource):
            task = pod.labels.get(TASK_LABEL)
            if task not in unfinished if task else pod.finished:  # The others are those of `oarlock adapters`.
                await context.pods.delete(pod)
        if unfinished:
            context.wake(resource, _LOOK_AGAIN_SECONDS)  # Some causes show only in events.

    @property
    def _image(self) -> HelperImage:
        images = self.context.settings.images
        return HelperImage(name=images.operator, pull_policy=images.pull_policy)

    async def _apply_declarations(self, catalog: AdapterCatalog, pins: list[str]) -> set[str]:
        """Returns the tasks that are still under way. One bad source doesn't keep the others, or training, waiting."""
        images = self.context.settings.images
        before = {(each.name, each.source): each for each in catalog.status.adapters}
        started = {pod.labels.get(TASK_LABEL) for pod in self._pods(catalog)}
        sourced = [(adapter, adapter.source) for adapter in catalog.spec.adapters if adapter.source]
        published: list[PublishedAdapter] = []
        failures: list[Problem] = []
        unfinished: set[str] = set()

        async def run(pod: Json, what: str) -> str | None:
            outcome = await self._run(catalog, pod)
            if isinstance(outcome, str):
                return outcome
            unfinished.add(task_of(pod))
            if outcome:
                failures.append(Problem(outcome.reason, f"{what}: {outcome.message}"))
            return None

        if pins != catalog.status.pinned and await run(pin_pod(catalog, images, pins), "pinning") is None:
            pins = catalog.status.pinned
        for adapter, source in sourced:
            if done := before.get((adapter.name, source)):
                published.append(done)
                continue
            pod = publish_pod(catalog, adapter, images)
            # A pod that only waits for a node keeps its turn, or all of them would start once there is room.
            failed = sum(failure.reason != "Unschedulable" for failure in failures)
            may_run = task_of(pod) in started or len(unfinished) - failed < MAX_PUBLISHING
            if may_run and (revision := await run(pod, f"adapter {adapter.name}")):
                published.append(PublishedAdapter(name=adapter.name, source=source, revision=revision))
        progress = f"{len(published)} of {len(sourced)} declared adapters are published"
        if failures:
            finding = _failed("Published", Problem(failures[0].reason, "; ".join(each.message for each in failures)))
        else:
            finding = Finding("Published", not unfinished, "Publishing" if unfinished else "Published", progress)
        ready = catalog.status.condition("Ready")
        again = [Finding("Ready", True, ready.reason, ready.message)] if ready and ready.status == "True" else []
        await self.context.statuses.update(
            catalog, [*again, finding], adapters=published, pinned=pins, image=self._image
        )
        return unfinished

    async def _run(self, catalog: AdapterCatalog, manifest: Json) -> Outcome:
        pods = self.context.pods
        pod = next((each for each in self._pods(catalog) if each.labels.get(TASK_LABEL) == task_of(manifest)), None)
        if pod is None:
            try:
                await pods.create(catalog, manifest)
            except ApiError as error:
                if not error.is_refusal:
                    raise
                return Problem("PodRefused", error.cause)
            return None
        container = pod.container(CONTAINER)
        if container and container.exit and container.exit.code == 0:
            return container.exit.message.strip()
        if pod.finished:  # evicted, or lost with its node
            await pods.delete(pod)
            return None
        return await cause_of(pods, pod)

    def _pods(self, catalog: AdapterCatalog) -> list[Pod]:
        return [
            pod for pod in self.context.pods.of(catalog) if pod.controller_uid == catalog.uid and not pod.terminating
        ]


def _failed(condition: str, problem: Problem) -> Finding:
    return Finding(condition, False, problem.reason, problem.message, warning=True)
