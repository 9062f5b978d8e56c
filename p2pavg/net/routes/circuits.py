"""The relays that carry this peer's circuits, and how far each is trusted.

- One through which bytes came altered is named, and is used last for the next ten minutes.
- One that has gone silent loses its circuits while another is alive, before anybody blames the peers behind it.
"""

from __future__ import annotations

import functools
import logging
import math
import weakref
from dataclasses import dataclass, field

from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import Contact

logger = logging.getLogger(__name__)

SUSPECT_SECONDS = 600.0
QUIET = 0.4  # of `peer_timeout`: two heartbeats


@dataclass
class _Use:
    channels: weakref.WeakKeyDictionary[Channel, None] = field(default_factory=weakref.WeakKeyDictionary)
    suspected_until: float = -math.inf


def is_lively(link: Link, peer_timeout: float) -> bool:
    return bool(link.connections) and not link.ended and link.silence < QUIET * peer_timeout


class Circuits:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._uses: weakref.WeakKeyDictionary[Link, _Use] = weakref.WeakKeyDictionary()
        node.pulse.add(self._tick)

    def lively_relays(self) -> list[Link]:
        links, timeout = self._node.links.values(), self._node.peer_timeout
        return [link for link in links if link.relays and is_lively(link, timeout)]

    def doubt(self, relay: PeerID) -> tuple[bool, bool]:
        """Relays are tried in this order."""
        if (link := self._node.connected(relay)) is None:
            return False, True
        suspected = link in self._uses and self._node.pulse.now() < self._uses[link].suspected_until
        return suspected, not is_lively(link, self._node.peer_timeout)

    async def dial_leg(self, relay: Link, ticket: bytes, other: Contact) -> Channel:
        """Raises DialError."""
        dialled = await self._node.dialler.race(relay.addresses, relay.contact.peer_id, Purpose.LEG, ticket=ticket)
        channel = dialled.channel.stripped(Route.RELAYED)
        channel.relay, channel.on_damage = relay.contact, functools.partial(self.suspect, relay, other)
        self._uses.setdefault(relay, _Use()).channels[channel] = None
        return channel

    def suspect(self, relay: Link, other: Contact) -> None:
        use, now = self._uses.setdefault(relay, _Use()), self._node.pulse.now()
        if now >= use.suspected_until:
            logger.warning(
                "Bytes from %s were altered on their way through the relay %s. They were thrown away, and other "
                "relays are preferred for the next %.0f minutes",
                other,
                relay.contact,
                SUSPECT_SECONDS / 60,
            )
        use.suspected_until = now + SUSPECT_SECONDS

    def _tick(self, now: float) -> None:
        limit = QUIET * self._node.peer_timeout
        for relay, use in list(self._uses.items()):
            circuits = list(use.channels)
            if circuits and relay.watched and relay.silence >= limit:
                if now - max(each.heard for each in circuits) >= limit and self.lively_relays():
                    logger.info("The relay %s has gone silent, so its circuits move to another", relay.contact)
                    use.channels.clear()
                    for circuit in circuits:
                        circuit.close()
