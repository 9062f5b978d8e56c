"""What this node knows of one incarnation of a peer, across connections, and whether it is alive.

    goodbye, or the end of its invitation           left, at once and for good
    its address answers with another incarnation    disconnected, at once and for good
    no connection, and a redial is refused          disconnected, at once
    no connection for `peer_timeout`                disconnected, or unreachable if there never was one
    its host acknowledges nothing                   disconnected, after twice `peer_timeout`, if any other peer is heard
    an open connection, or a port that accepts      no fault; `silence` says for how long it has been frozen

Heartbeats and redials run only while somebody watches the link. Any new connection clears its fault. A node pings when
it has heard nothing for a while, and also when it has said nothing: the other's pings may be waiting behind all else
that a saturated uplink has to send.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import trio

from p2pavg.errors import DialError, DialFailure, Reason
from p2pavg.net.access.key import Grant
from p2pavg.net.address import Address
from p2pavg.net.connection import Connection, Control, Ping, Pong
from p2pavg.net.pulse import Pulse
from p2pavg.net.tasks import Signal, call_each
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.dialler import PROVES_ABSENCE
from p2pavg.net.transport.handshake import Hello
from p2pavg.net.wire import Contact

HEARTBEATS_PER_TIMEOUT = 5
FIRST_REDIAL = 0.05
BREAKS_KEPT = 64
SAME_BREAK = 0.005


class Fault(NamedTuple):
    reason: Reason
    detail: str


class Break(NamedTuple):
    when: float
    relay: Contact | None  # that carried the connection


class Link:
    def __init__(
        self,
        contact: Contact,
        pulse: Pulse,
        peer_timeout: float,
        nursery: trio.Nursery,
        dial: Callable[[Link], Awaitable[object]],
        is_online: Callable[[], bool],
    ) -> None:
        self.contact = contact
        self.connections: list[Connection] = []  # two only for a moment, when both ends dialled at once
        self.relays = False  # whether it has said that it does, on a connection
        self.grant: Grant | None = None  # if a connection has shown it to be a guest
        self.fault: Fault | None = None
        self.ended = False  # this incarnation of the peer is over
        self.address: Address | None = None  # where a dial last reached it
        self.remote_ip: str | None = None
        self.route: Route | None = None  # of the latest connection or lane
        self.beyond_nat = False  # whether it has seen us at an address that isn't ours
        self.rtt: float | None = None
        self.least_rtt = math.inf  # the others include time in queues
        self.clock_offset = 0.0  # its time of day less ours
        self.resets = 0  # connections and lanes that broke
        self.broken_at: tuple[Break, ...] = ()  # the latest of those that no aborted round explains
        self.changed = Signal()
        self._pulse, self._peer_timeout, self._nursery, self._dial = pulse, peer_timeout, nursery, dial
        self._is_online = is_online
        self._watchers: dict[Callable[[], None], None] = {}
        self._replaced: set[Connection] = set()  # they had fallen silent when a newer one came
        self._heard = self._down_since = self._answered = pulse.now()
        self._pinged = self._spoke = -math.inf
        self._sent = 0  # messages on its connection, as of `_spoke`
        self._redialling = False
        self._dial_error: DialError | None = None

    @property
    def connection(self) -> Connection | None:
        return self.connections[-1] if self.connections else None

    @property
    def addresses(self) -> list[Address]:
        """Where to dial it, the last address that worked first."""
        known = self.contact.addresses
        if self.address is not None and not self.address.is_loopback:
            known = tuple(address for address in known if not address.is_loopback)  # those would be our own ports
        return list(dict.fromkeys([self.address, *known] if self.address else known))

    @property
    def watched(self) -> bool:
        return bool(self._watchers)

    @property
    def silence(self) -> float:
        return self._pulse.now() - max([self._heard, *map(self._heard_on, self.connections)])

    def _heard_on(self, connection: Connection) -> float:
        """What TCP at last delivers on a replaced connection may have been written long before the peer froze."""
        is_late = connection in self._replaced and connection is not self.connection
        return -math.inf if is_late else connection.channel.heard

    def is_own(self, contact: Contact) -> bool:
        """Whether the peer may give that as its own."""
        is_same = (contact.peer_id, contact.incarnation) == (self.contact.peer_id, self.contact.incarnation)
        return is_same and (self.grant is None or contact.name == self.grant.name)

    def hear(self, when: float) -> None:
        """Count bytes that came another way, such as a lane, as a sign of life."""
        self._heard = max(self._heard, when)

    def send(self, message: Control) -> None:
        """Send if there is a connection. Watchers learn of the next one, and may send again."""
        if self.connections:
            self.connections[-1].send(message)

    def watch(self, on_change: Callable[[], None]) -> None:
        """Keep a connection open, and call `on_change` when it, the contact or the fault changes."""
        if not self._watchers:
            self._heard = self._down_since = self._answered = self._pulse.now()
            if not self.ended:
                self.fault = None
            self._pulse.add(self._tick)
        self._watchers[on_change] = None
        self._measure()
        self._keep_connected()

    def unwatch(self, on_change: Callable[[], None]) -> None:
        self._watchers.pop(on_change, None)
        if not self._watchers:
            self._pulse.remove(self._tick)

    def ping(self) -> None:
        self._pinged = self._pulse.now()
        self.send(Ping(trio.current_time()))

    def _measure(self) -> None:
        """A first round's plan depends on the round trip, and may not wait for a tick."""
        if self.rtt is None and self.watched and self.connections:
            self.ping()

    def on_pong(self, pong: Pong, wall_time: float) -> None:
        rtt = trio.current_time() - pong.sent
        if 0 <= rtt < self._peer_timeout / HEARTBEATS_PER_TIMEOUT:  # a longer one measures a stall
            self.rtt, self.clock_offset = rtt, pong.wall_time + rtt / 2 - wall_time
            self.least_rtt = min(self.least_rtt, rtt)
        self.changed.notify()

    def on_hello(self, hello: Hello, wall_time: float) -> None:
        self.relays = hello.relays
        if self.rtt is None or not self.watched:  # heartbeats measure it better, but only on a watched link
            self.clock_offset = hello.wall_time - wall_time

    def on_clock_read(self, clock_offset: float) -> None:
        """The DHT has asked for its time, since a record's didn't fit the offset."""
        self.clock_offset = clock_offset

    def attach(self, connection: Connection, contact: Contact) -> None:
        quiet_since = self._pulse.now() - self._peer_timeout / 2
        self._replaced.update(each for each in self.connections if each.channel.heard < quiet_since)
        self.connections.append(connection)
        self.remote_ip, self.grant = connection.channel.remote_ip, connection.channel.grant
        self.fault, self.ended, self._dial_error = None, False, None
        self._measure()
        self.update(contact)

    def detach(self, connection: Connection) -> None:
        self.hear(self._heard_on(connection))
        self.connections.remove(connection)
        self._replaced.discard(connection)
        self._down_since = self._pulse.now()
        if not connection.retired:
            self.resets += 1
            self.note_break(relay=connection.channel.relay)
        self._announce()
        self._keep_connected()

    def note_break(self, within: float = SAME_BREAK, relay: Contact | None = None) -> None:
        """One reset may break several connections, so none counts that follows another `within` these seconds."""
        now = self._pulse.now()
        if not self.broken_at or now - self.broken_at[-1].when > within:
            self.broken_at = (*self.broken_at[1 - BREAKS_KEPT :], Break(now, relay))

    def update(self, contact: Contact) -> None:
        self.contact = contact
        self._announce()
        self._keep_connected()

    def end(self, reason: Reason, detail: str) -> None:
        for connection in self.connections:
            connection.close(detail, on_purpose=True)
        if not self.ended:
            self.ended, self.fault = True, Fault(reason, detail)
            self._announce()

    def _announce(self) -> None:
        self.changed.notify()
        call_each(self._watchers)

    def _tick(self, now: float) -> None:
        if self.connections:
            interval, silence = self._peer_timeout / HEARTBEATS_PER_TIMEOUT, self.silence
            if self._sent != self.connections[-1].sent:
                self._sent, self._spoke = self.connections[-1].sent, now
            # Our own pings also keep the round-trip time fresh, so some go out however much both talk.
            if now - self._pinged >= (interval if max(silence, now - self._spoke) >= interval else 10 * interval):
                self.ping()
            if silence >= self._peer_timeout:
                self._keep_connected()
            if silence < self._peer_timeout or not self._seems_vanished():
                self._answered = now
            elif now - self._answered >= self._peer_timeout and self.fault is None:
                detail = f"its host has acknowledged nothing for {silence:.0f} s: it is off, or its network is cut"
                for connection in self.connections:
                    connection.close(detail)
                self._fail(detail)
        elif self.fault is None and now - self._down_since >= self._peer_timeout and not self._port_accepts():
            why = f" ({self._dial_error})" if self._dial_error else ""
            self._fail(f"no connection to it for {self._peer_timeout:g} s{why}")

    def _port_accepts(self) -> bool:
        return self._dial_error is not None and self._dial_error.failure is DialFailure.SILENT

    def _seems_vanished(self) -> bool:
        """A peer that hears nobody at all suspects its own network."""
        unanswered = all(each.channel.stream.is_unanswered() for each in self.connections)
        return unanswered and not self._port_accepts() and self._is_online()

    def _fail(self, detail: str) -> None:
        never_met = self.remote_ip is None and not (self._dial_error and self._dial_error.failure in PROVES_ABSENCE)
        self.fault = Fault(Reason.UNREACHABLE if never_met else Reason.DISCONNECTED, detail)
        self._announce()

    def _needs_dial(self) -> bool:
        # A silent connection may be one that a NAT forgot, so a fresh one is tried beside it.
        broken = not self.connections or self.silence >= self._peer_timeout
        return broken and self.watched and not self.ended

    def _keep_connected(self) -> None:
        if not self._redialling and self._needs_dial():
            self._redialling = True
            self._nursery.start_soon(self._redial)

    async def _redial(self) -> None:
        pause = FIRST_REDIAL
        try:
            while self._needs_dial():
                try:
                    await self._dial(self)
                except DialError as error:
                    self._on_dial_error(error)
                await trio.sleep(pause)
                pause = min(2 * pause, self._peer_timeout / HEARTBEATS_PER_TIMEOUT)
        finally:
            self._redialling = False

    def on_address_error(self, address: Address, error: DialError) -> None:
        """A refusal where the peer has been is proof enough. Its other addresses may never have worked from here."""
        came_from = self.address is None and address.host == self.remote_ip and not address.is_loopback
        if error.failure in PROVES_ABSENCE and (address == self.address or came_from):
            self._on_dial_error(error)

    def _on_dial_error(self, error: DialError) -> None:
        self._dial_error = error
        if error.failure is DialFailure.NOT_INVITED and not self.connections:
            self.end(Reason.LEFT, str(error))
        elif error.failure in PROVES_ABSENCE and self.fault is None and self._needs_dial():
            for connection in self.connections:
                connection.close(str(error))
            self._fail(f"its process is gone ({error})")


class Watchlist:
    """Keeps a changing set of links watched."""

    def __init__(self, on_change: Callable[[Link], None]) -> None:
        self.links: dict[Link, Callable[[], None]] = {}  # each with its watcher
        self._on_change = on_change

    def watch_only(self, links: Iterable[Link]) -> None:
        earlier = self.links
        self.links = {link: earlier.get(link) or functools.partial(self._on_change, link) for link in links}
        for link, watcher in earlier.items():
            if link not in self.links:
                link.unwatch(watcher)
        for link, watcher in self.links.items():
            if link not in earlier:
                link.watch(watcher)
