"""A control connection: its messages, and a bounded queue so that sending never waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import cast

import msgspec
import trio

from p2pavg.errors import ConnectionLostError, NetworkError
from p2pavg.net import wire
from p2pavg.net.channel import Channel
from p2pavg.net.wire import MAX_MESSAGE, Contact, Count, Finite, Message, Name, Text

MAX_QUEUED = 2 * MAX_MESSAGE


class Call(Message, frozen=True, tag=0):
    number: Count
    method: Name
    body: msgspec.Raw


class Reply(Message, frozen=True, tag=1):
    number: Count
    body: msgspec.Raw
    refusal: Text | None = None


class Notice(Message, frozen=True, tag=2):
    """A one-way message between two mailboxes."""

    to: Count
    sender: Count
    body: msgspec.Raw


class Bounce(Message, frozen=True, tag=3):
    """Tells mailbox `to` that there is no mailbox `sender`."""

    to: Count
    sender: Count


class Ping(Message, frozen=True, tag=4):
    sent: Finite


class Pong(Message, frozen=True, tag=5):
    sent: Finite
    wall_time: Finite


class Update(Message, frozen=True, tag=6):
    contact: Contact


class Bye(Message, frozen=True, tag=7):
    leaving: bool  # otherwise only this connection ends


Control = Call | Reply | Notice | Bounce | Ping | Pong | Update | Bye


class Connection:
    def __init__(self, channel: Channel, nursery: trio.Nursery) -> None:
        self.channel = channel
        self.opened = self.used = channel.heard
        self.closed: str | None = None  # why
        self.retired = False  # whether either end closed it on purpose
        self._nursery = nursery
        self._queue: deque[memoryview] = deque()
        self._queued = 0

    def send(self, message: Control) -> None:
        """Raises ValueError for a message over the limit. On a broken connection it is dropped."""
        body = wire.encode(message)
        if len(body) > MAX_MESSAGE:
            raise ValueError(f"a message of {len(body)} bytes is over the limit of {MAX_MESSAGE}")
        if self.closed:
            return
        frame = self.channel.seal(body)
        sent = 0
        if not self._queue:
            try:
                sent = self.channel.stream.try_send(frame)
            except ConnectionLostError:
                return  # the reader finds out too, after any goodbye that is still on its way
            if sent == len(frame):
                return
            self._nursery.start_soon(self._drain)
        self._queue.append(memoryview(frame)[sent:])
        self._queued += len(frame) - sent
        if self._queued > MAX_QUEUED:
            self.close(f"it left over {MAX_QUEUED} bytes unread")

    async def _drain(self) -> None:
        try:
            while self._queue:
                await self.channel.write(self._queue[0])
                self._queued -= len(self._queue.popleft())
        except ConnectionLostError as error:
            self.close(str(error))

    async def run(self, handle: Callable[[Control], None]) -> None:
        """Hand each message to `handle` until the connection ends. A NetworkError from `handle` ends it."""
        try:
            while not self.closed:
                handle(wire.decode(await self.channel.receive(), cast("type[Control]", Control)))
        except NetworkError as error:
            self.close(str(error))
        finally:
            self.close("this peer shut down")

    def retire(self) -> None:
        self.send(Bye(leaving=False))
        self.retired = True
        self.close("it was no longer needed")

    def close(self, reason: str) -> None:
        self.closed = self.closed or reason
        self.channel.close()
