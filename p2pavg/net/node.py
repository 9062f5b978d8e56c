"""A node: this peer's end of the network, and its links to the others.

- Each incarnation of a peer has one link, which outlasts its connections. Callers that need one share a dial.
- A second incarnation of an identity is refused while the first shows life, and otherwise replaces it.
- A connection is closed when it is idle and unwatched, or doubles another. At the limit, the idlest makes way.
- A new order goes to all connected peers, and all orders go to one whose hello shows that it has others.
- How a stream to a peer comes about is up to the node's `Router`.
"""

from __future__ import annotations

import functools
import logging
import math
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import Protocol

import trio
from msgspec.structs import replace

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, ProtocolError, Reason
from p2pavg.net import wire
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import NO_KEY, Key
from p2pavg.net.address import Address, kind_of
from p2pavg.net.connection import Bye, Connection, Control, NewContact, NewOrders, Ping, Pong, StillArriving
from p2pavg.net.host.environment import Environment
from p2pavg.net.identity import Identity, PeerID
from p2pavg.net.lanes import Lanes, same_host_name
from p2pavg.net.limits import MAX_CONNECTIONS, Budgets, SocketLimits
from p2pavg.net.link import Link
from p2pavg.net.pulse import Pulse
from p2pavg.net.rpc import Rpc
from p2pavg.net.tasks import call_each, open_tasks
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.dialler import Dialled, Dialler
from p2pavg.net.transport.handshake import Handshaker, Hello, Purpose, Refusal
from p2pavg.net.transport.proxy import Proxy
from p2pavg.net.transport.server import Server
from p2pavg.net.wire import MAX_ADDRESSES, Contact, Method, Request, Response, Ways

logger = logging.getLogger(__name__)

MAX_LINKS = 2 * MAX_CONNECTIONS
IDLE_SECONDS = 60.0
FORGET_SECONDS = 3600.0
SWEEP_SECONDS = 5.0
RIVAL_SECONDS = 2.0  # how long an identity's holder has to show that it is alive
GOODBYE_SECONDS = 0.5


@dataclass(frozen=True)
class NodeConfig:
    """`DHT` makes one from a user's arguments, and checks them."""

    identity: Identity
    name: str  # a guest's is that of its invitation
    credit: str = ""  # whom a run credits with an owner's work, if not `name`
    listen: tuple[Address, ...] = ()  # none makes a client
    announce: tuple[Address, ...] = ()  # by default, those listened on
    key: Key = NO_KEY
    peer_timeout: float = 15.0
    same_host_lanes: bool = True
    relay: bool = False
    relay_rate: float | None = None  # bytes a second, for all circuits together
    use_relay: bool = True
    proxy: Proxy | None = None


class Router(Protocol):
    """Finds the way to other peers, and helps them find the way here."""

    async def open(self, link: Link, purpose: Purpose) -> Dialled:
        """A channel to the peer, in whichever incarnation is running. Raises DialError."""

    def choose_ways(self, addresses: Sequence[Address]) -> Ways | None:
        """What the node should announce beside these addresses."""

    def observe(self, dialled: Dialled) -> bool:
        """Learn from a connection that the node dialled. Return whether a NAT or a proxy lies on its way."""

    def note(self, link: Link, channel: Channel, purpose: Purpose) -> None:
        """Remember the route of a new channel, whichever end opened it."""

    def expects(self, hello: Hello) -> bool:
        """Whether this leg was asked for."""

    async def serve_leg(self, leg: Channel, hello: Hello) -> bool:
        """Return whether the leg has a new owner."""


MakeRouter = Callable[["Node", trio.Nursery], Router]


