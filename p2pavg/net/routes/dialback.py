"""Decides whether this node can be dialled, by asking peers to try.

- A helper tries the announced addresses, the one where it reached us, and the IP that it sees with our listening port.
- One success makes the node dialable. If the address that worked wasn't announced, it is from then on.
- If all helpers that answer have failed, the node is a client. One that has passed before must fail twice in a row.
- Only the farthest peers are asked: those beyond a NAT, or else those on other hosts.
"""

from __future__ import annotations

import functools
import logging
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec
import trio

from p2pavg.errors import DialError, DialFailure, NetworkError, RemoteError
from p2pavg.net.address import Address
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal, first_of
from p2pavg.net.transport.channel import STRAIGHT, Route
from p2pavg.net.transport.dialler import STAGGER
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import MAX_ADDRESSES, Contact, Message, Method, Text, printable

logger = logging.getLogger(__name__)

MAX_HELPERS = 3
HELPER_STAGGER = 0.5
MAX_TRIED = 6  # announced addresses
MAX_PORTS = 2
DIAL_SECONDS = 2.5
FIRST_RECHECK, CLIENT_RECHECK, DIALABLE_RECHECK = 2.0, 30.0, 300.0


class _DialBackRequest(Message, frozen=True):
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)]
    ports: Annotated[tuple[Annotated[int, msgspec.Meta(ge=1, le=65535)], ...], msgspec.Meta(max_length=MAX_PORTS)]


class _Result(Message, frozen=True):
    address: Address | None  # the one that worked
    detail: Text = ""


DIAL_BACK = Method("dial_back", _DialBackRequest, _Result)


class Distance(IntEnum):
    SAME_HOST = 0
    OTHER_HOST = 1
    BEYOND_NAT = 2


class Reachability(NamedTuple):
    address: Address | None  # the one that worked; none makes this node a client
    helper: Contact
    distance: Distance  # the helper's
    detail: str  # what it tried in vain

    @property
    def dialable(self) -> bool:
        return self.address is not None


def is_loopback_only(contact: Contact) -> bool:
    return contact.dialable and all(address.is_loopback for address in contact.addresses)


