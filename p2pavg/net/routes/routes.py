"""A node's `Router`, and its searches: the I/O of the steps that `choice` orders.

It remembers which route to a peer has worked, and has relayed pairs try again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Sequence

import trio

from p2pavg.errors import DialError, DialFailure, NetworkError
from p2pavg.net import lanes
from p2pavg.net.address import Address
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.routes import choice
from p2pavg.net.routes.callee import Callee
from p2pavg.net.routes.circuits import Circuits, is_lively
from p2pavg.net.routes.holes import Holes
from p2pavg.net.routes.messages import (
    INTRODUCE,
    MAX_DELAY,
    MAX_PATIENCE,
    REQUEST_ROUTE,
    Introduction,
    RouteAnswer,
    RouteRequest,
)
from p2pavg.net.routes.relay import Relay
from p2pavg.net.routes.vias import Vias
from p2pavg.net.tasks import first_of
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.dialler import Dialled
from p2pavg.net.transport.handshake import GARBLED, TICKET_SIZE, Hello, Purpose
from p2pavg.net.wire import Contact, Ways, printable

logger = logging.getLogger(__name__)

MAX_INTRODUCERS = 5
MAX_RELAYS = 3
INTRODUCER_START = 0.5  # one introducer's head start on the next
NEARBY_SECONDS = 1.0  # for a host of our own network to accept; a longer wait would hold up the next search
CALL_SHARE = 0.8  # of a dial's time, for a request and its answer
FIRST_RETRY, LONGEST_RETRY = 5.0, 600.0  # between a relayed pair's tries to do better
PROVEN = (DialFailure.DUPLICATE_IDENTITY, DialFailure.BUSY, DialFailure.NOT_INVITED)  # after the peer has shown its id


class Routes:
    def __init__(self, node: Node, nursery: trio.Nursery) -> None:
        self.holes, self.circuits, self.relay = Holes(node), Circuits(node), Relay(node)
        self.vias = Vias(node, self.holes)
        Callee(node, nursery, self.holes, self.circuits)  # the node's handlers keep it
        self.awaited_legs: dict[tuple[bytes, PeerID], trio.MemorySendChannel[Channel]] = {}  # by ticket and callee
        self._node, self._nursery = node, nursery
        self._retrying: set[Link] = set()
        self._reported: weakref.WeakSet[Link] = weakref.WeakSet()
        self._told_of_relay = False

    async def open(self, link: Link, purpose: Purpose) -> Dialled:
        """A search starts again, once, if what it set out from has changed."""
        was_dialable, was_relayed = link.contact.dialable, link.route is Route.RELAYED
        if was_dialable or was_relayed:
            relays = set(self.circuits.lively_relays() if was_relayed else ())
            with trio.CancelScope() as outdated:

                def check(_now: float) -> None:
                    lively = self.circuits.lively_relays() if was_relayed else []
                    # A peer behind NAT announces addresses until its first dial-back.
                    if (was_dialable and link.contact.behind_nat) or (lively and relays.isdisjoint(lively)):
                        outdated.cancel()

                self._node.pulse.add(check)
                try:
                    return await self._search(link, purpose)
                finally:
                    self._node.pulse.remove(check)
        return await self._search(link, purpose)

    async def _search(self, link: Link, purpose: Purpose) -> Dialled:
        search = Search(self._node, self, link, purpose, may_relay=True)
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
        if link not in self._retrying:
            self._retrying.add(link)
            self._nursery.start_soon(self._do_better, link)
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
        return (hello.ticket, hello.contact.peer_id) in self.awaited_legs or self.relay.expects(hello)

    async def serve_leg(self, leg: Channel, hello: Hello) -> bool:
        if search := self.awaited_legs.pop((hello.ticket, hello.contact.peer_id), None):
            search.send_nowait(leg)
            return True
        await self.relay.serve(leg, hello)
        return False

    async def _do_better(self, link: Link) -> None:
        node, pause = self._node, FIRST_RETRY
        while link.route is Route.RELAYED and link in node.links.values():
            await trio.sleep(pause * node.env.rng.uniform(0.5, 1.0))
            in_use = not link.fault and link.silence < (node.peer_timeout if link.watched else lanes.IDLE_SECONDS)
            if link.route is Route.RELAYED and in_use:
                pause = min(2 * pause, LONGEST_RETRY)
                with contextlib.suppress(DialError):
                    dialled = await Search(node, self, link, Purpose.CONTROL, may_relay=False).run()
                    node.adopt(dialled)
                    logger.info(
                        "%s no longer needs a relay: the route to it is %s", link.contact, dialled.channel.route
                    )
        self._retrying.remove(link)


class Search:
    def __init__(self, node: Node, routes: Routes, link: Link, purpose: Purpose, *, may_relay: bool) -> None:
        self.alive = False  # whether the peer has answered a request
        self._node, self._routes, self._link, self._purpose = node, routes, link, purpose
        self._peer_id = link.contact.peer_id
        self._addresses = link.addresses
        ways = link.contact.ways
        self._nearby = [each for each in ways.nearby if each not in self._addresses] if ways else []
        self._introducers, relays = self._find_neighbours()
        self._relays = relays if may_relay and node.config.use_relay else []
        self._direct_error: DialError | None = None
        self._errors: list[DialError] = []
        # A peer that announces addresses is given up after the time of one dial, whatever else was tried.
        self._deadline = node.pulse.now() + node.dialler.timeout if link.contact.dialable else math.inf

    def _find_neighbours(self) -> tuple[list[Contact], list[Contact]]:
        """Who can pass a request on, the peer itself if it is connected, and who can relay."""
        node, link, contact = self._node, self._link, self._link.contact
        if link.relays and contact.dialable:
            return [], []
        vias = contact.ways.vias if contact.ways else ()
        ours = [*self._routes.circuits.lively_relays(), *self._routes.vias.links]
        if not contact.dialable:
            ours += [each for each in node.links.values() if each.watched]
        ours = [each for each in ours if each is not link and is_lively(each, node.peer_timeout)]
        itself = [contact] if is_lively(link, node.peer_timeout) else []
        theirs = sorted((via.contact for via in vias), key=lambda each: node.connected(each.peer_id) is None)
        relays = [via.contact for via in vias if via.relays] + [each.contact for each in ours if each.relays]
        return (
            self._distinct([*itself, *theirs, *(each.contact for each in ours)])[:MAX_INTRODUCERS],
            sorted(self._distinct(relays), key=lambda each: self._routes.circuits.doubt(each.peer_id))[:MAX_RELAYS],
        )

    def _distinct(self, contacts: list[Contact]) -> list[Contact]:
        return list({each.peer_id: each for each in contacts if each.peer_id != self._node.peer_id}.values())

    async def run(self) -> Dialled:
        """Raises DialError."""
        node, askable, outside = self._node, bool(self._introducers), self._routes.holes.outside
        options = choice.RouteOptions(
            announced=bool(self._addresses),
            nearby=bool(self._nearby),
            reverse=askable and node.contact.dialable,
            # Until its first dial-back is over, a peer behind NAT takes itself for dialable.
            punch=askable and outside is not None and (outside.translated or not node.contact.dialable),
            relays=len(self._relays),
            last=self._link.route,
        )
        steps = choice.order(options, node.dialler.timeout)
        attempts = [(functools.partial(self._take, step), step.head_start) for step in steps]
        if dialled := await first_of(attempts, self._errors, lambda loser: loser.channel.close()):
            return dialled
        if self.alive and not self._relays:
            self._errors.append(DialError(DialFailure.UNREACHABLE, "there is no relay that both may use"))
        raise choice.explain(self._direct_error, self._errors, dialable=self._link.contact.dialable, alive=self.alive)

    async def _take(self, step: choice.RouteTry) -> Dialled | None:
        if step.route is Route.DIRECT:
            return await (self._dial_nearby() if step.number else self._dial_announced())
        node, ticket = self._node, self._node.env.rng.randbytes(TICKET_SIZE)
        seconds = min(node.dialler.timeout, self._deadline - node.pulse.now())
        with node.pulse.patience(seconds):
            if step.route is Route.RELAYED:
                return await self._relayed(self._relays[step.number], ticket)
            return await self._greet(await (self._reverse if step.route is Route.REVERSE else self._punch)(ticket))
        raise DialError(DialFailure.UNREACHABLE, f"no {step.route} route came up in {max(seconds, 0):.3g} s")

    async def _dial_announced(self) -> Dialled | None:
        # Only a control connection's failure is held against the peer.
        on_error = self._link.on_address_error if self._purpose is Purpose.CONTROL else None
        try:
            return await self._node.dialler.race(self._addresses, self._peer_id, self._purpose, on_error)
        except DialError as error:
            self._direct_error = error
            return None

    async def _dial_nearby(self) -> Dialled | None:
        """Whoever answers there may be a stranger, so a failure says nothing, and isn't awaited for long."""
        dialler = self._node.dialler
        try:
            with self._node.pulse.patience(min(choice.TRUSTED_START, dialler.timeout)):
                limit = min(NEARBY_SECONDS, dialler.timeout / 8)
                return await dialler.race(self._nearby, self._peer_id, self._purpose, connect_timeout=limit)
        except DialError as error:
            if error.failure in PROVEN:
                raise
        return None

    async def _reverse(self, ticket: bytes) -> Channel:
        self._routes.awaited_legs[ticket, self._peer_id], legs = trio.open_memory_channel[Channel](1)
        try:
            await self._request(Route.REVERSE, ticket)
            return (await legs.receive()).stripped(Route.REVERSE)
        finally:
            self._routes.awaited_legs.pop((ticket, self._peer_id), None)
            with contextlib.suppress(trio.WouldBlock):
                legs.receive_nowait().close()  # it came, and the search was cancelled or refused all the same

    async def _punch(self, ticket: bytes) -> Channel:
        try:
            async with self._routes.holes.open() as hole:
                answer = await self._request(Route.PUNCHED, ticket, hole.outside)
                return await self._routes.holes.punch(hole, answer.hole)
        except DialError as error:
            if error in self._errors:
                raise
            raise DialError(DialFailure.UNREACHABLE, str(error)) from None  # it isn't the callee's failure

    async def _relayed(self, contact: Contact, ticket: bytes) -> Dialled:
        await self._ask(contact, Route.RELAYED, ticket, None)
        relay = self._node.connected(contact.peer_id) or self._node.link(contact)
        try:
            channel = await self._routes.circuits.dial_leg(relay, ticket, self._link.contact)
        except DialError as error:
            raise DialError(DialFailure.UNREACHABLE, f"the relay {contact} took no leg: {error}") from None
        return await self._greet(channel)

    async def _greet(self, channel: Channel) -> Dialled:
        try:
            return Dialled(channel, await self._node.dialler.greet(channel, self._purpose, self._peer_id), None)
        except DialError as error:
            if error.failure in PROVEN:
                raise
            if channel.on_damage and error.failure in GARBLED:
                channel.on_damage()
            way = f"through the relay {channel.relay}" if channel.relay else f"on a {channel.route} route"
            raise DialError(DialFailure.UNREACHABLE, f"the handshake failed {way}: {error}") from None

    async def _request(self, route: Route, ticket: bytes, hole: Address | None = None) -> RouteAnswer:
        asks = [
            (functools.partial(self._ask, each, route, ticket, hole), INTRODUCER_START) for each in self._introducers
        ]
        if answer := await first_of(asks, self._errors):
            return answer
        raise self._errors[-1]

    async def _ask(self, introducer: Contact, route: Route, ticket: bytes, hole: Address | None) -> RouteAnswer:
        node = self._node
        # What a via is said to be may be older than what we know of it.
        known = node.connected(introducer.peer_id) or node.link(introducer)
        if not known.connections and not known.addresses:  # a seed behind a tunnel announces none of its own
            known.update(introducer)
        request = RouteRequest(route, ticket, node.contact, hole, min((known.rtt or 0.0) / 2, MAX_DELAY))
        try:
            if introducer.peer_id != self._peer_id:
                introduction = Introduction(self._peer_id, request, min(node.peer_timeout, MAX_PATIENCE))
                answer = await node.call(known.contact, INTRODUCE, introduction, CALL_SHARE * node.dialler.timeout)
            elif connection := self._link.connection:
                answer = await node.rpc.call(connection, REQUEST_ROUTE, request)
            else:
                answer = RouteAnswer.no("its connection has closed", from_callee=False)
        except NetworkError as error:
            raise DialError(DialFailure.UNREACHABLE, f"{introducer} passed no request on: {error}") from None
        self.alive |= answer.from_callee
        if answer.refusal:
            own = answer.refusal.failure in (DialFailure.SILENT, DialFailure.BUSY)
            raise DialError(
                answer.refusal.failure if own else DialFailure.UNREACHABLE, printable(answer.refusal.detail)
            )
        return answer
