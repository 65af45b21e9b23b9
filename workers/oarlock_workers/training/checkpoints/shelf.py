"""The checkpoints under one address: one folder each, which counts only once its manifest is written."""

import pickle
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress

from oarlock_workers.storage import Location, ObjectNotFound, StorageError
from oarlock_workers.training.checkpoints import files
from oarlock_workers.training.checkpoints.manifest import Damaged, Manifest
from oarlock_workers.training.group import as_bytes
from oarlock_workers.training.shards import Box, Holding, Shard, Spec, cover

MANIFEST = "manifest.json"
EXTRAS = "oarlock.extras"
_DAMAGED = "damaged"
_FOLDER = re.compile(r"step-(\d{10,})-[0-9a-f]{8}-\d+")


def folder_name(step: int, token: str, attempt: int) -> str:
    """No two saves share a folder, so none can tear another, not even one by a worker that was fenced out."""
    return f"step-{step:010d}-{token}-{attempt}"


def step_of(folder: str) -> int:
    return int(folder.split("-")[1])


class Shelf:
    def __init__(self, location: Location) -> None:
        self.location = location

    def committed(self) -> list[str]:
        """Newest first."""
        return [folder for folder in self._folders() if self._has(folder, MANIFEST)]

    def write_part(self, folder: str, rank: int, shards: dict[str, Shard]) -> None:
        part = files.write_part(self.location, folder, rank, shards)
        self.location.write(f"{folder}/parts/{rank}.json", part.encode())

    def commit(self, folder: str, ranks: int) -> bool:
        """False while some rank's part is missing."""
        keys = [f"{folder}/parts/{rank}.json" for rank in range(ranks)]
        if not set(keys) <= set(self.location.keys(f"{folder}/parts")):
            return False
        manifest = Manifest.merge(Manifest.decode(self.location.read(key), key) for key in keys)
        self.location.write(f"{folder}/.metadata", pickle.dumps(manifest.to_metadata()))
        self.location.write(f"{folder}/{MANIFEST}", manifest.encode())
        Manifest.decode(self.location.read(f"{folder}/{MANIFEST}"), folder)
        return True

    def load(self, folder: str, needs: Callable[[dict[str, Spec]], dict[str, Box]]) -> Holding:
        manifest = Manifest.decode(self.location.read(f"{folder}/{MANIFEST}"), f"{self.location.uri}/{folder}")
        specs = {key: stored.spec for key, stored in manifest.tensors.items()}
        extras = specs.pop(EXTRAS)
        shards = {key: Shard.allocate(specs[key], box) for key, box in needs(specs).items()}
        shards[EXTRAS] = Shard.allocate(extras, Box.whole(extras.shape))
        for key, shard in shards.items():
            if cover(shard.box, ((0, Box(chunk.start, chunk.size)) for chunk in manifest.tensors[key].chunks)) is None:
                raise Damaged(f"part of {key} is missing")
        files.read_into(self.location, folder, manifest, shards)
        return Holding(step_of(folder), shards, as_bytes(shards.pop(EXTRAS).tensor))

    def mark_damaged(self, folder: str, cause: str) -> None:
        """So that it doesn't take a good one's place among those kept."""
        with suppress(StorageError):
            self.location.write(f"{folder}/{_DAMAGED}", cause.encode())

    def prune(self, newest: str, keep: int) -> None:
        """Deletes only what is older than `newest`, which has just been verified."""
        older = [folder for folder in self._folders() if step_of(folder) < step_of(newest)]
        good = [folder for folder in older if self._has(folder, MANIFEST) and not self._has(folder, _DAMAGED)]
        self._delete(set(older) - set(good[: keep - 1]))

    def sweep(self, failed: str) -> None:
        """Deletes a failed save and its generation's earlier ones, which may be what fills the disk."""
        token = failed.split("-")[2]
        earlier = [each for each in self._folders() if f"-{token}-" in each and step_of(each) <= step_of(failed)]
        self._delete(folder for folder in earlier if not self._has(folder, MANIFEST))

    def _delete(self, folders: Iterable[str]) -> None:
        for folder in folders:
            self.location.delete(f"{folder}/{MANIFEST}")
            if self.location.path is not None:  # Also takes empty folders, and files that a crash left half written.
                shutil.rmtree(self.location.path / folder, ignore_errors=True)
            for key in list(self.location.keys(folder)):
                self.location.delete(key)

    def _folders(self) -> list[str]:
        return sorted(filter(_FOLDER.fullmatch, self.location.folders()), key=step_of, reverse=True)

    def _has(self, folder: str, name: str) -> bool:
        try:
            self.location.size(f"{folder}/{name}")
        except ObjectNotFound:
            return False
        return True
