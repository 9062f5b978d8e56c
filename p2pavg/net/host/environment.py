"""What protocol code takes from the outside world, so that a simulator can stand in for it."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Protocol, TypeVar

from p2pavg.net.address import Address

T = TypeVar("T")


class Stream(Protocol):
    """A non-blocking byte stream. Once it is reset, or closed at either end, its methods raise ConnectionLostError."""

    @property
    def remote_ip(self) -> str: ...

    @property
    def remote_port(self) -> int:
        """0 for a same-host stream, as is `local_port`."""

    @property
    def local_port(self) -> int: ...

    @property
    def peer_pid(self) -> int | None:
        """The process at the other end of a same-host stream, if this one can see it."""

    def descriptor(self) -> int | None:
        """For another thread to move bytes through, if the environment has real sockets."""

    def unacknowledged(self) -> int:
        """How many of the bytes that were taken are still on their way to another host; 0 if the system can't tell."""

    def is_unanswered(self) -> bool:
        """Whether the other host leaves our packets unacknowledged, as a frozen process's kernel doesn't."""

    def begin_bulk(self, *, near: bool) -> None:
        """Bulk data is about to leave, in a window that its sender bounds. `near` is whether its path is short."""

    def try_send(self, data: bytes | memoryview) -> int:
        """Return how many bytes were taken; 0 means to wait."""

    def try_receive(self, limit: int) -> bytes:
        """Return what has arrived; nothing means to wait."""

    def try_receive_into(self, buffer: memoryview) -> int: ...

    async def wait_writable(self) -> None: ...

    async def wait_readable(self) -> None: ...

    def close(self) -> None: ...


class Listener(Protocol):
    @property
    def port(self) -> int: ...

    async def accept(self) -> Stream: ...

    def close(self) -> None: ...


class Port(Protocol):
    """A local port, from which several connections may be dialled."""

    @property
    def number(self) -> int: ...

    async def connect(self, address: Address) -> Stream:
        """Like `Environment.connect`."""

    def close(self) -> None:
        """Its connections stay open."""


class Environment(Protocol):
    """Deadlines come from trio's clock. Sockets, randomness, the time of day and threads come from here."""

    @property
    def rng(self) -> random.Random: ...

    @property
    def has_real_sockets(self) -> bool: ...

    @property
    def yields_to_loss(self) -> bool:
        """Whether TCP slows down for each lost packet, as CUBIC and Reno do. BBR doesn't."""

    @property
    def max_descriptors(self) -> int:
        """How many files and sockets the process may have open."""

    def usage(self) -> tuple[int, int]:
        """The process's open descriptors and resident bytes."""

    def wall_time(self) -> float: ...

    def local_ips(self) -> list[str]:
        """This host's addresses, those most likely to be reachable first and loopback last."""

    async def listen(self, address: Address) -> Listener:
        """Raises ListenError."""

    async def connect(self, address: Address) -> Stream:
        """Raises DialError. The caller bounds the wait."""

    def reserve_port(self, *, ipv6: bool) -> Port:
        """Raises DialError."""

    def listen_same_host(self, name: str) -> Listener | None:
        """Listen for processes of this host and user alone, where the system can."""

    async def connect_same_host(self, name: str) -> Stream | None: ...

    async def compute(self, size: float, function: Callable[..., T], *args: object) -> T:
        """Call a function that works through `size` bytes without the GIL, on a worker thread if that pays."""
