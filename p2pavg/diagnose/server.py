"""Serves the live page, the JSON, metrics and a health check, from a thread of its own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import uvloop
from aiohttp import web

from p2pavg.diagnose.diagnosis import Survey, analyse
from p2pavg.diagnose.model import Diagnosis, to_json
from p2pavg.diagnose.views.metrics import to_metrics
from p2pavg.diagnose.views.page import page_data, to_html
from p2pavg.errors import ListenError
from p2pavg.net.address import Address

logger = logging.getLogger(__name__)

STOP_SECONDS = 1.0
Source = Callable[[], Awaitable[Diagnosis]]
Render = Callable[[Diagnosis], bytes]


def crawling(survey: Survey) -> Source:
    async def diagnose() -> Diagnosis:
        return await asyncio.to_thread(analyse, *await survey.start())

    return diagnose


class _Cache:
    """One crawl at a time, only when somebody asks, and none for `interval` seconds after the last."""

    def __init__(self, source: Source, interval: float) -> None:
        self._source, self._interval = source, interval
        self._lock = asyncio.Lock()
        self._diagnosis: Diagnosis | None = None
        self._expires = -math.inf
        self._rendered: dict[Render, bytes] = {}

    async def get(self, render: Render) -> bytes:
        asked = time.monotonic()
        async with self._lock:
            if self._diagnosis is None or asked >= self._expires:
                self._diagnosis, self._rendered = await self._source(), {}
                self._expires = time.monotonic() + self._interval
            if render not in self._rendered:
                self._rendered[render] = await asyncio.to_thread(render, self._diagnosis)
            return self._rendered[render]


def _application(source: Source, interval: float) -> web.Application:
    cache, application = _Cache(source, interval), web.Application()
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

    def route(path: str, kind: str, render: Render) -> None:
        async def handle(_: web.Request) -> web.Response:
            return web.Response(body=await cache.get(render), headers={"Content-Type": kind, **headers})

        application.router.add_get(path, handle)

    async def healthz(_: web.Request) -> web.Response:
        # A supervisor must not restart a good seed because some other peer is ill.
        return web.Response(text="ok\n", headers=headers)

    route("/", "text/html; charset=utf-8", lambda diagnosis: to_html(diagnosis, interval).encode())
    route("/page.json", "application/json", lambda diagnosis: page_data(diagnosis, interval))
    route("/diagnosis.json", "application/json", to_json)
    route("/metrics", "text/plain; version=0.0.4; charset=utf-8", to_metrics)
    application.router.add_get("/healthz", healthz)
    return application


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if address.kind.endswith("6") else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise ListenError(f"can't serve HTTP on {address.host}:{address.port}: {error.strerror}") from None


@contextlib.contextmanager
def serving(address: Address, source: Source, interval: float) -> Iterator[str]:
    """Yields the page's URL. Raises ListenError."""
    listener = _listen(address)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        runner = web.AppRunner(_application(source, interval), access_log=None, shutdown_timeout=STOP_SECONDS / 4)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            await asyncio.wrap_future(stop)
        finally:
            await runner.cleanup()

    thread = threading.Thread(target=lambda: uvloop.run(serve()), name="p2pavg-http", daemon=True)
    thread.start()
    logger.info("Serving the diagnosis, /metrics and /healthz at %s", url)
    if not Address.of(host, port).is_loopback:
        logger.warning("That port has no password: anybody who can reach it sees the peers' names and addresses")
    try:
        yield url
    finally:
        stop.set_result(None)
        thread.join(STOP_SECONDS)