class DialBack:
    def __init__(self, node: Node) -> None:
        self.verdict: Reachability | None = None  # none until a peer has tried, and on a node that doesn't listen
        self._node = node
        self._local_ips = node.env.local_ips()
        self._failures = 0  # in a row
        self._helper_came = Signal()
        node.rpc.serve(DIAL_BACK, self._serve)
        node.link_listeners.append(self._on_link)

    async def run(self) -> None:
        """Repeat the check: soon after a failure, and at once for the first peer and the first on another host."""
        while self._node.listening:
            pause = min(FIRST_RECHECK * 2 ** min(self._failures - 1, 10), CLIENT_RECHECK)
            if not self._failures:
                pause = DIALABLE_RECHECK
            with trio.move_on_after(pause * self._node.env.rng.uniform(0.75, 1.0)):
                while not any(map(self._would_tell_more, self._connected())):
                    await self._helper_came.wait()
            if not await self.check():
                await trio.sleep(FIRST_RECHECK)

    async def check(self) -> bool:
        """Return whether any helper answered. Bounded."""
        if not self._node.listening:
            return False
        verdicts: list[Reachability] = []
        stalled = self._node.pulse.lost

        async def ask(link: Link) -> Reachability | None:
            if verdict := await self._ask(link):
                verdicts.append(verdict)
                # By then the others have had their time too, unless they are frozen.
                deadline = trio.current_time() + MAX_HELPERS * HELPER_STAGGER + DIAL_SECONDS / 2
                asking.deadline = min(asking.deadline, deadline)
            return verdict if verdict and verdict.dialable else None

        with trio.CancelScope() as asking:
            await first_of([(functools.partial(ask, link), HELPER_STAGGER) for link in self._choose_helpers()], [])
        if self._node.pulse.lost > stalled:  # the helpers found us frozen, which says nothing of the network
            verdicts = [verdict for verdict in verdicts if verdict.dialable]
        if verdicts:
            self._apply(max(verdicts, key=lambda verdict: verdict.dialable))
        return bool(verdicts)

    def _on_link(self, link: Link) -> None:
        if link.connections and self._would_tell_more(link):
            self._helper_came.notify()

    def _would_tell_more(self, link: Link) -> bool:
        return link.route in STRAIGHT and (self.verdict is None or self._distance(link) > self.verdict.distance)

    def _distance(self, link: Link) -> Distance:
        # A peer that reached us in a roundabout way shows that the swarm still extends beyond our NAT.
        roundabout = link.route in (Route.PUNCHED, Route.RELAYED) and not self._node.contact.dialable
        if link.beyond_nat or roundabout:
            return Distance.BEYOND_NAT
        return Distance.OTHER_HOST if self.is_remote(link) else Distance.SAME_HOST

    def is_remote(self, link: Link) -> bool:
        if link.route is Route.RELAYED:
            return True
        ip = link.remote_ip
        return ip is not None and ip not in self._local_ips and not Address.of(ip, 0).is_loopback

    def _connected(self) -> list[Link]:
        return [link for link in self._node.links.values() if link.connections and not link.ended]

    def _choose_helpers(self) -> list[Link]:
        # Connections close when they are idle, so a far peer that has none may well be alive.
        farthest = max((self._distance(link) for link in self._node.links.values() if not link.fault), default=0)
        links = [link for link in self._connected() if link.route in STRAIGHT and self._distance(link) >= farthest]
        self._node.env.rng.shuffle(links)
        return sorted(links, key=lambda link: link.silence > self._node.peer_timeout / 2)[:MAX_HELPERS]

    async def _ask(self, link: Link) -> Reachability | None:
        ports = tuple(dict.fromkeys(address.port for address in self._node.listening))[:MAX_PORTS]
        request = _DialBackRequest(self._node.own_addresses, ports)
        timeout = 2 * DIAL_SECONDS + STAGGER * (len(request.addresses[:MAX_TRIED]) + MAX_PORTS + 1)
        try:
            result = await self._node.call(link.contact, DIAL_BACK, request, timeout)
        except NetworkError as error:
            logger.debug("%s didn't dial back: %s", link.contact, error)
            return None
        return Reachability(result.address, link.contact, self._distance(link), printable(result.detail))

    def _apply(self, verdict: Reachability) -> None:
        earlier, own = self.verdict, self._node.own_addresses
        if address := verdict.address:
            self.verdict, self._failures = verdict, 0
            extra = () if address in own else (address,)
            self._node.set_addresses(own + extra if address.is_loopback else extra + own)
            if earlier and not earlier.dialable:
                logger.info("This peer can be dialled now, at %s, and is no longer a client", address)
            return
        self._failures += 1
        if earlier and earlier.dialable and earlier.distance == verdict.distance and self._failures < 2:
            return
        self.verdict = verdict
        if self._node.contact.dialable:
            self._node.set_addresses(())
            self._report(verdict)

    def _report(self, verdict: Reachability) -> None:
        ways, tried = self._node.contact.ways, f"{verdict.helper} tried {verdict.detail}"
        if relays := ", ".join(str(via.contact) for via in (ways.vias if ways else ()) if via.relays):
            logger.info("This peer can't be dialled, so the others reach it with the help of %s. %s", relays, tried)
        else:
            logger.warning(
                "This peer can't be dialled and has no relay, so it goes on as a client: it trains and averages, but "
                "holds no records, and may not reach others that can't be dialled. %s. %s",
                tried,
                self._advice(),
            )

    def _advice(self) -> str:
        if all(address.is_loopback for address in self._node.listening):
            return "It listens on loopback alone: set host_maddrs (--host-maddrs) to /ip4/0.0.0.0/tcp/0"
        return (
            f"Open or forward port {self._node.listening[0].port}, and give the outside address as announce_maddrs "
            "(--announce-maddrs); or run the seed with --relay; or pass client_mode=True"
        )

    async def _serve(self, link: Link, request: _DialBackRequest) -> _Result:
        remote = self.is_remote(link)
        # A remote peer's loopback addresses would be our own ports.
        announced = [each.with_peer(None) for each in request.addresses if not (remote and each.is_loopback)]
        observed = [Address.of(link.remote_ip, port) for port in request.ports] if link.remote_ip else []
        addresses = list(dict.fromkeys([*announced[:MAX_TRIED], *([link.address] if link.address else []), *observed]))
        errors: list[DialError] = []
        with self._node.pulse.patience(DIAL_SECONDS + STAGGER * len(addresses)):
            try:
                dialled = await self._node.dialler.race(
                    addresses, link.contact.peer_id, Purpose.CHECK, lambda _, error: errors.append(error)
                )
            except DialError as error:
                errors.append(error)
            else:
                dialled.channel.close()
                return _Result(dialled.address)
        if not remote and all(error.failure is DialFailure.SILENT for error in errors):
            raise RemoteError("no answer from this very host, which means overload and not a closed port")
        return _Result(None, printable(f"{', '.join(map(str, addresses))}: {errors[-1] if errors else 'no answer'}"))
