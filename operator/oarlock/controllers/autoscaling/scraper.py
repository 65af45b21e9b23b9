"""Fetches /metrics from a pod, at the address that the API server gives for it, and from nowhere else."""

import asyncio
import ipaddress
import logging
from collections.abc import Callable
from typing import TypeVar

import aiohttp

from oarlock.controllers.pod import Pod

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 2 << 20
_TIMEOUT_SECONDS = 4


def metrics_url(address: str | None, port: int) -> str:
    ip = ipaddress.ip_address(address or "")
    if ip.is_link_local or ip.is_multicast or ip.is_unspecified:
        raise ValueError(f"{ip} is not a pod's address")
    return f"http://{f'[{ip}]' if ip.version == 6 else ip}:{port}/metrics"


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
    )


async def scrape(session: aiohttp.ClientSession, pod: Pod, port: int, parse: Callable[[bytes], T]) -> T | None:
    """None for any failure."""
    try:
        url = metrics_url(pod.ip, port)
        async with asyncio.timeout(_TIMEOUT_SECONDS), session.get(url, allow_redirects=False) as reply:
            if reply.status != 200:
                raise ValueError(f"status {reply.status}")
            page = bytearray()
            async for chunk in reply.content.iter_any():
                page += chunk
                if len(page) > MAX_BYTES:
                    raise ValueError(f"more than {MAX_BYTES} bytes")
        return parse(bytes(page))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        log.debug("no metrics from pod %s/%s: %r", pod.namespace, pod.name, error)
        return None
