from types import SimpleNamespace

import pytest
from aiohttp import web
from prometheus_client import generate_latest

from oarlock.controllers.autoscaling.metrics import engine_sample, router_sample
from oarlock.controllers.autoscaling.scraper import MAX_BYTES, metrics_url, new_session, scrape
from oarlock_workers.engine.web import listening
from oarlock_workers.router import metrics
from tests.autoscaler.pages import engine_page, router_page


def test_an_engines_page_gives_computed_tokens_and_only_the_waits_that_replicas_would_end():
    sample = engine_sample(engine_page(busy=9, requests=10, batch=4, waiting=2))
    assert (sample.running, sample.waiting, sample.kv_tokens, sample.kv_capacity) == (4, 2, 400, 16_000)
    assert sample.counters[:6] == (9, 125, 1000, 10, 500, 10)
    assert sample.counters.finished_prompt_squares == pytest.approx(10 * 100**2, rel=0.4)


def test_the_routers_own_registry_is_understood():
    before = router_sample(generate_latest())
    metrics.OFFERED.observe(100)
    after = router_sample(generate_latest())
    assert after.prompt_tokens - before.prompt_tokens == 100
    assert [new - old for new, old in zip(after.prompts, before.prompts, strict=True)][:5] == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("page", [b"", b"<html>", *(engine_page(busy=value) for value in ("NaN", "+Inf", -1, "x"))])
def test_a_page_that_makes_no_sense_is_a_failed_scrape(page):
    with pytest.raises(ValueError):
        engine_sample(page)


@pytest.mark.parametrize("address", [None, "", "example.test", "0.0.0.0", "fe80::1", "10.0.0.1/path"])
def test_only_a_pods_ip_address_makes_a_url(address):
    with pytest.raises(ValueError):
        metrics_url(address, 8000)


@pytest.mark.parametrize("reply", ["good", "redirect", "huge"])
async def test_redirects_are_not_followed_and_replies_are_bounded(reply):
    async def page(request):
        if reply == "redirect" and request.path == "/metrics":
            raise web.HTTPFound("/elsewhere")
        return web.Response(body=router_page(3) + b"#" * MAX_BYTES * (reply == "huge"))

    app = web.Application()
    app.router.add_get("/{path}", page)
    pod = SimpleNamespace(ip="127.0.0.1", namespace="test", name="router")
    async with listening(app, "127.0.0.1", 0) as port, new_session() as session:
        sample = await scrape(session, pod, port, router_sample)
    assert (sample and sample.prompt_tokens) == (300 if reply == "good" else None)
