"""Catalogs to test on, and a storage that can be watched and held up."""

import os
import signal
from datetime import timedelta

from oarlock_workers.adapters import Catalog, CatalogInfo, Retention
from oarlock_workers.storage import Location
from tests.adapters.folders import BASE, MODULES

INFO = CatalogInfo(base_model=BASE, modules=MODULES)


class Spied(Location):
    """`before_read` and `before_write` get each key, and may block or raise."""

    def __init__(self, uri, **options):
        super().__init__(uri, **options)
        self.reads, self.writes = [], []
        self.before_read = self.before_write = lambda key: None

    def read(self, key, *span):
        return super().read(self._reading(key), *span)

    def stream(self, key):
        return super().stream(self._reading(key))

    def walk(self, folder=""):
        return super().walk(self._reading(folder))

    def _reading(self, key):
        self.reads.append(key)
        self.before_read(key)
        return key

    def _writing(self, key):
        self.writes.append(key)
        self.before_write(key)
        return super()._writing(key)


def new_catalog(uri, location=Location, **options):
    catalog = Catalog(location(str(uri), **options))
    catalog.initialize(INFO)
    return catalog


def collect(catalog, name="billing", *, keep=0, grace=timedelta(0), **options):
    return dict(catalog.gc(Retention(keep, grace), **options))[name]


def stored(catalog):
    return {key.split("/")[2] for key in catalog.location.keys("revisions")}


def publish_until_killed(uri, environ, folder, die_at):
    location = Spied(uri, environ=environ)
    location.before_write = lambda _: len(location.writes) > die_at and os.kill(os.getpid(), signal.SIGKILL)
    Catalog(location).publish("billing", folder)
