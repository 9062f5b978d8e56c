"""Listens, and sees inbound streams through the handshake, a bounded number at a time."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable

import trio

from p2pavg.errors import DialError, DialFailure, NetworkError
from p2pavg.net.channel import Channel
from p2pavg.net.environment import Environment, Listener, Stream
from p2pavg.net.handshake import Handshaker, Hello, Purpose, Refusal
from p2pavg.net.pulse import Pulse

logger = logging.getLogger(__name__)

MAX_WARNINGS_KEPT = 64
_MISCONFIGURED = (DialFailure.WRONG_KEY, DialFailure.WRONG_VERSION, DialFailure.DUPLICATE_IDENTITY, DialFailure.BUSY)


class Server:
    def __init__(
        self,
        env: Environment,
        pulse: Pulse,
        handshaker: Handshaker,
        timeout: float,
        max_handshakes: int,
        admit: Callable[[Hello], Awaitable[Hello | Refusal]],
        serve: Callable[[Channel, Hello], Awaitable[None]],
    ) -> None:
        self._env, self._pulse, self._handshaker, self._timeout = env, pulse, handshaker, timeout
        self._max_handshakes, self._admit, self._serve = max_handshakes, admit, serve
        self._handshakes: dict[Stream, None] = {}
        self._warned: set[tuple[str, DialFailure]] = set()

    async def run(self, listener: Listener, nursery: trio.Nursery, same_host: bool) -> None:
        while True:
            stream = await listener.accept()
            if len(self._handshakes) >= self._max_handshakes:
                # The oldest makes way, so that connections which never speak can't keep real peers out.
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.close()
            self._handshakes[stream] = None
            nursery.start_soon(self._handle, stream, same_host)

    async def _handle(self, stream: Stream, same_host: bool) -> None:
        channel = Channel(stream, self._env, self._pulse)
        try:
            if hello := await self._greet(channel):
                if same_host and hello.purpose is Purpose.LANE:
                    channel.protect(None, None)
                await self._serve(channel, hello)
        except Exception:  # one bad connection must not end the node
            logger.exception("Serving a connection from %s failed", stream.remote_ip)
        finally:
            channel.close()

    async def _greet(self, channel: Channel) -> Hello | None:
        try:
            with self._pulse.patience(self._timeout):
                return await self._handshaker.accept(channel, self._admit)
        except NetworkError as error:
            self._report(channel.stream.remote_ip, error)
        finally:
            self._handshakes.pop(channel.stream, None)
        return None

    def _report(self, ip: str, error: NetworkError) -> None:
        level = logging.DEBUG
        if isinstance(error, DialError) and error.failure in _MISCONFIGURED:
            if (ip, error.failure) not in self._warned and len(self._warned) < MAX_WARNINGS_KEPT:
                self._warned.add((ip, error.failure))
                level = logging.WARNING
        logger.log(level, "Refused a connection from %s: %s", ip, error)
