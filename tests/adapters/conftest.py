import pytest

from oarlock_workers import storage
from tests.adapters.catalogs import Spied, new_catalog
from tests.adapters.folders import peft_folder
from tests.router.rig import rig_in


@pytest.fixture(autouse=True)
def _unsynced(monkeypatch):
    """No test here cuts the power, and on a busy disk syncing takes most of their time."""
    monkeypatch.setattr(storage, "_sync", lambda path: None)


@pytest.fixture
def catalog(tmp_path):
    return new_catalog(tmp_path / "catalog", Spied)


@pytest.fixture
def publish(catalog, tmp_path):
    """Publishes the adapter that a seed stands for, and returns its digest."""

    def publish(seed, lineage=None, name="billing", **options):
        return catalog.publish(name, peft_folder(tmp_path / f"seed-{seed}", seed), lineage, **options).revision

    return publish


@pytest.fixture
async def rig(tmp_path):
    async with rig_in(tmp_path) as rig:
        yield rig
