"""A client's request, checked, and the bodies that engines get for it."""

from __future__ import annotations

import codecs
import hashlib
from dataclasses import dataclass
from typing import Any

import orjson

from oarlock_workers.engine import protocol
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router.names import Adapter

MAX_NESTING = 254
"""orjson's own bound, which spares the router a walk through every body."""

# With these a client could read another request's KV, make an engine dial out, or jump the queue.
_INTERNAL_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    "mm_payload",
    "media_io_kwargs",
    "priority",
    "request_id",
    "session_id",
)
_NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "stream_options")


def parse(data: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise Refusal(400, "invalid_json", f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal(400, "invalid_json", "the body must be a JSON object")
    if not isinstance(body.get("model"), str | None):
        raise Refusal(400, "invalid_model", "model must be a string", "model")
    for field in _INTERNAL_FIELDS:
        body.pop(field, None)
    return body


@dataclass(frozen=True, slots=True)
class Call:
    path: str
    model: str
    """The name that the engine knows: the base model's, or an adapter's digest."""
    adapter: Adapter | None
    body: dict[str, Any]
    encoded: bytes

    @classmethod
    def of(cls, path: str, body: dict[str, Any], target: Adapter | str, key: bytes) -> Call:
        adapter = target if isinstance(target, Adapter) else None
        body["model"] = model = target.digest if isinstance(target, Adapter) else target
        try:
            # Timing shows what is in a prefix cache, so each API key has its own.
            body["cache_salt"] = hashlib.sha256(key + orjson.dumps(body.get("cache_salt"))).hexdigest()[:32]
            return cls(path, model, adapter, body, orjson.dumps(body))
        except orjson.JSONEncodeError:
            raise Refusal(400, "invalid_json", f"the body is nested deeper than {MAX_NESTING} levels") from None

    @property
    def digest(self) -> str | None:
        return self.adapter.digest if self.adapter else None

    @property
    def headers(self) -> dict[str, str]:
        return {protocol.ADAPTER_HEADER: self.adapter.digest} if self.adapter else {}

    @property
    def splittable(self) -> bool:
        """A prefill's blocks can be read once, and come without the prompt's log probabilities."""
        body, prompt = self.body, self.body.get("prompt")
        several_prompts = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
        return not (
            self.path == protocol.EMBEDDINGS
            or several_prompts
            or body.get("n") not in (None, 1)
            or body.get("prompt_logprobs") is not None
            or body.get("prompt_embeds") is not None
            or body.get("use_beam_search")
            or body.get("echo")
        )

    def for_prefill(self) -> bytes:
        body = {field: value for field, value in self.body.items() if field not in _NOT_FOR_PREFILL}
        return orjson.dumps(body | {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}})

    def for_decode(self, transfer: dict[str, Any]) -> bytes:
        return b'{"kv_transfer_params":%b,%b' % (orjson.dumps(transfer), self.encoded[1:])
