"""A stand-in for vLLM, for load and fault tests. `contract.py` holds it to what real vLLM does.

Its text is a function of the prompt and the adapter's weights. KV that is read twice, or was computed from something
else, gives different text and no error, so a router that gets the protocol wrong gives wrong answers.
"""

import asyncio
import hashlib
import itertools
import json
import uuid
from pathlib import Path

from aiohttp import web

from oarlock_workers.engine.web import listening

MODEL = "tiny"
_MAX_TOKENS = 2048


def words(prompt, weights=b"", count=4):
    seed = hashlib.sha256(weights + json.dumps(prompt).encode()).hexdigest()[:6]
    return [f" {seed}-{index}é" for index in range(count)]


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def error(status, message):
    return {"error": {"message": message, "type": "Error", "param": None, "code": status}}


def failure(status, message):
    return web.Response(status=status, body=compact(error(status, message)), content_type="application/json")


class StandIn:
    def __init__(self, fabric):
        self.fabric = fabric  # what prefill engines have lent, shared by all engines
        self.requests = []
        self.loads = []
        self.adapters = {}
        self.running = 0
        self.pause_at = None  # the token before which it waits for `resume`
        self.paused = 0
        self.resume = asyncio.Event()
        self.fail_with = None  # a status
        self.abort_at = None  # the token at which it gives up as a stopping vLLM does
        self.refuse_adapters = False
        self.piece_bytes = None  # cuts events into pieces of this size
        self.port = 0
        self._transports = set()
        self._server = None

    async def start(self):
        app = web.Application(client_max_size=1 << 30)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.post("/v1/chat/completions", self._generate),
                web.post("/v1/completions", self._generate),
                web.post("/v1/embeddings", self._embed),
                web.post("/v1/load_lora_adapter", self._load),
                web.post("/v1/unload_lora_adapter", self._unload),
            ]
        )
        self._server = listening(app, "127.0.0.1", self.port)
        self.port = await self._server.__aenter__()
        return self

    async def kill(self):
        for transport in self._transports:
            transport.abort()
        self.adapters.clear()
        if server := self._server:
            self._server = None
            await server.__aexit__(None, None, None)

    async def _health(self, _):
        return web.Response()

    async def _metrics(self, _):
        return web.Response(text=f"vllm:num_requests_running {self.running}\n")

    async def _load(self, request):
        body = await request.json()
        self.loads.append(body)
        name, weights = body["lora_name"], Path(body["lora_path"], "adapter_model.safetensors")
        if name in self.adapters:
            return failure(400, f"The lora adapter '{name}' has already been loaded.")
        if self.refuse_adapters:
            return failure(500, "the rank is too high")
        if not await asyncio.to_thread(weights.exists):
            return failure(404, "No adapter found")
        self.adapters[name] = weights
        return web.Response(text="Success")

    async def _unload(self, request):
        known = self.adapters.pop((await request.json())["lora_name"], None)
        return web.Response(text="Success") if known else failure(404, "cannot be found")

    async def _embed(self, request):
        self.requests.append(body := await request.json())
        data = [{"index": 0, "object": "embedding", "embedding": [len(body["input"]), 1]}]
        return web.json_response({"object": "list", "model": body["model"], "data": data})

    async def _generate(self, request):
        self.requests.append(body := await request.json())
        if self.fail_with:
            return failure(self.fail_with, "it broke")
        if body["model"] != MODEL and body["model"] not in self.adapters:
            return failure(404, f"The model `{body['model']}` does not exist.")
        if body.get("max_tokens", 0) > _MAX_TOKENS:
            return failure(400, "max_tokens is too large")
        self._transports.add(request.transport)
        self.running += 1
        try:
            return await self._answer(request, body)
        finally:
            self.running -= 1

    async def _answer(self, request, body):
        chat = "messages" in body
        prompt = body["messages"][-1]["content"] if chat else body["prompt"]
        weights = self.adapters[body["model"]].read_bytes() if body["model"] != MODEL else b""
        transfer, lent = body.get("kv_transfer_params") or {}, None
        if transfer.get("do_remote_decode"):
            lent = {"do_remote_prefill": True, "remote_request_id": uuid.uuid4().hex}
            self.fabric[lent["remote_request_id"]] = (self, prompt, weights)
        elif transfer:
            lender, prompt, weights = self.fabric.pop(transfer["remote_request_id"], (self, "another's", b""))
            if lender._server is None:
                return await self._fail_to_pull(request, body)
        tokens = words(prompt, weights, body.get("max_completion_tokens") or body.get("max_tokens") or 4)
        head = {"id": "cmpl-1", "object": "chat.completion" if chat else "text_completion", "model": body["model"]}

        def choice(text, key, finish):
            content = {key: {"role": "assistant", "content": text}} if chat else {"text": text}
            return head | {"choices": [{"index": 0, "finish_reason": finish} | content]}

        if not body.get("stream"):
            for index in range(len(tokens)):
                await self._step(index)
            whole = choice("".join(tokens), "message", "length" if self.abort_at is None else "abort")
            return web.Response(body=compact(whole | {"kv_transfer_params": lent}), content_type="application/json")
        stream = await self._open_stream(request)
        for index, token in enumerate(tokens):
            await self._step(index)
            finish = "abort" if index == self.abort_at else "length" if index == len(tokens) - 1 else None
            await self._emit(stream, compact(choice(token, "delta", finish)))
            if finish:
                break
        await self._emit(stream, b"[DONE]")
        return stream

    async def _fail_to_pull(self, request, body):
        if not body.get("stream"):
            return failure(500, "Internal server error")
        stream = await self._open_stream(request)
        await self._emit(stream, compact(error(500, "Internal server error")))
        await self._emit(stream, b"[DONE]")
        return stream

    async def _open_stream(self, request):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await stream.prepare(request)
        return stream

    async def _step(self, index):
        if index == self.pause_at:
            self.paused += 1
            await self.resume.wait()

    async def _emit(self, stream, data):
        event = b"data: " + data + b"\n\n"
        size = self.piece_bytes or len(event)
        for start in itertools.takewhile(lambda start: start < len(event), itertools.count(0, size)):
            await stream.write(event[start : start + size])
            for _ in range(4 if self.piece_bytes else 0):
                await asyncio.sleep(0)
