"""The operating system's sockets, as streams and listeners. A forked child inherits none of them."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable

import trio

from p2pavg.errors import ConnectionLostError

logger = logging.getLogger(__name__)

BACKLOG = 1024
SAME_HOST_BUFFER = 4 << 20
FEW_BYTES = 4096  # where the system tells no more, a backlog of heartbeats alone is taken to be no full window
SO_NWRITE = 0x1024  # macOS: the bytes in the send buffer
# Seconds, of which macOS calls the first TCP_KEEPALIVE. The count leaves it to the links to say when a peer is lost.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 90}
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_opening = threading.RLock()  # a fork waits for it, or the child could inherit a socket that isn't listed yet


def _open(make: Callable[[], socket.socket]) -> socket.socket:
    with _opening:
        _sockets.add(sock := make())
    sock.setblocking(False)
    return sock


def _close(sock: socket.socket) -> None:
    if sock.fileno() >= 0:
        trio.lowlevel.notify_closing(sock)
        sock.close()


def _give_up_inherited_sockets() -> None:
    """A forked child that kept them would make a dead parent look alive."""
    global _opening  # noqa: PLW0603
    _opening = threading.RLock()
    for sock in list(_sockets):
        sock.close()


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _opening.acquire(),  # noqa: PLW0108 - a child has a lock of its own
        after_in_parent=lambda: _opening.release(),  # noqa: PLW0108
        after_in_child=_give_up_inherited_sockets,
    )


def _lost(error: OSError) -> ConnectionLostError:
    return ConnectionLostError((error.strerror or str(error)).lower())


def _keep_alive(sock: socket.socket) -> None:
    """Some routers forget a connection that has been idle for 30 s, and kept lanes carry nothing for minutes."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _congestion_control(sock: socket.socket) -> bytes:
    """Its name, or nothing where the system doesn't tell."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    return b""


def is_bbr_the_default() -> bool:
    with contextlib.suppress(OSError), socket.socket() as new:
        return _congestion_control(new).startswith(b"bbr")
    return False


class SocketStream:
    """Plain non-blocking calls, not trio's socket: each of its checkpoints would cost a turn at the GIL."""

    def __init__(self, sock: socket.socket, remote_ip: str, remote_port: int = 0) -> None:
        self._socket = sock
        self.remote_ip, self.remote_port, self.local_port = remote_ip, remote_port, 0
        self.peer_pid: int | None = None
        self._near = False
        self._replaced: bytes | None = None  # the system's congestion control, while another is in use
        with contextlib.suppress(OSError):  # a connection that is reset already fails at its first use
            if sock.family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.local_port = sock.getsockname()[1]
                _keep_alive(sock)
            else:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SAME_HOST_BUFFER)
                self.peer_pid = _credentials(sock)[0] or None

    def unacknowledged(self) -> int:
        descriptor = self.descriptor()
        with contextlib.suppress(OSError):
            if sys.platform == "darwin":
                return self._socket.getsockopt(socket.SOL_SOCKET, SO_NWRITE)
            if sys.platform == "linux" and self._socket.family != socket.AF_UNIX:
                import fcntl
                import termios

                return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return 0

    def is_unanswered(self) -> bool:
        """Bytes that wait behind a full window don't count, while the probes of that window are answered."""
        with contextlib.suppress(OSError, ConnectionLostError):
            if sys.platform == "linux":
                _, _, timeouts, probes = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
                return timeouts > 0 or probes > 1
            return 0 < self.unacknowledged() < FEW_BYTES
        return False

    def uses_bbr(self) -> bool:
        """A route may name another congestion control than the system's."""
        return _congestion_control(self._socket).startswith(b"bbr")

    def begin_bulk(self, *, near: bool) -> None:
        """BBR sizes its window by the empty path's round trip, so it stalls when its ACKs queue behind data that goes
        the other way. On a short path that is most of the time. On a long one BBR copes better with loss, and begins
        anew: or it would keep the rate that this lane happened to have, and pause once its round trip is 10 s old.
        """
        if sys.platform != "linux" or (near and self._near):
            return
        self._near, option = near, (socket.IPPROTO_TCP, socket.TCP_CONGESTION)
        with contextlib.suppress(OSError):
            if self.uses_bbr():
                self._replaced = _congestion_control(self._socket)
                try:
                    self._socket.setsockopt(*option, b"cubic" if near else b"reno")
                except OSError:
                    self._socket.setsockopt(*option, b"reno")  # the only one that every user may choose
            if not near and self._replaced:
                self._socket.setsockopt(*option, self._replaced)

    def try_send(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.send(data, getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            return 0
        except OSError as error:
            raise _lost(error) from None

    def try_receive(self, limit: int) -> bytes:
        try:
            if data := self._socket.recv(limit):
                return data
        except BlockingIOError:
            return b""
        except OSError as error:
            raise _lost(error) from None
        raise ConnectionLostError("closed by the other end")

    def try_receive_into(self, buffer: memoryview) -> int:
        try:
            if count := self._socket.recv_into(buffer):
                return count
        except BlockingIOError:
            return 0
        except OSError as error:
            raise _lost(error) from None
        raise ConnectionLostError("closed by the other end")

    async def wait_writable(self) -> None:
        try:
            await trio.lowlevel.wait_writable(self.descriptor())
        except trio.ClosedResourceError:
            raise ConnectionLostError("closed at this end") from None

    async def wait_readable(self) -> None:
        try:
            await trio.lowlevel.wait_readable(self.descriptor())
        except trio.ClosedResourceError:
            raise ConnectionLostError("closed at this end") from None

    def descriptor(self) -> int:
        if (descriptor := self._socket.fileno()) < 0:
            raise ConnectionLostError("closed at this end")
        return descriptor

    def close(self) -> None:
        _close(self._socket)


class SocketListener:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._tcp = sock.family != socket.AF_UNIX
        self.port: int = sock.getsockname()[1] if self._tcp else 0

    async def accept(self) -> SocketStream:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                with _opening:
                    sock, remote = self._socket.accept()
                    _sockets.add(sock)
            except OSError as error:  # all others concern one connection, which was lost while it queued
                if error.errno in _EXHAUSTED:
                    logger.warning("Can't accept connections: %s. Raise `ulimit -n`", error.strerror)
                    await trio.sleep(1)
                continue
            if self._tcp or _is_same_user(sock):
                sock.setblocking(False)
                if not self._tcp:
                    return SocketStream(sock, "127.0.0.1")
                return SocketStream(sock, remote[0].partition("%")[0], remote[1])
            sock.close()

    def close(self) -> None:
        _close(self._socket)


def _credentials(sock: socket.socket) -> tuple[int, ...]:
    """The other end's process, user and group."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "same-host streams need Linux")
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def _is_same_user(sock: socket.socket) -> bool:
    return _credentials(sock)[1] == os.geteuid()


def listen(family: socket.AddressFamily, where: tuple[str, int] | str) -> SocketListener:
    """Raises OSError."""
    return SocketListener(_open(lambda: socket.create_server(where, family=family, backlog=BACKLOG)))


def reserve(family: socket.AddressFamily) -> socket.socket:
    """A socket that holds a free port for `connect`. Raises OSError."""
    sock = _open(lambda: socket.socket(family))
    try:
        sock.bind(("", 0))
        _share_port(sock)  # only now, or the system could pick a port that is shared already
    except OSError:
        sock.close()
        raise
    return sock


def _share_port(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


async def connect(family: socket.AddressFamily, ip: str, port: int, from_port: int = 0) -> SocketStream:
    """Raises OSError."""
    sock = _open(lambda: socket.socket(family))
    try:
        if from_port:
            _share_port(sock)
            sock.bind(("", from_port))
        code = sock.connect_ex((ip, port))
        if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            await trio.lowlevel.wait_writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if not code and sock.getsockname() == sock.getpeername():
            code = errno.ECONNREFUSED  # TCP lets a socket connect to itself where nobody listens
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        _close(sock)
        raise
    return SocketStream(sock, ip, port)


def connect_same_user(name: str) -> SocketStream | None:
    """A stream to the Unix socket of that name, if it is there and this user's."""
    try:
        sock = _open(lambda: socket.socket(socket.AF_UNIX))
    except OSError:
        return None
    if sock.connect_ex(name) == 0 and _is_same_user(sock):
        return SocketStream(sock, "127.0.0.1")
    sock.close()
    return None