class Node:
    def __init__(self, config: NodeConfig, env: Environment, nursery: trio.Nursery, make_router: MakeRouter) -> None:
        self.config, self.env, self.peer_timeout = config, env, config.peer_timeout
        self.peer_id = config.identity.peer_id
        self.contact = Contact(self.peer_id, env.rng.getrandbits(62), config.key.guest or config.name, ())
        self.listening: tuple[Address, ...] = ()  # with their real ports
        self.interfaces: tuple[Address, ...] = ()  # the same, with each IP address in place of a wildcard
        self.own_addresses: tuple[Address, ...] = ()  # the announced ones, or else those of our interfaces
        self.links: dict[tuple[PeerID, int], Link] = {}  # by peer id and incarnation
        # Called when a link connects, disconnects, says goodbye or changes its contact.
        self.link_listeners: list[Callable[[Link], None]] = []
        self.contact_listeners: list[Callable[[], None]] = []  # called when our own contact changes
        self.serve_observer: Callable[[Channel], Awaitable[None]] | None = None
        self.pulse = Pulse(config.peer_timeout)
        self.rpc = Rpc(nursery)
        self.limits, self.budgets = SocketLimits.within(env.max_descriptors), Budgets()
        self.gate = Gate(config.key, env.wall_time)
        self.gate.listeners.append(self._on_gate_change)
        self._orders_told = 0
        handshaker = Handshaker(config.identity, self.gate, env)
        self.dialler = Dialler(env, self.pulse, handshaker, self._hello, 2 / 3 * config.peer_timeout, config.proxy)
        self.server = Server(
            env, self.pulse, handshaker, config.peer_timeout, self.limits.handshakes, self._admit, self._serve
        )
        self.routes = make_router(self, nursery)
        self.lanes = Lanes(
            env,
            self.pulse,
            self.dialler,
            self.routes.open,
            same_host=config.same_host_lanes,
            max_kept=self.limits.lanes_kept,
        )
        self._nursery = nursery
        self._latest: dict[PeerID, Link] = {}  # the incarnation of each peer that connected last
        self._connections: dict[Connection, Link] = {}
        self._dialling: dict[Link, trio.Event] = {}
        # A link that was dropped while somebody still holds it has to remain the one link to that incarnation.
        self._dropped: weakref.WeakValueDictionary[tuple[PeerID, int], Link] = weakref.WeakValueDictionary()
        self._leaving = False
        self._swept = self.pulse.now()
        self._heard = -math.inf  # when any peer last spoke

    def link(self, contact: Contact) -> Link:
        """The link to this very incarnation of a peer. Nothing is dialled until it is watched or called."""
        key = (contact.peer_id, contact.incarnation)
        if (link := self.links.get(key) or self._dropped.pop(key, None)) is None:
            link = Link(contact, self.pulse, self.peer_timeout, self._nursery, self._dial_link, self._is_online)
        self.links[key] = link
        if not link.connections and contact.revision > link.contact.revision:
            link.update(contact)
        return link

    def connected(self, peer_id: PeerID) -> Link | None:
        link = self._latest.get(peer_id)
        return link if link and link.connections else None

    def is_owner(self, peer_id: PeerID) -> bool:
        """Whether that peer is connected, and has shown the swarm key."""
        return (link := self.connected(peer_id)) is not None and link.grant is None

    def set_addresses(self, addresses: Sequence[Address]) -> None:
        """Tell the others where to dial this peer. With none it is reached by other routes."""
        addresses = tuple(each.with_peer(None) for each in addresses[:MAX_ADDRESSES])
        contact = replace(self.contact, addresses=addresses, ways=self.routes.choose_ways(addresses))
        if contact != self.contact:
            self.contact = contact = replace(contact, revision=contact.revision + 1)
            for connection in self._connections:
                connection.send(NewContact(contact))
            call_each(self.contact_listeners)

    async def dial(self, address: Address, timeout: float | None = None) -> Link:
        """Connect to whoever listens at `address`. Raises DialError."""
        if address.peer_id and (link := self.connected(address.peer_id)):
            return link
        self._check_running()
        return self.adopt(await self.dialler.dial(address, Purpose.CONTROL, timeout))

    async def connect(self, contact: Contact) -> Link:
        """A connected link to the peer, in whichever incarnation is running. Raises DialError."""
        link = self.connected(contact.peer_id)
        if link and (link.contact.incarnation == contact.incarnation or link.silence < self.peer_timeout):
            return link
        return await self._dial_link(self.link(contact))

    async def call(
        self, contact: Contact, method: Method[Request, Response], request: Request, timeout: float
    ) -> Response:
        """Connect if need be, and call. Raises NetworkError. The time counts from when a long message last moved."""
        connection: Connection | None = None
        with self.pulse.patience(timeout, lambda: connection.channel.moved if connection else -math.inf):
            for retries_left in (2, 1, 0):
                link = await self.connect(contact)
                connection = link.connections[-1]
                connection.used = self.pulse.now()
                try:
                    return await self.rpc.call(connection, method, request)
                except ConnectionLostError:
                    if not retries_left or self._leaving:
                        raise
                while connection in link.connections:  # a closed one stays listed until its reader has woken
                    await link.changed.wait()
        if connection and not self._connections.get(connection, self.link(contact)).watched:
            if self.pulse.now() - connection.channel.heard >= timeout and not self.rpc.is_busy(connection):
                connection.retire()  # it may be one that a NAT forgot; the next call dials afresh
        raise ConnectionLostError(f"no answer in {timeout:g} s")

    async def _dial_link(self, link: Link) -> Link:
        """Concurrent callers share one dial."""
        if (under_way := self._dialling.get(link)) is not None:
            await under_way.wait()
            if found := self.connected(link.contact.peer_id):
                return found
        self._check_running()
        self._dialling[link] = done = trio.Event()
        earlier = link.connection
        try:
            found = self.adopt(await self.routes.open(link, Purpose.CONTROL))
        except DialError:
            if link.connection in (None, earlier):
                raise
            found = link  # it has reached us meanwhile
        finally:
            if self._dialling.get(link) is done:
                del self._dialling[link]
            done.set()
        if found is not link:
            link.end(Reason.DISCONNECTED, "it has restarted")
        return found

    def _is_online(self) -> bool:
        return self.pulse.now() - self._heard < self.peer_timeout

    def _check_running(self) -> None:
        if self._leaving:
            raise DialError(DialFailure.CLOSED, "this peer has shut down")

    def _hello(self, purpose: Purpose) -> Hello:
        return Hello(self.contact, purpose, self.env.wall_time(), self.config.relay, orders=self.gate.digest)

    def _on_gate_change(self) -> None:
        """A guest is still told of its own revocation."""
        news, self._orders_told = self.gate.orders[self._orders_told :], len(self.gate.orders)
        for connection in self._connections if news else ():
            connection.send(NewOrders(news))
        for link in list(self.links.values()):
            if not link.ended and (why := self.gate.why_void(link.grant)):
                link.end(Reason.LEFT, why)

    async def _admit(self, hello: Hello) -> Hello | Refusal:
        contact = hello.contact
        if contact.peer_id == self.peer_id and contact.incarnation == self.contact.incarnation:
            return Refusal(DialFailure.SELF, "that is this peer's own address")
        if rival := await self._find_rival(contact):
            detail = f"the identity of {contact} is in use by {rival}, which is alive; give each peer its own file"
            return Refusal(DialFailure.DUPLICATE_IDENTITY, detail)
        if hello.purpose is Purpose.CONTROL and not self._make_room():
            return Refusal(DialFailure.BUSY, f"{self.contact} is at its limit of {self.limits.connections} connections")
        if hello.purpose is Purpose.LANE and self.lanes.served >= self.limits.lanes_served:
            return Refusal(DialFailure.BUSY, f"{self.contact} is at its limit of {self.limits.lanes_served} lanes")
        if hello.purpose is Purpose.LEG and not self.routes.expects(hello):
            return Refusal(DialFailure.UNREACHABLE, f"{self.contact} expects no leg with that ticket")
        return self._hello(hello.purpose)

    async def _find_rival(self, contact: Contact) -> Contact | None:
        """Another live holder of the identity that `contact` has."""
        if contact.peer_id == self.peer_id:
            return self.contact
        holder = self._latest.get(contact.peer_id)
        if holder is None or holder.fault or holder.contact.incarnation == contact.incarnation:
            return None
        with self.pulse.patience(min(RIVAL_SECONDS, self.peer_timeout / 3)):
            if await self._shows_life(holder):
                return holder.contact
        holder.end(Reason.DISCONNECTED, "it has restarted")
        return None

    async def _shows_life(self, link: Link) -> bool:
        asked = self.pulse.now()
        link.ping()
        while link.connections:
            await link.changed.wait()
            if link.connections and link.connections[-1].channel.heard >= asked:
                return True
        if not link.addresses:
            return False
        try:  # its connection may only have idled out
            channel, hello, _ = await self.dialler.dial(
                link.addresses[0].with_peer(link.contact.peer_id), Purpose.CHECK
            )
        except DialError:
            return False
        channel.close()
        return hello.contact.incarnation == link.contact.incarnation

    def _make_room(self) -> bool:
        """At the limit, the idlest connection that nobody relies on makes way."""
        if len(self._connections) < self.limits.connections:
            return True
        live = {each: link for each, link in self._connections.items() if not each.closed}
        if len(live) < self.limits.connections:
            return True
        spare = [each for each, link in live.items() if not link.watched or each is not link.connection]
        if spare:
            min(spare, key=lambda each: (self.rpc.is_busy(each), max(each.used, each.channel.heard))).retire()
        return bool(spare)

    async def _serve(self, channel: Channel, hello: Hello) -> bool:
        if hello.purpose is Purpose.LEG:
            return await self.routes.serve_leg(channel, hello)
        if hello.purpose is Purpose.CONTROL:
            await self._run(*self._attach(channel, hello))
        elif hello.purpose is Purpose.LANE:
            link = self.link(hello.contact)
            if channel.stream.remote_port:
                self.routes.note(link, channel, Purpose.LANE)
            await self.lanes.serve(link, channel)
        elif hello.purpose is Purpose.OBSERVE and self.serve_observer:
            await self.serve_observer(channel)
        return False

    def adopt(self, dialled: Dialled) -> Link:
        """Take over a control connection that this peer has opened. Raises DialError."""
        if self._leaving:
            dialled.channel.close()
        self._check_running()
        self._make_room()
        if dialled.address:
            link = self.link(dialled.hello.contact)
            link.address, link.beyond_nat = dialled.address, self.routes.observe(dialled)
        link, connection = self._attach(dialled.channel, dialled.hello)
        self._nursery.start_soon(self._run, link, connection)
        return link

    def _attach(self, channel: Channel, hello: Hello) -> tuple[Link, Connection]:
        link, connection = self.link(hello.contact), Connection(channel, self._nursery, self.budgets)
        earlier = self._latest.get(hello.contact.peer_id)
        if earlier and earlier is not link and not earlier.connections:
            earlier.end(Reason.DISCONNECTED, "it has restarted")
        self._latest[hello.contact.peer_id], self._connections[connection] = link, link
        if self._leaving:
            connection.send(Bye(leaving=True))  # its handshake was under way when the others were told
        elif self.contact.revision > 1:
            connection.send(NewContact(self.contact))  # it may have changed since our hello
        if self.gate.orders and hello.orders != self.gate.digest:
            connection.send(NewOrders(self.gate.orders))
        link.on_hello(hello, self.env.wall_time())
        self.routes.note(link, channel, Purpose.CONTROL)
        link.attach(connection, hello.contact)
        call_each(self.link_listeners, link)
        return link, connection

    async def _run(self, link: Link, connection: Connection) -> None:
        try:
            await connection.run(functools.partial(self._on_message, link, connection))
        finally:
            del self._connections[connection]
            self.rpc.on_closed(connection)
        logger.debug("A connection to %s ended: %s", link.contact, connection.closed)
        link.detach(connection)
        call_each(self.link_listeners, link)

    def _on_message(self, link: Link, connection: Connection, message: Control) -> None:
        self._heard = connection.channel.heard
        match message:
            case Ping():
                connection.send(Pong(message.sent, self.env.wall_time()))
            case Pong():
                link.on_pong(message, self.env.wall_time())
            case NewContact(contact):
                if not link.is_own(contact):
                    raise ProtocolError("it sent another peer's contact as its own")
                link.update(contact)
                call_each(self.link_listeners, link)
            case NewOrders(orders):
                self.gate.add(orders)
            case StillArriving():
                connection.channel.moved = connection.channel.heard
            case Bye(leaving=True):
                link.end(Reason.LEFT, "it shut down")
            case Bye(complaint=str(complaint)):
                connection.close(f"it closed the connection: {wire.printable(complaint)}")
            case Bye():
                connection.close("it was no longer needed", on_purpose=True)
            case _:
                self.rpc.on_message(link, connection, message)

    def _sweep(self, now: float) -> None:
        self.gate.sweep()
        if now - self._swept < SWEEP_SECONDS:
            return
        self._swept = now
        self.lanes.sweep(now)
        for connection, link in self._connections.items():
            extra = connection is not link.connection
            idle = now - max(connection.used, connection.channel.heard) > IDLE_SECONDS and (extra or not link.watched)
            # Only the lower id picks between two live connections, or each end could close a different one.
            spare = extra and self.peer_id < link.contact.peer_id
            if (idle or spare) and not connection.closed and not self.rpc.is_busy(connection):
                connection.retire()
        for key, link in list(self.links.items()):
            if not link.connections and not link.watched:
                if len(self.links) > MAX_LINKS or link.silence > FORGET_SECONDS:
                    self._dropped[key] = self.links.pop(key)
                    if self._latest.get(key[0]) is link:
                        del self._latest[key[0]]

    async def _start(self, stack: ExitStack, accepting: trio.Nursery) -> None:
        listeners = [stack.enter_context(closing(await self.env.listen(each))) for each in self.config.listen]
        self.listening = tuple(
            replace(address, port=listener.port, peer_id=None)
            for address, listener in zip(self.config.listen, listeners, strict=True)
        )
        self.interfaces = tuple(self._interfaces())
        self.set_addresses((self.config.announce or self.interfaces) if self.listening else ())
        self.own_addresses = self.contact.addresses
        for listener in listeners:  # only now, so that no hello has a contact before its first revision
            accepting.start_soon(self.server.run, listener, self._nursery, False)
        if self.listening and self.config.same_host_lanes:
            if local := self.env.listen_same_host(same_host_name(self.contact)):
                accepting.start_soon(self.server.run, stack.enter_context(closing(local)), self._nursery, True)
        self.pulse.add(self._sweep)

    def _interfaces(self) -> list[Address]:
        addresses = []
        for address in self.listening:
            hosts = self.env.local_ips() if address.is_wildcard else []
            addresses += [replace(address, host=ip) for ip in hosts if kind_of(ip) == address.kind] or [address]
        return sorted(addresses, key=lambda address: address.is_loopback)

    async def _say_goodbye(self) -> None:
        self._leaving = True
        self.pulse.remove_all()
        for link in self.links.values():
            link.ended = True  # no more redials
        for connection in self._connections:
            connection.send(Bye(leaving=True))
        with trio.move_on_after(GOODBYE_SECONDS):
            for link in list(self._connections.values()):
                while link.connections:  # the other end closes when it has read the goodbye
                    await link.changed.wait()


@asynccontextmanager
async def open_node(config: NodeConfig, env: Environment, make_router: MakeRouter) -> AsyncIterator[Node]:
    """Raises ListenError. Leaving the block says goodbye to every connected peer, unless it was cancelled."""
    async with open_tasks() as nursery:
        node = Node(config, env, nursery, make_router)
        nursery.start_soon(node.pulse.run)
        try:
            with ExitStack() as listeners:
                async with open_tasks() as accepting:
                    await node._start(listeners, accepting)
                    yield node
        finally:
            node.lanes.sweep(math.inf)
            await node._say_goodbye()
