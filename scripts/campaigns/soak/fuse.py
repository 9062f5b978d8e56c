"""Sets a fault off at a chosen write of this process's sockets, so that it can land between any two messages."""

import ctypes
import threading
from collections.abc import Callable
from typing import NamedTuple

import psutil

from p2pavg.allreduce.carrier import Carrier
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.matchmaking.participant import Participant
from p2pavg.net.host.sockets import SocketStream


class Moment(NamedTuple):
    anchor: str  # before the step, once it is called, once it is in a round, or once the mean is staged
    writes: int = 0  # that still go out after the anchor

    def __str__(self) -> str:
        return f"{self.anchor}+{self.writes}"


class Fuse:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._action: Callable[[], None] | None = None
        self._moment = Moment("idle")
        self._left: int | None = None
        _before(SocketStream, "try_send", self._on_write)
        _before(Carrier, "_on_news", self._on_write)  # a round's frames are written natively, so lanes' ends count
        _before(Payload, "open", lambda: self.reach("entered"))
        _before(Participant, "mark_ready", lambda: self.reach("ready"))

    def arm(self, moment: Moment, action: Callable[[], None]) -> None:
        self._moment, self._left, self._action = moment, None, action
        if moment.anchor == "idle":
            self.fire()

    def reach(self, anchor: str) -> None:
        if self._left is None and anchor == self._moment.anchor:
            self._left = self._moment.writes

    def fire(self) -> None:
        """Harmless twice, so a step that made too few writes can still end with its fault."""
        with self._lock:
            action, self._action = self._action, None
            if action:
                action()

    def _on_write(self) -> None:
        if self._left is not None:
            self._left -= 1
            if self._left == -1:
                self.fire()


def _before(owner: type, name: str, hook: Callable[[], None]) -> None:
    method = getattr(owner, name)

    def hooked(*arguments: object) -> object:
        hook()
        return method(*arguments)

    setattr(owner, name, hooked)


def reset_connections() -> None:
    """Connecting a TCP socket to AF_UNSPEC makes Linux send a reset, and fail the socket at this end too."""
    connect, unspecified = ctypes.PyDLL(None).connect, bytes(16)
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_ESTABLISHED:
            connect(connection.fd, unspecified, len(unspecified))
