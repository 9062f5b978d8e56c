"""Takes the lanes that contributors open, and holds each until its round has begun here."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import trio

from p2pavg.allreduce.transfer import Opening
from p2pavg.net import wire
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.frames import wait_aloud

Admit = Callable[[Link, Channel, Opening], Awaitable[bool]]  # returns whether the lane can be used again


class _Open(NamedTuple):
    round_id: bytes
    admit: Admit
    tasks: trio.Nursery


class Reception:
    def __init__(self, node: Node, keepalive: float) -> None:
        self._node, self._keepalive = node, keepalive
        self._open: _Open | None = None
        self._opened = Signal()

    @contextmanager
    def admitting(self, round_id: bytes, admit: Admit, tasks: trio.Nursery) -> Iterator[None]:
        """Lanes are served by the round's own `tasks`, so that none can touch its buffers afterwards."""
        self._open = _Open(round_id, admit, tasks)
        self._opened.notify()
        try:
            yield
        finally:
            self._open = None

    async def on_lane(self, link: Link, lane: Channel, request: msgspec.Raw) -> bool:
        opening = wire.decode(request, Opening)
        if (round_ := await self._await_round(lane, opening.round_id)) is None:
            return False
        reusable, done = False, trio.Event()

        async def serve() -> None:
            nonlocal reusable
            try:
                reusable = await round_.admit(link, lane, opening)
            finally:
                done.set()

        round_.tasks.start_soon(serve)
        await done.wait()
        return reusable

    async def _await_round(self, lane: Channel, round_id: bytes) -> _Open | None:
        """A contributor may hear of a round before its owner does."""
        with self._node.pulse.patience(2 * self._node.peer_timeout):
            while self._open is None or self._open.round_id != round_id:
                await wait_aloud(lane, self._opened, self._keepalive)
            return self._open
        return None
