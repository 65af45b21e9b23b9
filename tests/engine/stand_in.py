"""A stand-in for vLLM, for load and fault tests. `contract.py` holds it to what real vLLM does.

Its text is a function of the prompt and the adapter's weights. KV that is read twice, or was computed from something
else, gives different text and no error, so a router that gets the protocol wrong gives wrong answers. Given a timing,
it takes as long as the profiled engine would; otherwise it answers at once.
"""

import asyncio
import time
import uuid
from pathlib import Path

import orjson
from aiohttp import web

from oarlock_workers.engine.web import listening
from tests.engine.batcher import Batcher, Sequence, blocks_of
from tests.engine.language import Speaker, detokenize, tokenize
from tests.engine.shapes import Shapes, error, event

MODEL = "tiny"
_MAX_TOKENS = 100_000


def failure(status, message):
    return web.Response(status=status, body=orjson.dumps(error(status, message)), content_type="application/json")


class StandIn:
    def __init__(self, fabric, timing=None, speed=1, chunk_tokens=1, adapter_slots=4):
        self.fabric = fabric  # what prefill engines have lent, shared by all engines
        self.batcher = Batcher(timing, adapter_slots) if timing else None
        self.speed, self.chunk_tokens = speed, chunk_tokens
        self.lateness = []  # of each step: seconds for which the host, not the model, held it up
        self.requests = []
        self.loads = []
        self.load_seconds = 0
        self.adapters = {}
        self.running = self.generated = 0
        self.pause_at = None  # the token before which it waits for `resume`
        self.paused = 0
        self.resume = asyncio.Event()
        self.fail_with = None  # a status
        self.abort_at = None  # the token at which it gives up as a stopping vLLM does
        self.break_at = None  # the token at which the connection breaks
        self.error_at = None  # the token at which it sends an error event, as when vLLM's core dies
        self.refuse_adapters = False
        self.unloadable, self.failing = set(), set()  # adapters that can't be loaded, and whose requests get 500
        self.reasoning_tokens = 0
        self.takes_chat_ids = True  # later versions of vLLM need a flag for that
        self.piece_bytes = None  # cuts events into pieces of this size
        self.port = 0
        self._transports = set()
        self._server = self._stepping = None

    async def start(self):
        app = web.Application(client_max_size=1 << 30)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.post("/v1/chat/completions", self._generate),
                web.post("/v1/completions", self._generate),
                web.post("/v1/embeddings", self._embed),
                web.post("/detokenize", self._detokenize),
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
        if self._stepping:
            self._stepping.cancel()
        if server := self._server:
            self._server = None
            await server.__aexit__(None, None, None)

    async def _health(self, _):
        return web.Response()

    async def _metrics(self, _):
        batcher = self.batcher
        series = {
            'num_requests_running{engine="0"}': len(batcher.running) if batcher else self.running,
            'generation_tokens_total{engine="0"}': self.generated,
        }
        if batcher:
            series |= {
                'num_requests_waiting{engine="0"}': len(batcher.waiting),
                'num_requests_waiting_by_reason{engine="0",reason="capacity"}': batcher.waiting_for_room,
                'kv_cache_usage_perc{engine="0"}': batcher.kv_usage,
                'prefix_cache_hits_total{engine="0"}': batcher.cached_tokens,
                f'cache_config_info{{engine="0",kv_cache_size_tokens="{batcher.timing.kv_tokens}"}}': 1,
                f'lora_requests_info{{max_lora="{batcher.adapter_slots}"}}': 1,
            }
        return web.Response(text="# stand-in\n" + "".join(f"vllm:{name} {value}\n" for name, value in series.items()))

    async def _load(self, request):
        body = await request.json()
        self.loads.append(body)
        name, weights = body["lora_name"], Path(body["lora_path"], "adapter_model.safetensors")
        if name in self.adapters:
            return failure(400, f"The lora adapter '{name}' has already been loaded.")
        if self.refuse_adapters or name in self.unloadable:
            return failure(500, "the rank is too high")
        if not await asyncio.to_thread(weights.exists):
            return failure(404, "No adapter found")
        await asyncio.sleep(self.load_seconds / self.speed)
        self.adapters[name] = weights
        return web.Response(text="Success")

    async def _unload(self, request):
        known = self.adapters.pop((await request.json())["lora_name"], None)
        return web.Response(text="Success") if known else failure(404, "cannot be found")

    async def _embed(self, request):
        self.requests.append(body := await request.json())
        data = [{"index": 0, "object": "embedding", "embedding": [len(body["input"]), 1]}]
        return web.json_response({"object": "list", "model": body["model"], "data": data})

    async def _detokenize(self, request):
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": detokenize(tokenize(tokens)) if tokens else ""})

    async def _generate(self, request):
        self.requests.append(body := orjson.loads(await request.read()))
        if self.fail_with or body["model"] in self.failing:
            return failure(self.fail_with or 500, "it broke")
        if body["model"] != MODEL and body["model"] not in self.adapters:
            return failure(404, f"The model `{body['model']}` does not exist.")
        if (body.get("max_tokens") or 0) > _MAX_TOKENS:
            return failure(400, "max_tokens is too large")
        self._transports.add(transport := request.transport)
        self.running += 1
        try:
            return await self._answer(request, body)
        finally:
            self.running -= 1
            self._transports.discard(transport)

    async def _answer(self, request, body):
        transfer, lent = dict(body.get("kv_transfer_params") or {}), None
        ids = transfer.pop("prompt_token_ids", None)
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        prompt = tokenize(ids if ids and self.takes_chat_ids else prompt)
        weights = self.adapters[body["model"]].read_bytes() if body["model"] != MODEL else b""
        if transfer.get("do_remote_decode"):
            lent = {"do_remote_prefill": True, "remote_request_id": uuid.uuid4().hex}
            self.fabric[lent["remote_request_id"]] = (self, prompt, weights)
        elif transfer:
            lender, prompt, weights = self.fabric.pop(transfer["remote_request_id"], (self, b"else", b""))
            if lender._server is None:
                return await self._fail_to_pull(request, body)
        shapes = Shapes(body, prompt, self.reasoning_tokens)
        speakers = [Speaker(prompt, weights, body, index) for index in range(int(body.get("n") or 1))]
        sequence = self._schedule(body, prompt, pulled=bool(transfer) and not lent)
        try:
            if body.get("stream"):
                return await self._stream(request, shapes, speakers, sequence)
            texts = [""] * len(speakers)
            while not all(speaker.finish for speaker in speakers):
                count = await self._step(max(speaker.count for speaker in speakers), sequence)
                texts = [text + speaker.say(count)[1] for text, speaker in zip(texts, speakers, strict=True)]
            if self.abort_at is not None:
                speakers[0].finish = "abort"
            return web.Response(body=shapes.whole(speakers, texts, lent), content_type="application/json")
        finally:
            if sequence:
                self.batcher.remove(sequence)

    async def _stream(self, request, shapes, speakers, sequence):
        stream = await self._open_stream(request)
        while speaking := [(index, speaker) for index, speaker in enumerate(speakers) if not speaker.finish]:
            count = await self._step(done := speaking[0][1].count, sequence)
            if done == self.break_at:
                request.transport.close()
                return stream
            if done == self.error_at:
                await self._emit(stream, event(error(500, "EngineCore encountered an issue")))
                break
            events = b"" if done else shapes.opening(len(speakers))
            for index, speaker in speaking:
                said = speaker.say(count)
                speaker.finish = "abort" if done == self.abort_at else speaker.finish
                events += shapes.chunk(index, speaker, *said)
            await self._emit(stream, events)
        await self._emit(stream, shapes.closing(speakers))
        return stream

    async def _fail_to_pull(self, request, body):
        if not body.get("stream"):
            return failure(500, "Internal server error")
        stream = await self._open_stream(request)
        await self._emit(stream, event(error(500, "Internal server error")) + b"data: [DONE]\n\n")
        return stream

    async def _open_stream(self, request):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await stream.prepare(request)
        return stream

    async def _emit(self, stream, events):
        size = self.piece_bytes or len(events)
        for start in range(0, len(events), size):
            await stream.write(events[start : start + size])
            for _ in range(4 if self.piece_bytes else 0):
                await asyncio.sleep(0)

    async def _step(self, done, sequence):
        """Waits for the next chunk, and returns how many tokens it has."""
        if done == self.pause_at:
            self.paused += 1
            await self.resume.wait()
        while sequence and sequence.generated == done:
            sequence.listener.clear()
            await sequence.listener.wait()
        count = min(self.chunk_tokens, sequence.generated - done) if sequence else self.chunk_tokens
        self.generated += count
        return count

    def _schedule(self, body, prompt, pulled):
        if self.batcher is None:
            return None
        tokens, limit = len(prompt) // 4, body.get("max_completion_tokens") or body.get("max_tokens") or 4
        blocks = blocks_of(prompt, f"{body['model']} {body.get('cache_salt')}")
        adapter = None if body["model"] == MODEL else body["model"]
        sequence = Sequence(tokens, limit, blocks, adapter, computed=tokens * pulled, listener=asyncio.Event())
        self.batcher.waiting.append(sequence)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._take_steps())
        return sequence

    async def _take_steps(self):
        """Steps follow each other on the model's own clock, so a late wake-up doesn't slow the engine."""
        clock = time.monotonic()
        while self.batcher.running or self.batcher.waiting:
            clock += self.batcher.plan() / self.speed
            await asyncio.sleep(clock - time.monotonic())
            self.lateness.append(time.monotonic() - clock)
            for each in self.batcher.complete():
                if (each.generated - 1) % self.chunk_tokens == 0 or each.generated == each.answer_tokens:
                    each.listener.set()
