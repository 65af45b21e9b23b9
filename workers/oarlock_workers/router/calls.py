"""A client's request, checked, and the bodies that engines get for it."""

from __future__ import annotations

import codecs
import hashlib
from dataclasses import dataclass, replace
from typing import Any

import orjson

from oarlock_workers.engine import protocol
from oarlock_workers.engine.web import Refusal
from oarlock_workers.router.names import Adapter
from oarlock_workers.router.prompts import BLOCK_BYTES, Prompt, TokenRate
from oarlock_workers.router.routing import Demand

MAX_NESTING = 254
"""orjson's own bound, which spares the router a walk through every body."""

# With these a client could read another request's KV, make an engine dial out, or jump the queue.
_INTERNAL_FIELDS = (
    "kv_transfer_params",
    "ec_transfer_params",
    "vllm_xargs",
    "mm_payload",
    "return_mm_kwargs",
    "media_io_kwargs",
    "priority",
    "request_id",
    "session_id",
)
_NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "stream_options", "return_token_ids")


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
    key: bytes
    encoded: bytes
    prompt: Prompt
    max_tokens: int | None
    streamed: bool
    splittable: bool
    hides_token_ids: bool
    """Whether the router asked for them, in order to resume the stream, and the client did not."""

    @classmethod
    def of(cls, path: str, body: dict[str, Any], target: Adapter | str, key: bytes, share_cache: bool) -> Call:
        adapter = target if isinstance(target, Adapter) else None
        model = target.digest if isinstance(target, Adapter) else target
        streamed = path != protocol.EMBEDDINGS and body.get("stream") is True
        # Asking for token ids takes the prompt out of an echo.
        hides_token_ids = streamed and not (body.get("return_token_ids") or body.get("echo"))
        limit = 1 if path == protocol.EMBEDDINGS else body.get("max_completion_tokens") or body.get("max_tokens")
        try:
            # Timing shows what is in a prefix cache, so each API key has its own.
            salt = hashlib.sha256((b"" if share_cache else key) + orjson.dumps(body.get("cache_salt"))).hexdigest()[:32]
            body = body | {"model": model, "cache_salt": salt} | ({"return_token_ids": True} if hides_token_ids else {})
            encoded, prompt = _encode_to_keep(body), Prompt.of(body, model + salt)
        except orjson.JSONEncodeError:
            raise Refusal(400, "invalid_json", f"the body is nested deeper than {MAX_NESTING} levels") from None
        max_tokens = limit if isinstance(limit, int) and limit > 0 else None
        splittable = path != protocol.EMBEDDINGS and max_tokens != 1 and is_one_plain_answer(body)
        return cls(path, model, adapter, key, encoded, prompt, max_tokens, streamed, splittable, hides_token_ids)

    def with_adapter(self, adapter: Adapter) -> Call:
        encoded = _encode_to_keep(self.body | {"model": adapter.digest})
        return replace(self, model=adapter.digest, adapter=adapter, encoded=encoded)

    @property
    def body(self) -> dict[str, Any]:
        """Parsed anew: few calls need it, and a long stream shouldn't keep its prompt twice."""
        body: dict[str, Any] = orjson.loads(self.encoded)
        return body

    @property
    def headers(self) -> dict[str, str]:
        return {protocol.ADAPTER_HEADER: self.adapter.digest} if self.adapter else {}

    def demand(self, rate: TokenRate) -> Demand:
        size = rate.bytes_per_token(self.prompt)
        return Demand(
            prompt_tokens=max(round(self.prompt.size / size), 1),
            max_tokens=self.max_tokens,
            prefix=self.prompt.prefix,
            block_tokens=BLOCK_BYTES / size,
            adapter=self.adapter.digest if self.adapter else None,
            splittable=self.splittable,
            streamed=self.streamed,
            key=self.key.hex(),
        )

    def for_prefill(self) -> bytes:
        body = {field: value for field, value in self.body.items() if field not in _NOT_FOR_PREFILL}
        return orjson.dumps(body | {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}})

    def for_decode(self, transfer: dict[str, Any]) -> bytes:
        return b'{"kv_transfer_params":%b,%b' % (orjson.dumps(transfer), self.encoded[1:])


def _encode_to_keep(body: dict[str, Any]) -> bytes:
    """orjson's result holds on to a buffer of many times its length."""
    return bytes(memoryview(orjson.dumps(body)))


def is_one_plain_answer(body: dict[str, Any]) -> bool:
    """A prefill's blocks can be read once, and come without the prompt's log probabilities."""
    prompt = body.get("prompt")
    return not (
        (isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int))
        or body.get("n") not in (None, 1)
        or body.get("prompt_logprobs") is not None
        or body.get("prompt_embeds") is not None
        or body.get("use_beam_search")
        or body.get("echo")
    )
