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

    def serve(self, method: Method[Request, Response], handler: Callable[[Link, Request], Awaitable[Response]]) -> None:
        """A handler refuses a call by raising RemoteError."""
        self._handlers[method.name] = (method, handler)

    def withdraw(self, method: Method[Any, Any]) -> None:
        self._handlers.pop(method.name, None)

    def is_busy(self, connection: Connection) -> bool:
        return bool(self._pending.get(connection) or self._serving[connection])

    async def call(self, connection: Connection, method: Method[Request, Response], request: Request) -> Response:
        """The caller bounds the wait."""
        if connection.closed:
            raise ConnectionLostError(connection.closed)
        number, pending = next(self._numbers), _Pending()
        calls = self._pending.setdefault(connection, {})
        calls[number] = pending
        try:
            connection.send(Call(number, method.name, msgspec.Raw(wire.encode(request))))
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
            case Call() if self._serving[connection] >= MAX_CALLS_SERVED:
                connection.send(Reply(message.number, _NOTHING, f"over {MAX_CALLS_SERVED} calls at once"))
            case Call():
                self._serving[connection] += 1
                self._nursery.start_soon(self._answer, link, connection, message)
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

    async def _answer(self, link: Link, connection: Connection, call: Call) -> None:
        try:
            if call.method not in self._handlers:
                raise RemoteError(f"it doesn't serve {call.method!r}")
            method, handler = self._handlers[call.method]
            with trio.move_on_after(MAX_CALL_SECONDS):
                response = await handler(link, wire.decode(call.body, method.request))
                connection.send(Reply(call.number, msgspec.Raw(wire.encode(response))))
        except Exception as error:  # one bad call must not end the node
            if not isinstance(error, NetworkError):
                logger.exception("Serving %r for %s failed", call.method, link.contact)
            connection.send(Reply(call.number, _NOTHING, wire.printable(str(error))))
        finally:
            self._serving[connection] -= 1
            if not self._serving[connection]:
                del self._serving[connection]
