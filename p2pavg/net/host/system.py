"""The real environment: the operating system's sockets, clock, randomness and threads."""

from __future__ import annotations

import errno
import ipaddress
import logging
import os
import random
import socket
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import psutil
import trio

from p2pavg.errors import DialError, DialFailure, ListenError
from p2pavg.net.address import Address
from p2pavg.net.host import sockets
from p2pavg.net.host.machine import usable_cores
from p2pavg.net.host.sockets import SocketListener, SocketStream

T = TypeVar("T")
logger = logging.getLogger(__name__)

ATTEMPT_TIMEOUT = 2.0  # for one of a name's IP addresses, while others are left to try
_FAMILIES = {"4": socket.AF_INET, "6": socket.AF_INET6}


async def _resolve(address: Address) -> list[tuple[socket.AddressFamily, str]]:
    family = _FAMILIES.get(address.kind[-1], socket.AF_UNSPEC)
    if address.kind.startswith("ip"):
        return [(family, address.host)]
    found = await trio.socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
    return sorted(dict.fromkeys((entry[0], str(entry[4][0])) for entry in found), key=lambda entry: entry[0])


class ReservedPort:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.number: int = sock.getsockname()[1]

    async def connect(self, address: Address) -> SocketStream:
        try:
            ips = [ip for family, ip in await _resolve(address) if family == self._socket.family]
            if not ips:
                raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
            return await sockets.connect(self._socket.family, ips[0], address.port, self.number)
        except OSError as error:
            raise DialError(DialFailure.UNREACHABLE, (error.strerror or str(error)).lower()) from None

    def close(self) -> None:
        self._socket.close()


class System:
    has_real_sockets = True

    def __init__(self) -> None:
        self.rng: random.Random = random.SystemRandom()
        self.yields_to_loss = not sockets.is_bbr_the_default()
        # With few cores a thread adds no speed, so only work that would delay heartbeats goes there.
        self._inline_limit = 512 << 10 if usable_cores() >= 4 else 16 << 20

    @property
    def max_descriptors(self) -> int:
        limit = os.sysconf("SC_OPEN_MAX")  # the soft RLIMIT_NOFILE
        return limit if limit > 0 else sys.maxsize

    def usage(self) -> tuple[int, int]:
        try:
            process = psutil.Process()
            return process.num_fds(), process.memory_info().rss
        except (OSError, psutil.Error) as error:  # to count descriptors takes one
            return self.max_descriptors if getattr(error, "errno", None) == errno.EMFILE else 0, 0

    def wall_time(self) -> float:
        return time.time()

    def local_ips(self) -> list[str]:
        ranked = {}
        for interface, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family in _FAMILIES.values():
                    ip = ipaddress.ip_address(entry.address.partition("%")[0])
                    if not ip.is_link_local:
                        bridge = interface.startswith(("docker", "br-", "virbr", "cni"))
                        ranked[str(ip)] = (ip.is_loopback, bridge, ip.version, not ip.is_global)
        return sorted(ranked, key=ranked.__getitem__)

    async def listen(self, address: Address) -> SocketListener:
        try:
            family, ip = (await _resolve(address))[0]
            if Address.of(ip.partition("%")[0], 0).is_loopback and not address.is_loopback:
                logger.warning(
                    "Listening on %s alone, where no other machine can dial this peer: that is what the name %s means "
                    "here (see /etc/hosts). Listen on 0.0.0.0, and give the name as announce_maddrs",
                    ip,
                    address.host,
                )
            return sockets.listen(family, (ip, address.port))
        except OSError as error:
            advice = {
                errno.EADDRINUSE: "the port is in use; choose another, or 0 for any free one",
                errno.EADDRNOTAVAIL: "this machine has no such address; listen on 0.0.0.0 and announce this one",
            }
            raise ListenError(f"can't listen on {address}: {advice.get(error.errno or 0, error.strerror)}") from None

    async def connect(self, address: Address) -> SocketStream:
        stream = await self._connect(address)
        self.yields_to_loss = not stream.uses_bbr()
        return stream

    async def _connect(self, address: Address) -> SocketStream:
        try:
            *others, last = await _resolve(address)
        except OSError as error:
            raise DialError(DialFailure.UNRESOLVED, f"the host name doesn't resolve ({error.strerror})") from None
        refused = False
        try:
            for family, ip in others:
                try:
                    with trio.move_on_after(ATTEMPT_TIMEOUT):
                        return await sockets.connect(family, ip, address.port)
                except OSError as error:
                    refused |= isinstance(error, ConnectionRefusedError)
            return await sockets.connect(*last, address.port)
        except OSError as error:
            if refused or isinstance(error, ConnectionRefusedError):
                raise DialError(DialFailure.REFUSED, "connection refused: nothing listens on that port") from None
            advice = " in this process; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
            raise DialError(DialFailure.UNREACHABLE, f"{(error.strerror or str(error)).lower()}{advice}") from None

    def reserve_port(self, *, ipv6: bool) -> ReservedPort:
        try:
            return ReservedPort(sockets.reserve(socket.AF_INET6 if ipv6 else socket.AF_INET))
        except OSError as error:
            raise DialError(DialFailure.UNREACHABLE, f"no port to dial from ({error.strerror})") from None

    def listen_same_host(self, name: str) -> SocketListener | None:
        # Linux's abstract sockets leave no file behind, and reach no further than the network namespace.
        if sys.platform != "linux":
            return None
        try:
            return sockets.listen(socket.AF_UNIX, f"\0{name}")
        except OSError:
            return None

    async def connect_same_host(self, name: str) -> SocketStream | None:
        return sockets.connect_same_user(f"\0{name}") if sys.platform == "linux" else None

    async def compute(self, size: float, function: Callable[..., T], *args: object) -> T:
        if size < self._inline_limit:
            return function(*args)
        try:
            return await trio.to_thread.run_sync(function, *args)
        except RuntimeError as error:  # Python 3.12.0 to 3.12.2 start none at exit, which is when a trainer hands over
            if "new thread at interpreter shutdown" not in str(error):
                raise
        return function(*args)
