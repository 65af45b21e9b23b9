"""Names, their histories, and the revisions that they point to.

Everything that an entry refers to is written before it, so a kill at any point leaves the catalog whole. No call on
one name reads anything of another, so none slows down as the catalog grows.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from oarlock_workers.adapters import changes, parallel, revisions, transitions
from oarlock_workers.adapters.collect import Collected, Collector, Retention
from oarlock_workers.adapters.copies import Copies, Copy
from oarlock_workers.adapters.log import NameLog, all_names
from oarlock_workers.adapters.peft_folder import CheckedAdapter, check_folder
from oarlock_workers.adapters.records import (
    FORMAT,
    AdapterError,
    CatalogInfo,
    Entry,
    Fenced,
    Lineage,
    Pins,
    UnknownAdapter,
    check_name,
)
from oarlock_workers.adapters.sources import fetched
from oarlock_workers.storage import Location, ObjectNotFound, Objects, StorageError

_INFO_KEY = "catalog.json"
_PINS_KEY = "pins.json"
_MAX_UPLOADS = 20

Source = str | os.PathLike[str]


class _Collected(Exception):
    """`gc` took a slow upload for an abandoned one."""


class Catalog:
    """Calls block, and are safe from any number of threads and processes."""

    def __init__(self, location: Objects) -> None:
        self.location = location

    @classmethod
    def open(cls, uri: str) -> Catalog:
        """The catalog in a folder or at `s3://BUCKET/PREFIX`, with the credentials in the AWS_* variables."""
        catalog = cls(Location(uri))
        catalog.info()
        return catalog

    @classmethod
    def from_env(cls) -> Catalog | None:
        """The catalog that the controller gave this pod, if any."""
        location = Location.from_env("CATALOG")
        return cls(location) if location else None

    def info(self) -> CatalogInfo:
        info = CatalogInfo.read(self.location, _INFO_KEY)
        if info is None:
            raise AdapterError(f"{self.location.uri} holds no catalog: is its AdapterCatalog Ready?")
        if info.format != FORMAT:
            raise AdapterError(f"{self.location.uri} has format {info.format}; this version reads format {FORMAT}")
        return info

    def initialize(self, info: CatalogInfo) -> CatalogInfo:
        """Start a catalog, or take over the one that is there."""
        if self.location.create(_INFO_KEY, info.encode()):
            return info
        found = self.info()
        if found.base_model.lower() != info.base_model.lower():
            raise AdapterError(f"{self.location.uri} holds a catalog for {found.base_model}, not {info.base_model}")
        if info.max_rank < found.max_rank and next(all_names(self.location), None):
            raise AdapterError(f"maxRank can't be lowered: stored adapters may have a rank of up to {found.max_rank}")
        merged = found.but(max_rank=info.max_rank, modules=info.modules or found.modules)
        if merged != found:
            self.location.write(_INFO_KEY, merged.encode())
        return merged

    def publish(
        self,
        name: str,
        source: Source,
        lineage: Lineage | None = None,
        *,
        share: float = 100,
        base_model: str | None = None,
        allowed: Callable[[], bool] = lambda: True,
    ) -> Entry:
        """Add a PEFT folder, or an `hf://` or `s3://` one, as a revision with `share` percent of the traffic.

        With a share of 0 it is only staged. Publishing what is there already changes nothing. `base_model` names the
        model that the adapter was trained on, where the folder's own record is of a copy. `allowed` is asked after the
        upload, right before the commit.
        """
        return self._publish(self.info(), name, source, lineage or Lineage(), share, base_model, allowed)

    def publish_many(
        self,
        sources: Iterable[tuple[str, Source]],
        *,
        share: float = 100,
        base_model: str | None = None,
        threads: int = parallel.THREADS,
    ) -> Iterator[tuple[str, Entry | AdapterError]]:
        """Publishes as it is iterated. An adapter that is refused doesn't stop the others."""
        transitions.check_share(share)
        info = self.info()

        def publish(pair: tuple[str, Source]) -> Entry:
            return self._publish(info, *pair, Lineage(), share, base_model, lambda: True)

        return ((name, result) for (name, _), result in parallel.each(publish, sources, threads))

    def promote(self, name: str, revision: str | None = None, *, share: float = 100) -> Entry:
        """Give `share` percent of the traffic to a revision: by default the canary, or else the staged one."""
        transitions.check_share(share)
        log = NameLog(self.location, name)

        def change(last: Entry) -> Entry:
            transitions.check_exists(name, last)
            state = last.state
            chosen = revision if revision is not None else state.canary.revision if state.canary else state.staged
            if chosen is None:
                raise AdapterError(f"{name} has no canary and no staged revision: name the revision to promote")
            return transitions.promote(last, Copies(log).resolve(state, chosen), share)

        return log.commit(change)

    def rollback(self, name: str, to: str | None = None) -> Entry:
        """Return to the revision `to`. Without it: undo a deletion, end a canary, or go one revision back."""
        log = NameLog(self.location, name)
        return log.commit(
            lambda last: transitions.rollback(name, last, None if to is None else Copies(log).resolve(last.state, to))
        )

    def delete(self, name: str) -> Entry:
        """The name stops answering. Its files stay, and `rollback` brings it back, until `gc` removes them."""
        return NameLog(self.location, name).commit(lambda last: transitions.delete(name, last))

    def fence(self, name: str, lineage: Lineage) -> Entry:
        """From now on, refuse the older generations of the job that `lineage` names."""
        log = NameLog(self.location, name)
        return log.commit(lambda last: transitions.fence(last, lineage), log.begin())

    def reject(self, name: str, decided: int, revision: str, cause: str, instead: str | None) -> Entry:
        """Record that a revision fails, and leave it for `instead`, unless traffic has moved since entry `decided`."""
        log = NameLog(self.location, name)
        return log.commit(lambda last: transitions.reject(last, decided, revision, cause, instead))

    def gc(
        self, retention: Retention | None = None, names: Iterable[str] | None = None, *, dry_run: bool = False
    ) -> Iterator[tuple[str, Collected | AdapterError]]:
        """Removes, as it is iterated, the revisions of `names` (by default all) that nothing needs."""
        self.info()

        def collect(name: str) -> Collected:
            log = NameLog(self.location, name)
            if names is not None and not log.last().sequence and not Copies(log).holdings().copies:
                raise UnknownAdapter(f"there is no adapter {name}")
            return Collector(log, retention or Retention()).run(dry_run=dry_run)

        return parallel.each(collect, all_names(self.location) if names is None else names)

    def current(self, name: str) -> Entry:
        """The name's last entry, whose `state` says what serves."""
        last = NameLog(self.location, name).last()
        transitions.check_exists(name, last)
        return last

    def resolve(self, name: str, revision: str | None = None) -> str:
        """The digest of the current revision, or of the one of this name that starts with `revision`."""
        state = self.current(name).state
        if revision is not None:
            return Copies(NameLog(self.location, name)).resolve(state, revision)
        if state.current is None:
            raise UnknownAdapter(f"the adapter {name} has only a staged revision")
        return state.current

    def note_use(self, name: str, revision: str) -> None:
        """Keeps `gc` off a revision for a while. Resolve it again afterwards, to be sure that it wasn't too late."""
        Copies(NameLog(self.location, name)).note_use(revision)

    def history(self, name: str) -> Iterator[Entry]:
        """Newest first; also of a deleted name."""
        log = NameLog(self.location, name)
        last = log.last()
        if not last.sequence:
            raise UnknownAdapter(f"there is no adapter {name}")
        return log.back_from(last)

    def names(self, prefix: str = "", *, scan: int | None = None) -> Iterator[tuple[str, Entry]]:
        """The names with their last entries, streamed in no order. `scan` bounds how many are looked at."""
        found = (name for name in itertools.islice(all_names(self.location), scan) if name.startswith(prefix))
        for name, last in parallel.each(self.current, found):
            if isinstance(last, Entry):
                yield name, last
            elif not isinstance(last, UnknownAdapter):
                raise last

    def pins(self) -> tuple[str, ...]:
        """The names that every engine keeps loaded."""
        return (Pins.read(self.location, _PINS_KEY) or Pins()).names

    def set_pins(self, names: Iterable[str]) -> None:
        pins = Pins(names=tuple(sorted(set(names))))
        for name in pins.names:
            check_name(name)
        self.location.write(_PINS_KEY, pins.encode())
        changes.announce(self.location, None)

    def download(self, revision: str, folder: Path) -> None:
        """Make `folder`, a verified PEFT folder of the revision with this whole digest."""
        revisions.download(self.location, revisions.find(self.location, revision), folder)

    def _publish(
        self,
        info: CatalogInfo,
        name: str,
        source: Source,
        lineage: Lineage,
        share: float,
        base_model: str | None,
        allowed: Callable[[], bool],
    ) -> Entry:
        log = NameLog(self.location, name)
        transitions.check_share(share)
        if lineage.loss is not None and not math.isfinite(lineage.loss):
            raise AdapterError(f"the loss is {lineage.loss}: an adapter that diverged is not published")
        with fetched(source) as found:
            adapter = check_folder(found.folder, info, base_model)
            origin = lineage.but(source=found.address or lineage.source)
            for _ in range(_MAX_UPLOADS):
                try:
                    return _upload_and_commit(log, adapter, origin, share, allowed)
                except (_Collected, ObjectNotFound):
                    continue
                except OSError as error:
                    raise AdapterError(f"can't read {adapter.weights}: {error.strerror}") from None
        raise AdapterError(f"gc keeps removing the upload of {name} before it ends: give gc a longer grace")


