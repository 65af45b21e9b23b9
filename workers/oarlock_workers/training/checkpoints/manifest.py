"""What a checkpoint holds and where. This, not the pickled `.metadata` that other tools use, is what Oarlock reads."""

import zlib
from collections.abc import Iterable
from typing import Annotated

import orjson
import torch
from pydantic import BaseModel, NonNegativeInt, StringConstraints
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from oarlock_workers.training.errors import TrainingError
from oarlock_workers.training.shards import Spec

FORMAT = 1


class Damaged(Exception):
    """The storage answers, but what it holds is not what was written."""


class Chunk(BaseModel):
    start: tuple[NonNegativeInt, ...]
    size: tuple[NonNegativeInt, ...]
    file: Annotated[str, StringConstraints(pattern=r"^__\d+_\d+\.distcp$")]
    offset: NonNegativeInt
    length: NonNegativeInt
    crc32: int


class Stored(BaseModel):
    shape: list[NonNegativeInt]
    dtype: str
    chunks: list[Chunk]

    @property
    def spec(self) -> Spec:
        return Spec.from_json(self.shape, self.dtype)


class Manifest(BaseModel):
    """A whole checkpoint's, or one rank's part of it."""

    tensors: dict[str, Stored] = {}

    def encode(self) -> bytes:
        tensors = self.model_dump(mode="json")["tensors"]
        return orjson.dumps({"format": FORMAT, "crc32": zlib.crc32(orjson.dumps(tensors)), "tensors": tensors})

    @classmethod
    def decode(cls, encoded: bytes, origin: str) -> "Manifest":
        try:
            fields = orjson.loads(encoded)
            if fields["format"] != FORMAT:
                raise TrainingError(
                    "CheckpointFormat", f"{origin} has format {fields['format']}; this version reads format {FORMAT}"
                )
            if fields["crc32"] != zlib.crc32(orjson.dumps(fields["tensors"])):
                raise Damaged("its manifest fails its checksum")
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise Damaged("its manifest can't be read") from None

    @classmethod
    def merge(cls, parts: Iterable["Manifest"]) -> "Manifest":
        merged = cls()
        for part in parts:
            for key, stored in part.tensors.items():
                known = merged.tensors.setdefault(key, stored)
                # Each shard of a weight brings its own copy of the optimizer's scalars.
                if stored.chunks[0].start not in (chunk.start for chunk in known.chunks):
                    known.chunks += stored.chunks
        return merged

    def to_metadata(self) -> metadata.Metadata:
        return metadata.Metadata(
            state_dict_metadata={
                key: metadata.TensorStorageMetadata(
                    metadata.TensorProperties(dtype=stored.spec.dtype),
                    torch.Size(stored.shape),
                    [
                        metadata.ChunkStorageMetadata(torch.Size(chunk.start), torch.Size(chunk.size))
                        for chunk in stored.chunks
                    ],
                )
                for key, stored in self.tensors.items()
            },
            planner_data={key: tuple(key.split(".", 1)) for key in self.tensors},
            storage_data={
                metadata.MetadataIndex(key, chunk.start): _StorageInfo(chunk.file, chunk.offset, chunk.length)
                for key, stored in self.tensors.items()
                for chunk in stored.chunks
            },
            version=CURRENT_DCP_VERSION,
        )
