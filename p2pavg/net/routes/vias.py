"""What a peer announces beside its addresses, so that others find a way to it.

- One that can't be dialled stays connected to up to three *vias*, neighbours that can: two relays where there are
  two, and any others for the rest. It keeps a via until that is lost, or a relay can take its place.
- One that listens names the addresses of its own network, if they aren't those that it announces.
"""

from __future__ import annotations

from collections.abc import Sequence

from p2pavg.net.address import Address
from p2pavg.net.link import Link, Watchlist
from p2pavg.net.node import Node
from p2pavg.net.routes.holes import Holes
from p2pavg.net.transport.channel import STRAIGHT
from p2pavg.net.wire import MAX_NEARBY, MAX_VIAS, Via, Ways

RELAYS_KEPT = 2


class Vias(Watchlist):
    def __init__(self, node: Node, holes: Holes) -> None:
        super().__init__(self._mark_stale)
        self._stale = False  # whether `choose` may have news
        self._node, self._holes = node, holes
        node.link_listeners.append(self._mark_stale)
        node.pulse.add(self._tick)

    def choose(self, addresses: Sequence[Address]) -> Ways | None:
        """Watch the vias for a peer that announces `addresses`, and return what else it should announce."""
        self._stale = False
        self.watch_only([] if addresses else self._pick())
        others = [each for each in self._node.interfaces if each not in addresses]
        nearby = [each for each in others if not each.is_loopback] or ([] if addresses else others)
        if addresses:
            return Ways(tuple(nearby[:MAX_NEARBY])) if nearby else None
        keeps_ports = self._holes.outside is not None and self._holes.outside.kept_port
        return Ways(tuple(nearby[:MAX_NEARBY]), tuple(map(self._describe, self.links)), keeps_ports)

    def _mark_stale(self, link: Link) -> None:
        self._stale = True

    def _tick(self, now: float) -> None:
        if self._stale:
            self._node.set_addresses(self._node.contact.addresses)

    def _pick(self) -> list[Link]:
        able = [link for link in dict.fromkeys([*self.links, *self._node.links.values()]) if _can_introduce(link)]
        relays = [link for link in able if self._relays(link)][:RELAYS_KEPT]
        # Nobody is dialled only to introduce us: the DHT keeps a few neighbours connected as it is.
        others = [link for link in able if link not in relays and (link.connections or link in self.links)]
        return [*relays, *others][:MAX_VIAS]

    def _relays(self, link: Link) -> bool:
        return link.relays and self._node.config.use_relay

    def _describe(self, link: Link) -> Via:
        contact = link.contact
        addresses = [each for each in link.addresses if not each.is_loopback] or link.addresses
        return Via(
            contact.peer_id, contact.incarnation, contact.name, tuple(addresses[:MAX_NEARBY]), self._relays(link)
        )


def _can_introduce(link: Link) -> bool:
    # A seed behind a tunnel or a load balancer may fail its own dial-back, and still answer where we dial it.
    dialable = link.contact.dialable or (link.address is not None and link.relays)
    return dialable and link.route in STRAIGHT and not link.fault