def _upload_and_commit(
    log: NameLog, adapter: CheckedAdapter, lineage: Lineage, share: float, allowed: Callable[[], bool]
) -> Entry:
    start, copies = log.begin(), Copies(log)
    transitions.check_may_publish(start, lineage, share)
    if transitions.is_published(start, adapter.revision, share, declared=lineage.declared):
        return start.unchanged(adapter.revision)
    copy, marked = Copy.after(start, adapter.revision), start.sequence + 1

    def change(last: Entry) -> Entry:
        nonlocal marked
        entry = transitions.publish(last, copy.revision, copy.upload, lineage, share)
        if not copy.is_alive(entry.state):
            raise _Collected
        if marked != entry.sequence:
            copies.mark(copy, marked := entry.sequence)
        return entry

    copies.mark(copy, marked)
    try:
        revisions.upload(log.objects, copy.revision, copy.upload, adapter.config, adapter.weights)
        if not allowed():
            raise Fenced(f"generation {lineage.generation} of job {lineage.job} has ended")
    except (AdapterError, ObjectNotFound):
        copies.remove(copy)
        raise
    except StorageError:
        if copy.is_alive(log.last().state):
            raise
        copies.remove(copy)
        raise _Collected from None
    try:
        return log.commit(change, start)
    except (Fenced, _Collected):  # After any other error the commit may have happened, so the copy is left to gc.
        copies.remove(copy)
        raise
