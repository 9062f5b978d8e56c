"""Serves the live page, the JSON, metrics and a health check, from a thread of its own.

Beyond loopback all but the health check needs a token. On loopback the `Host` header must be local, or any web page
could point a name of its own at this machine, and read the answers.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import hmac
import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.model import Diagnosis, to_json
from p2pavg.diagnose.monitor import Monitor
from p2pavg.diagnose.views.metrics import to_metrics
from p2pavg.diagnose.views.page import page_data, to_html
from p2pavg.errors import ListenError
from p2pavg.net.access.key import Key
from p2pavg.net.address import Address
from p2pavg.net.host.system import System
from p2pavg.runtime import Runtime

logger = logging.getLogger(__name__)

STOP_SECONDS = 1.0
WATCHED_SECONDS = 60.0  # after a request
REST = 4  # times the processor time of a crawl, at least, before the next
Source = Callable[[bool], Awaitable[Diagnosis]]  # it is told whether anybody is looking
Render = Callable[[Diagnosis], bytes]


def crawling(survey: Survey) -> Source:
    """Probes compete with the rounds, so they are made only while somebody looks."""
    monitor = Monitor(survey)
    return lambda watched: Runtime.get().submit(functools.partial(monitor.look, System(), may_probe=watched))


class _Latest:
    """Crawls one at a time, whether or not anybody asks. A request gets the latest, and waits only for the first."""

    def __init__(self, source: Source, interval: float) -> None:
        self._source, self._interval = source, interval
        self._diagnosis: Diagnosis | None = None
        self._rendered: dict[Render, bytes] = {}
        self._rendering = asyncio.Lock()
        self._wanted, self._tried = asyncio.Event(), asyncio.Event()
        self._asked = -math.inf

    async def follow(self) -> None:
        with contextlib.suppress(TimeoutError):  # peers that start with a seed get a moment to join
            await asyncio.wait_for(self._wanted.wait(), self._interval)
        while True:
            began = time.process_time()
            try:
                diagnosis = await self._source(time.monotonic() - self._asked < WATCHED_SECONDS)
                self._diagnosis, self._rendered = diagnosis, {}
            except Exception:  # the page shows that its diagnosis grows old
                logger.exception("A crawl failed")
            self._tried.set()
            await asyncio.sleep(max(self._interval, min(REST * (time.process_time() - began), WATCHED_SECONDS / 2)))

    async def get(self, render: Render) -> bytes:
        self._asked = time.monotonic()
        self._wanted.set()
        await self._tried.wait()
        async with self._rendering:
            if (diagnosis := self._diagnosis) is None:
                raise web.HTTPServiceUnavailable(text="no crawl has succeeded; see this process's log\n")
            if render not in (rendered := self._rendered):
                rendered[render] = await asyncio.to_thread(render, diagnosis)
            return rendered[render]


def _is_local(request: web.Request) -> bool:
    try:
        return Address.of(request.url.host or "", 0).is_loopback
    except ValueError:
        return False


def _has_token(request: web.Request, token: str) -> bool:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    given = [request.query.get("token", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
    return any(hmac.compare_digest(each.encode(errors="replace"), token.encode()) for each in given)


def _guard(token: str | None) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if token is None and not _is_local(request):
            raise web.HTTPForbidden(text="on loopback this answers only to the host localhost, 127.0.0.1 or [::1]\n")
        if token is not None and request.path != "/healthz" and not _has_token(request, token):
            text = "this needs the token in the link that p2pavg logged, as ?token=... or as a bearer token\n"
            raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)

    return guard


def _application(latest: _Latest, interval: float, token: str | None) -> web.Application:
    application = web.Application(middlewares=[_guard(token)])
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}

    def route(path: str, kind: str, render: Render) -> None:
        async def handle(_: web.Request) -> web.Response:
            return web.Response(body=await latest.get(render), headers={"Content-Type": kind, **headers})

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


def _link(host: str, port: int) -> str:
    """Nobody can open 0.0.0.0, so it gives way to this machine's likeliest address."""
    if Address.of(host, port).is_wildcard:
        host = next((ip for ip in System().local_ips() if (":" in ip) == (":" in host)), host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


@contextlib.contextmanager
def serving(address: Address, source: Source, interval: float, key: Key) -> Iterator[str]:
    """Yields the page's URL. Its token follows from `key`, so a restart keeps it. Raises ListenError."""
    listener = _listen(address)
    host, port = listener.getsockname()[:2]
    token = None if Address.of(host, port).is_loopback else key.page_token if key.psk else secrets.token_hex(16)
    url = _link(host, port) + (f"?token={token}" if token else "")
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        latest = _Latest(source, interval)
        application = _application(latest, interval, token)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=STOP_SECONDS / 4)
        await runner.setup()
        following = asyncio.create_task(latest.follow())
        try:
            await web.SockSite(runner, listener).start()
            await asyncio.wrap_future(stop)
        finally:
            following.cancel()
            await runner.cleanup()

    thread = threading.Thread(target=lambda: uvloop.run(serve()), name="p2pavg-http", daemon=True)
    thread.start()
    logger.info("Serving the diagnosis, /metrics and /healthz at %s", url)
    if token and not key.psk:
        logger.warning("This swarm has no key, so that link's token changes at each start")
    try:
        yield url
    finally:
        stop.set_result(None)
        thread.join(STOP_SECONDS)
