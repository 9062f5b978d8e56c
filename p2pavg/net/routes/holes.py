"""Hole punching: two peers dial each other at once, so that each router takes the other's packets for answers.

That is TCP's simultaneous open, and needs no listener. It works if each router gives a socket one outside port whomever
it dials, and that port is known: because the router keeps ports, or because a neighbour has just seen it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

import trio
from msgspec.structs import replace

from p2pavg.errors import DialError, DialFailure
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Port
from p2pavg.net.node import Node
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.dialler import Dialled
from p2pavg.net.transport.handshake import Purpose

PUNCH_SECONDS = 3.5  # a lost SYN is sent again after 1 s and after 3 s
RETRY_SECONDS = 0.2


class Outside(NamedTuple):
    """How a neighbour saw a connection of ours."""

    seen: Address
    kept_port: bool
    neighbour: Address
    translated: bool  # whether `seen` is a router's address

    @property
    def remoteness(self) -> tuple[bool, bool]:
        return self.seen.is_global, self.translated


class Hole(NamedTuple):
    port: Port
    outside: Address


class Holes:
    def __init__(self, node: Node) -> None:
        self.outside: Outside | None = None
        self._node = node
        self._local_ips = node.env.local_ips()

    def observe(self, dialled: Dialled) -> bool:
        """Return whether the neighbour saw an address that isn't ours."""
        seen, channel = dialled.hello.seen, dialled.channel
        if seen is None or not seen.is_unicast or dialled.address is None:
            return False
        neighbour = dialled.address.with_peer(dialled.hello.contact.peer_id)
        view = Outside(seen, seen.port == channel.stream.local_port, neighbour, seen.host not in self._local_ips)
        if not channel.proxied and (self.outside is None or view.remoteness >= self.outside.remoteness):
            self.outside = view
        return view.translated

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Hole]:
        """Raises DialError."""
        if (outside := self.outside) is None:
            raise DialError(DialFailure.UNREACHABLE, f"{self._node.contact} doesn't know its outside address")
        with ExitStack() as stack:
            port = self._node.env.reserve_port(ipv6=outside.seen.kind == "ip6")
            stack.callback(port.close)
            seen: Address | None = replace(outside.seen, port=port.number)
            if not outside.kept_port:
                channel, hello, _ = await self._node.dialler.dial(outside.neighbour, Purpose.CHECK, port=port)
                stack.callback(channel.close)
                seen = hello.seen
            if seen is None or not seen.is_unicast:
                raise DialError(DialFailure.UNREACHABLE, f"{outside.neighbour} doesn't tell what port it sees")
            yield Hole(port, seen)

    async def punch(self, hole: Hole, target: Address | None) -> Channel:
        """Raises DialError."""
        if target is None or not target.is_unicast or target.kind != hole.outside.kind or not target.port:
            raise DialError(DialFailure.UNREACHABLE, f"no hole can be punched from {hole.outside} to {target}")
        node = self._node
        with node.pulse.patience(min(PUNCH_SECONDS, node.dialler.timeout / 2)):
            while True:
                try:
                    channel = Channel(await hole.port.connect(target), node.env, node.pulse)
                except DialError:  # some routers refuse what comes before their own side has dialled
                    await trio.sleep(RETRY_SECONDS)
                else:
                    channel.route = Route.PUNCHED
                    return channel
        raise DialError(DialFailure.UNREACHABLE, "the routers let no hole be punched")
