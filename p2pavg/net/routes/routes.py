"""A node's `Router`. It remembers which route to a peer has worked, and has relayed pairs try again."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import trio

from p2pavg.errors import DialError, DialFailure
from p2pavg.net import lanes
from p2pavg.net.address import Address
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.routes import choice
from p2pavg.net.routes.callee import Callee
from p2pavg.net.routes.circuits import Circuits
from p2pavg.net.routes.holes import Holes
from p2pavg.net.routes.relay import Relay
from p2pavg.net.routes.search import Caller, Search
from p2pavg.net.routes.vias import Vias
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.dialler import Dialled
from p2pavg.net.transport.handshake import Hello, Purpose
from p2pavg.net.wire import Ways

logger = logging.getLogger(__name__)


@dataclass
class _Retry:
    due: float
    tries: int = 0


class Routes:
    def __init__(self, node: Node, nursery: trio.Nursery) -> None:
        self.holes, self.circuits, self.relay = Holes(node), Circuits(node), Relay(node)
        self.vias = Vias(node, self.holes)
        self._caller = Caller(node, self.holes, self.circuits, self.vias)
        Callee(node, nursery, self.holes, self.circuits)  # the node's handlers keep it
        self._node, self._nursery = node, nursery
        self._retries: weakref.WeakKeyDictionary[Link, _Retry] = weakref.WeakKeyDictionary()
        self._reported: weakref.WeakSet[Link] = weakref.WeakSet()
        self._told_of_relay = False

    async def open(self, link: Link, purpose: Purpose) -> Dialled:
        if link.contact.dialable:
            # A peer behind NAT announces addresses until its first dial-back. Once it has withdrawn them, start again.
            with trio.CancelScope() as outdated:

                def check(_now: float) -> None:
                    if link.contact.behind_nat:
                        outdated.cancel()

                self._node.pulse.add(check)
                try:
                    return await self._search(link, purpose)
                finally:
                    self._node.pulse.remove(check)
        return await self._search(link, purpose)

    async def _search(self, link: Link, purpose: Purpose) -> Dialled:
        search = Search(self._caller, link, purpose, may_relay=True)
        try:
            dialled = await search.run()
        except DialError as error:
            needed = purpose is Purpose.LANE or (link.watched and not link.connections)
            if search.alive and needed and error.failure is DialFailure.UNREACHABLE and link not in self._reported:
                self._reported.add(link)
                advice = "Run the seed with --relay, or " + self._port_to_open()
                logger.warning("Can't reach %s: %s. %s", link.contact, error, advice)
            raise
        if purpose is Purpose.LANE:
            self.note(link, dialled.channel, purpose)
        return dialled

    def note(self, link: Link, channel: Channel, purpose: Purpose) -> None:
        if channel.route is not link.route:
            logger.debug("The route to %s is %s", link.contact, channel.route)
        link.route = channel.route
        if channel.route is not Route.RELAYED:
            return
        self._retries.setdefault(link, _Retry(self._due(0)))
        if purpose is Purpose.LANE and not self._told_of_relay:
            self._told_of_relay = True
            logger.warning(
                "Tensors to and from %s cross the relay %s, whose link may be slow or metered. To avoid that, %s",
                link.contact,
                channel.relay,
                self._port_to_open(),
            )

    def _port_to_open(self) -> str:
        node = self._node
        if not node.listening:
            return "open a TCP port to the other peer, and pass it as host_maddrs there"
        if node.config.listen[0].port:
            return f"forward TCP port {node.listening[0].port} to this machine, or a port to the other"
        return (
            f"forward TCP port {node.listening[0].port} to this machine, or a port to the other. That port changes at "
            f'each start, unless you pass host_maddrs="0.0.0.0:{node.listening[0].port}"'
        )

    def choose_ways(self, addresses: Sequence[Address]) -> Ways | None:
        return self.vias.choose(addresses)

    def observe(self, dialled: Dialled) -> bool:
        return self.holes.observe(dialled)

    def expects(self, hello: Hello) -> bool:
        return self._caller.arrival_of(hello) is not None or self.relay.expects(hello)

    async def serve_leg(self, leg: Channel, hello: Hello) -> bool:
        if arrival := self._caller.arrival_of(hello):
            arrival.leg = leg
            arrival.came.set()
            return True
        await self.relay.serve(leg, hello)
        return False

    def tick(self, now: float) -> None:
        if self.vias.stale:
            self._node.set_addresses(self._node.contact.addresses)
        self.circuits.tick(now)
        self.relay.tick(now)
        for link, retry in list(self._retries.items()):
            in_use = not link.fault and link.silence < (self._node.peer_timeout if link.watched else lanes.IDLE_SECONDS)
            if link.route is Route.RELAYED and now >= retry.due and in_use:
                retry.tries += 1
                retry.due = self._due(retry.tries) + self._node.dialler.timeout
                self._nursery.start_soon(self._do_better, link)

    def _due(self, tries: int) -> float:
        return self._node.pulse.now() + choice.retry_pause(tries) * self._node.env.rng.uniform(0.5, 1.0)

    async def _do_better(self, link: Link) -> None:
        with contextlib.suppress(DialError):
            dialled = await Search(self._caller, link, Purpose.CONTROL, may_relay=False).run()
            self._node.adopt(dialled)
            logger.info("%s no longer needs a relay: the route to it is %s", link.contact, dialled.channel.route)
