"""torch.distributed.checkpoint's planners and storage for shards in a `Location`, with a checksum on every chunk.

Each rank saves and loads on its own, with no collective, so a save in the background outlives its process group.
"""

import io
import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from oarlock_workers.storage import Location, ObjectNotFound, StorageError
from oarlock_workers.training.checkpoints.manifest import Chunk, Damaged, Manifest, Stored
from oarlock_workers.training.shards import Box, Shard

_FILE_BYTES = 128 << 20  # A file is built in memory.
_READERS = 8

warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


def write_part(location: Location, folder: str, rank: int, shards: dict[str, Shard]) -> Manifest:
    """Returns once everything has been written and read back."""
    writer = _Writer(location, folder, rank)
    with _plain_errors():
        dcp.save(dict(shards), storage_writer=writer, planner=_SavePlanner(), no_dist=True)  # type: ignore[attr-defined]
    return writer.manifest


def read_into(location: Location, folder: str, manifest: Manifest, shards: dict[str, Shard]) -> None:
    reader = _Reader(location, folder, manifest)
    with _plain_errors():
        dcp.load(dict(shards), storage_reader=reader, planner=_LoadPlanner(), no_dist=True)  # type: ignore[attr-defined]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as wrapped:  # type: ignore[attr-defined]
        raise next(iter(wrapped.failures.values()))[0] from None


def _chunk(box: Box) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.size))


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _SavePlanner(planner.SavePlanner):
    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: metadata.StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        self._shards: dict[str, Shard] = state_dict

    def create_local_plan(self) -> planner.SavePlan:
        return planner.SavePlan(
            [
                planner.WriteItem(
                    metadata.MetadataIndex(key, shard.box.start),
                    planner.WriteItemType.SHARD,
                    tensor_data=planner.TensorWriteData(
                        _chunk(shard.box), metadata.TensorProperties(shard.tensor.dtype), torch.Size(shard.shape)
                    ),
                )
                for key, shard in self._shards.items()
            ]
        )

    def create_global_plan(self, all_plans: list[planner.SavePlan]) -> tuple[list[planner.SavePlan], metadata.Metadata]:
        return all_plans, metadata.Metadata({})

    def finish_plan(self, new_plan: planner.SavePlan) -> planner.SavePlan:
        return new_plan

    def resolve_data(self, write_item: planner.WriteItem) -> torch.Tensor:
        return self._shards[write_item.index.fqn].tensor.clone()  # torch.save would write a view's whole buffer.


class _LoadPlanner(planner.LoadPlanner):
    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: metadata.Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        assert metadata is not None
        self._shards: dict[str, Shard] = state_dict
        self._stored: dict[str, Any] = metadata.state_dict_metadata

    def create_local_plan(self) -> planner.LoadPlan:
        return planner.LoadPlan(
            [
                item
                for key, shard in self._shards.items()
                if not shard.box.empty
                for item in create_read_items_for_chunk_list(key, self._stored[key], [_chunk(shard.box)])
            ]
        )

    def create_global_plan(self, global_plan: list[planner.LoadPlan]) -> list[planner.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: planner.LoadPlan) -> planner.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: planner.ReadItem, value: io.BytesIO) -> None:
        raise TypeError("a checkpoint holds only tensors")

    def resolve_tensor(self, read_item: planner.ReadItem) -> torch.Tensor:
        within = Box(tuple(read_item.dest_offsets), tuple(read_item.lengths))
        return Shard.whole(self._shards[read_item.dest_index.fqn].tensor).part(within)

    def commit_tensor(self, read_item: planner.ReadItem, tensor: torch.Tensor) -> None:
        pass


class _InFolder:
    """What torch asks of a storage beyond reading and writing: nothing needs doing for one rank and a known folder."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_InFolder, dcp.StorageWriter):  # type: ignore[name-defined, misc]
    def __init__(self, location: Location, folder: str, rank: int) -> None:
        self._location, self._folder, self._rank = location, folder, rank
        self.manifest = Manifest()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: planner.SavePlan, planner: planner.SavePlanner) -> Future[list[WriteResult]]:
        content, number = io.BytesIO(), 0
        for item in plan.items:
            assert item.tensor_data is not None
            file, offset, tensor = f"__{self._rank}_{number}.distcp", content.tell(), planner.resolve_data(item)
            torch.save(tensor, content)
            chunk = Chunk(
                start=item.tensor_data.chunk.offsets,
                size=item.tensor_data.chunk.sizes,
                file=file,
                offset=offset,
                length=content.tell() - offset,
                crc32=zlib.crc32(content.getbuffer()[offset:]),
            )
            dtype = str(item.tensor_data.properties.dtype).removeprefix("torch.")
            self.manifest.tensors[item.index.fqn] = Stored(shape=[*item.tensor_data.size], dtype=dtype, chunks=[chunk])
            if content.tell() >= _FILE_BYTES or item is plan.items[-1]:
                self._write_verified(f"{self._folder}/{file}", content.getbuffer())
                content, number = io.BytesIO(), number + 1
        return _done([])

    def _write_verified(self, key: str, content: memoryview) -> None:
        self._location.write(key, content)
        found = 0
        for piece in self._location.stream(key):
            found = zlib.crc32(piece, found)
        if found != zlib.crc32(content):
            raise StorageError(f"{self._location.uri}/{key} reads back differently from how it was written")

    def finish(self, metadata: metadata.Metadata, results: list[list[WriteResult]]) -> None:
        pass


class _Reader(_InFolder, dcp.StorageReader):  # type: ignore[name-defined, misc]
    def __init__(self, location: Location, folder: str, manifest: Manifest) -> None:
        self._location, self._folder, self._manifest = location, folder, manifest

    def read_metadata(self, *args: Any, **kwargs: Any) -> metadata.Metadata:
        return self._manifest.to_metadata()

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: planner.LoadPlan, planner: planner.LoadPlanner) -> Future[None]:
        chunks = {
            metadata.MetadataIndex(key, chunk.start): chunk
            for key, stored in self._manifest.tensors.items()
            for chunk in stored.chunks
        }

        def read(item: Any) -> None:
            stored = Shard.whole(self._read_verified(chunks[item.storage_index], item.storage_index.fqn))
            planner.resolve_tensor(item).copy_(stored.part(Box(tuple(item.storage_offsets), tuple(item.lengths))))

        with ThreadPoolExecutor(_READERS) as pool:
            # A range past the end of a file fails as an outage would, and an outage must not pass for damage.
            ends: dict[str, int] = {}
            for chunk in (chunks[item.storage_index] for item in plan.items):
                ends[chunk.file] = max(ends.get(chunk.file, 0), chunk.offset + chunk.length)
            list(pool.map(self._check_length, ends, ends.values()))
            list(pool.map(read, plan.items))
        return _done(None)

    def _check_length(self, file: str, least: int) -> None:
        try:
            if self._location.size(f"{self._folder}/{file}") < least:
                raise Damaged(f"{file} is cut short")
        except ObjectNotFound:
            raise Damaged(f"{file} is missing") from None

    def _read_verified(self, chunk: Chunk, key: str) -> torch.Tensor:
        content = self._location.read(f"{self._folder}/{chunk.file}", chunk.offset, chunk.offset + chunk.length)
        if zlib.crc32(content) != chunk.crc32:
            raise Damaged(f"{key} in {chunk.file} fails its checksum")
        tensor: torch.Tensor = torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")
        return tensor
