"""The calls that the sidecar makes to the vLLM beside it."""

from __future__ import annotations

from pathlib import Path

import aiohttp
import orjson

from oarlock_workers.engine.web import Refusal

_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=20)
_LOAD_TIMEOUT = aiohttp.ClientTimeout(total=300)


class Vllm:
    def __init__(self, url: str) -> None:
        self._session = aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), auto_decompress=False
        )

    async def close(self) -> None:
        await self._session.close()

    async def is_healthy(self) -> bool:
        try:
            async with self._session.get("/health", timeout=_HEALTH_TIMEOUT) as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def send(self, method: str, path: str, body: bytes | None = None) -> aiohttp.ClientResponse:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        try:
            return await self._session.request(method, path, data=aiohttp.BytesPayload(body or b""), headers=headers)
        except aiohttp.ClientError:
            raise _unreachable() from None

    async def load(self, name: str, folder: Path) -> None:
        status, text = await self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        if status == 200 or "has already been loaded" in text:
            return
        if not await self.is_healthy():
            raise _unreachable()
        try:
            cause = orjson.loads(text)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            cause = text
        raise Refusal(502, "adapter_failed", f"vLLM can't load revision {name[:12]}: {cause[:500]}")

    async def unload(self, name: str) -> None:
        status, _ = await self._call("/v1/unload_lora_adapter", {"lora_name": name})
        if status not in (200, 404):
            raise _unreachable()

    async def _call(self, path: str, body: dict[str, str]) -> tuple[int, str]:
        try:
            async with self._session.post(path, json=body, timeout=_LOAD_TIMEOUT) as response:
                return response.status, await response.text()
        except (aiohttp.ClientError, TimeoutError):
            raise _unreachable() from None


def _unreachable() -> Refusal:
    return Refusal(503, "engine_unavailable", "the engine does not answer")
