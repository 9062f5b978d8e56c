"""A control connection: its messages, and a bounded queue so that sending never waits."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import cast

import msgspec
import trio

from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.access.orders import Orders
from p2pavg.net.limits import Budgets
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import Channel
from p2pavg.net.wire import MAX_MESSAGE, Contact, Count, Finite, Message, Name, Text

logger = logging.getLogger(__name__)

MAX_QUEUED = 2 * MAX_MESSAGE
FRAME_OVERHEAD = 256  # about what Python spends on a queued frame, beside its bytes
PROGRESS_SECONDS = 0.25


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


class NewContact(Message, frozen=True, tag=6):
    contact: Contact


class Bye(Message, frozen=True, tag=7):
    leaving: bool  # otherwise only this connection ends
    complaint: Text | None = None  # the rule or limit that was broken


class StillArriving(Message, frozen=True, tag=8):
    """A long message is still arriving. Its sender can't tell, once the bytes are in its kernel's buffer."""


class NewOrders(Message, frozen=True, tag=9):
    orders: Orders


Control = Call | Reply | Notice | Bounce | Ping | Pong | NewContact | Bye | StillArriving | NewOrders


class Connection:
    def __init__(self, channel: Channel, nursery: trio.Nursery, budgets: Budgets) -> None:
        self.channel = channel
        self.used = channel.heard
        self.sent = 0  # messages
        self.closed: str | None = None  # why
        self.retired = False  # whether either end closed it on purpose
        self.drained = Signal()  # the queue has shrunk, or the connection has closed
        self._nursery, self._budgets = nursery, budgets
        self._queue: deque[memoryview] = deque()
        self._queued = 0
        self._reported: float | None = None  # when a long message began to arrive, or its progress was last told

    def has_room(self, size: int) -> bool:
        """Whether a call or a reply fits. They leave a quarter of the queue to messages that can't wait."""
        return not self._queued or self._queued + size <= MAX_QUEUED * 3 // 4

    def send(self, message: Control) -> None:
        """Raises ValueError for a message over the limit. On a broken connection it is dropped."""
        body = wire.encode(message)
        if len(body) > MAX_MESSAGE:
            raise ValueError(f"a message of {len(body)} bytes is over the limit of {MAX_MESSAGE}")
        if self.closed:
            return
        frame = self.channel.seal(body)
        self.sent += 1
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
        cost = len(frame) - sent + FRAME_OVERHEAD
        self._queued += cost
        if self._queued > MAX_QUEUED:
            self.close(f"it left over {MAX_QUEUED} bytes unread")
        else:
            self._budgets.queued.add(self, cost)

    async def _drain(self) -> None:
        try:
            while self._queue:
                await self.channel.write(self._queue[0])
                if not self.closed:
                    cost = len(self._queue.popleft()) + FRAME_OVERHEAD
                    self._queued -= cost
                    self._budgets.queued.advance(self, -cost)
                    self.drained.notify()
        except ConnectionLostError:
            pass  # left to the reader, as in `send`
        finally:
            self._clear_queue()

    def _clear_queue(self) -> None:
        self._queue.clear()
        self._queued = 0
        self._budgets.queued.release(self)
        self.drained.notify()

    async def run(self, handle: Callable[[Control], None]) -> None:
        """Hand each message to `handle` until the connection ends. An error from `handle` ends it."""
        try:
            while not self.closed:
                handle(await self._receive())
        except ProtocolError as error:
            self.refuse(str(error))
        except NetworkError as error:
            self.close(str(error))
        except Exception as error:  # one bad message must not end the node
            logger.exception("Handling a message from %s failed", self.channel.stream.remote_ip)
            self.refuse(f"handling a message failed: {error!r}")
        finally:
            self.close("this peer shut down")

    async def _receive(self) -> Control:
        try:
            return wire.decode(await self.channel.receive(on_piece=self._on_piece), cast("type[Control]", Control))
        finally:
            if self._reported is not None:
                self._reported = None
                self._budgets.arriving.release(self)

    def _on_piece(self, size: int) -> None:
        now = self.channel.heard
        if self._reported is None:
            self._reported = now
        elif now - self._reported >= PROGRESS_SECONDS:
            self._reported = now
            self.send(StillArriving())
        self._budgets.arriving.advance(self, size)

    def retire(self) -> None:
        self.send(Bye(leaving=False))
        self.close("it was no longer needed", on_purpose=True)

    def refuse(self, reason: str) -> None:
        """Close, and tell the other end why if that can be done at once."""
        if not self._queue:
            self.send(Bye(leaving=False, complaint=wire.printable(reason)))
        self.close(reason)

    def close(self, reason: str, *, on_purpose: bool = False) -> None:
        self.closed, self.retired = self.closed or reason, self.retired or on_purpose
        self.channel.close()
        self._clear_queue()
