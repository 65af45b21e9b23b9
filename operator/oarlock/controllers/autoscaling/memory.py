"""What the autoscaler learned, as a short text for the status."""

import base64
import zlib

from pydantic import TypeAdapter

from oarlock.autoscaler.autoscaler import Memory

_ADAPTER = TypeAdapter(Memory)
_MAX_BYTES = 1 << 20


def packed(memory: Memory) -> str:
    return base64.b64encode(zlib.compress(_ADAPTER.dump_json(memory))).decode()


def unpacked(text: str | None) -> Memory:
    """What can't be read, as that of a later version, is learned again."""
    try:
        return _ADAPTER.validate_json(zlib.decompressobj().decompress(base64.b64decode(text or ""), _MAX_BYTES))
    except (ValueError, zlib.error):
        return Memory()
