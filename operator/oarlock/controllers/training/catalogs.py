"""A job that publishes waits for its catalog, so that it doesn't train for hours with nowhere to put the result."""

from oarlock.api.catalog import AdapterCatalog
from oarlock.api.training import TrainingJob
from oarlock.controllers.runtime import Context
from oarlock.controllers.statuses import Finding


class Catalogs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache = context.resources.cache(AdapterCatalog)
        self._waiting: dict[str, tuple[str, str]] = {}
        self._cache.listen(self._changed)

    def find(self, job: TrainingJob, *, started: bool) -> tuple[AdapterCatalog | None, Finding | None]:
        """The catalog, or what keeps the job from making pods. One that has started needs only its address."""
        self.forget(job)
        if not job.spec.publish:
            return None, None
        name = job.spec.publish.catalog
        catalog = self._cache.get(job.namespace, name)
        if catalog and (started or catalog.status.is_true("Ready")):
            return catalog, None
        self._waiting[job.uid] = job.namespace, name
        if not catalog:
            return None, Finding("Scheduled", False, "CatalogNotFound", f"There is no AdapterCatalog {name}", True)
        ready = catalog.status.condition("Ready")
        cause = f": {ready.message}" if ready and ready.message else ""
        return None, Finding("Scheduled", False, "CatalogNotReady", f"AdapterCatalog {name} is not ready{cause}")

    def forget(self, job: TrainingJob) -> None:
        self._waiting.pop(job.uid, None)

    def _changed(self, _: AdapterCatalog | None, catalog: AdapterCatalog | None) -> None:
        for uid, wanted in self._waiting.items():
            if catalog and wanted == (catalog.namespace, catalog.name):
                self._context.queue.add(uid)
