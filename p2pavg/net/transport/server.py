"""Listens, and sees inbound streams through the handshake, a bounded number at a time."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from p2pavg.errors import DialError, DialFailure, NetworkError, ProtocolError
from p2pavg.net.host.environment import Environment, Listener, Stream
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.handshake import GARBLED, Handshaker, Hello, Purpose, Refusal

logger = logging.getLogger(__name__)

MAX_WARNINGS_KEPT = 64
MAX_REFUSALS_KEPT = 64
_MISCONFIGURED = (
    DialFailure.WRONG_KEY,
    DialFailure.NOT_INVITED,
    DialFailure.WRONG_VERSION,
    DialFailure.DUPLICATE_IDENTITY,
    DialFailure.BUSY,
)


class Server:
    def __init__(
        self,
        env: Environment,
        pulse: Pulse,
        handshaker: Handshaker,
        timeout: float,
        max_handshakes: int,
        admit: Callable[[Hello], Awaitable[Hello | Refusal]],
        serve: Callable[[Channel, Hello], Awaitable[bool]],
    ) -> None:
        """`serve` returns whether it has given the channel a new owner."""
        self._env, self._pulse, self._handshaker, self._timeout = env, pulse, handshaker, timeout
        self._max_handshakes, self._admit, self._serve = max_handshakes, admit, serve
        self._handshakes: dict[Stream, None] = {}
        self._warned: set[tuple[str, DialFailure]] = set()
        self.other_releases: deque[tuple[float, str, str]] = deque(maxlen=MAX_REFUSALS_KEPT)  # when, IP and reason

    async def run(self, listener: Listener, nursery: trio.Nursery, same_host: bool) -> None:
        while True:
            stream = await listener.accept()
            self._make_room(stream)
            nursery.start_soon(self._handle, Channel(stream, self._env, self._pulse), same_host)

    async def serve(self, channel: Channel) -> None:
        """Serve a stream that came by another route than a listener."""
        self._make_room(channel.stream)
        await self._handle(channel, False)

    def _make_room(self, stream: Stream) -> None:
        if len(self._handshakes) >= self._max_handshakes:
            # The oldest makes way, so that connections which never speak can't keep real peers out.
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.close()
        self._handshakes[stream] = None

    async def _handle(self, channel: Channel, same_host: bool) -> None:
        given_away = False
        try:
            if hello := await self._greet(channel):
                if same_host and hello.purpose is Purpose.LANE:
                    channel.protect(None, None)
                given_away = await self._serve(channel, hello)
        except Exception:  # one bad connection must not end the node
            logger.exception("Serving a connection from %s failed", channel.remote_ip)
        finally:
            if not given_away:
                channel.close()

    async def _greet(self, channel: Channel) -> Hello | None:
        try:
            with self._pulse.patience(self._timeout):
                return await self._handshaker.accept(channel, self._admit)
        except NetworkError as error:
            # Both ends of a circuit have shown the relay the same key and version, and each other's proof can't fail.
            garbled = isinstance(error, ProtocolError) or (isinstance(error, DialError) and error.failure in GARBLED)
            if channel.on_damage and garbled:
                channel.on_damage()
            else:
                self._report(channel.remote_ip, error)
        finally:
            self._handshakes.pop(channel.stream, None)
        return None

    def _report(self, ip: str, error: NetworkError) -> None:
        level = logging.DEBUG
        if isinstance(error, DialError) and error.failure in _MISCONFIGURED:
            if error.failure is DialFailure.WRONG_VERSION:  # such a peer shows in a diagnosis in no other way
                self.other_releases.append((trio.current_time(), ip, error.detail))
            if (ip, error.failure) not in self._warned and len(self._warned) < MAX_WARNINGS_KEPT:
                self._warned.add((ip, error.failure))
                level = logging.WARNING
        logger.log(level, "Refused a connection from %s: %s", ip, error)
