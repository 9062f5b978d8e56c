"""Calls and mailboxes over control connections."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio

from p2pavg.errors import ConnectionLostError, NetworkError, RemoteError
from p2pavg.net import wire
from p2pavg.net.connection import Bounce, Call, Connection, Notice, Reply
from p2pavg.net.link import Link
from p2pavg.net.tasks import Signal
from p2pavg.net.wire import Method, Request, Response

logger = logging.getLogger(__name__)

MAX_CALLS_SERVED = 256  # at once, for one connection
MAX_CALL_SECONDS = 120.0
MAX_SERVED_BYTES = 256 << 20  # the requests of all calls being served
CALL_OVERHEAD = 4096  # about what a call's task holds, beside its request
# Called with the link, the sender's mailbox, and the body, which is None if that mailbox doesn't exist.
Mailbox = Callable[[Link, int, msgspec.Raw | None], None]
_NOTHING = msgspec.Raw(wire.encode(None))


class _Pending:
    __slots__ = ("done", "reply")

    def __init__(self) -> None:
        self.done = Signal()
        self.reply: Reply | None = None


class Rpc:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.mailboxes: dict[int, Mailbox] = {}
        self._nursery = nursery
        self._handlers: dict[str, tuple[Method[Any, Any], Callable[[Link, Any], Awaitable[Any]]]] = {}
        self._numbers = itertools.count()
        self._pending: dict[Connection, dict[int, _Pending]] = {}
        self._serving: Counter[Connection] = Counter()
        self._served_bytes = 0

    def serve(self, method: Method[Request, Response], handler: Callable[[Link, Request], Awaitable[Response]]) -> None:
        """A handler refuses a call by raising RemoteError."""
        self._handlers[method.name] = (method, handler)

    def withdraw(self, method: Method[Any, Any]) -> None:
        self._handlers.pop(method.name, None)

    def is_busy(self, connection: Connection) -> bool:
        return bool(self._pending.get(connection) or self._serving[connection])

    async def call(self, connection: Connection, method: Method[Request, Response], request: Request) -> Response:
        """The caller bounds the wait."""
        body = wire.encode(request)
        while not connection.has_room(len(body)):
            await connection.drained.wait()
        if connection.closed:
            raise ConnectionLostError(connection.closed)
        number, pending = next(self._numbers), _Pending()
        calls = self._pending.setdefault(connection, {})
        calls[number] = pending
        try:
            connection.send(Call(number, method.name, msgspec.Raw(body)))
            await pending.done.wait()
        finally:
            del calls[number]
        if pending.reply is None:
            raise ConnectionLostError(connection.closed)
        if pending.reply.refusal is not None:
            raise RemoteError(wire.printable(pending.reply.refusal))
        return wire.decode(pending.reply.body, method.response)

    def on_message(self, link: Link, connection: Connection, message: Call | Reply | Notice | Bounce) -> None:
        match message:
            case Call() if refusal := self._find_overload(connection, len(message.body)):
                connection.send(Reply(message.number, _NOTHING, refusal))
            case Call():
                self._serving[connection] += 1
                self._served_bytes += len(message.body) + CALL_OVERHEAD
                # Without the copy, the body would keep its whole frame alive, which may be far longer.
                call = Call(message.number, message.method, message.body.copy())
                self._nursery.start_soon(self._answer, link, connection, call)
            case Reply():
                if pending := self._pending.get(connection, {}).get(message.number):
                    pending.reply = message
                    pending.done.notify()
            case Notice() if message.to not in self.mailboxes:
                connection.send(Bounce(message.sender, message.to))
            case _ if mailbox := self.mailboxes.get(message.to):
                mailbox(link, message.sender, message.body if isinstance(message, Notice) else None)

    def on_closed(self, connection: Connection) -> None:
        for pending in self._pending.pop(connection, {}).values():
            pending.done.notify()

    def _find_overload(self, connection: Connection, size: int) -> str | None:
        if self._serving[connection] >= MAX_CALLS_SERVED:
            return f"over {MAX_CALLS_SERVED} calls at once"
        # Long requests leave a quarter of the room to short ones, so that lookups go on.
        limit = MAX_SERVED_BYTES if size <= CALL_OVERHEAD else MAX_SERVED_BYTES * 3 // 4
        if self._served_bytes + size + CALL_OVERHEAD > limit:
            return f"it is at its limit of {limit} bytes for calls being served"
        return None

    async def _answer(self, link: Link, connection: Connection, call: Call) -> None:
        try:
            _reply(connection, call.number, wire.encode(await self._handle(link, call)))
        except Exception as error:  # one bad call must not end the node
            if not isinstance(error, NetworkError):
                logger.exception("Serving %r for %s failed", call.method, link.contact)
            connection.send(Reply(call.number, _NOTHING, wire.printable(str(error) or repr(error))))
        finally:
            self._served_bytes -= len(call.body) + CALL_OVERHEAD
            self._serving[connection] -= 1
            if not self._serving[connection]:
                del self._serving[connection]

    async def _handle(self, link: Link, call: Call) -> object:
        if call.method not in self._handlers:
            raise RemoteError(f"it doesn't serve {call.method!r}")
        method, handler = self._handlers[call.method]
        with trio.move_on_after(MAX_CALL_SECONDS):
            return await handler(link, wire.decode(call.body, method.request))
        raise RemoteError(f"serving {call.method!r} took over {MAX_CALL_SECONDS:g} s")


def _reply(connection: Connection, number: int, body: bytes) -> None:
    if not connection.has_room(len(body)):
        raise RemoteError("too many bytes of earlier replies are still unread")
    try:
        connection.send(Reply(number, msgspec.Raw(body)))
    except ValueError as error:
        raise RemoteError(f"the reply can't be sent: {error}") from None
