"""What a node does unasked: it probes now and then, and stays connected to a neighbour."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from p2pavg.dht.contacts import Contacts
from p2pavg.dht.join import Bootstrap
from p2pavg.dht.merge import Merger
from p2pavg.net.link import Link
from p2pavg.net.wire import Contact

PROBE_SECONDS = 120.0  # on average, between probes of a random contact
# Neighbours that we stay connected to. They refuse a copy of our identity, and can reach us if we are a client.
ANCHORS, CLIENT_ANCHORS = 1, 3


class Upkeep:
    def __init__(self, contacts: Contacts, merger: Merger, bootstrap: Bootstrap) -> None:
        self._contacts, self._merger, self._bootstrap = contacts, merger, bootstrap
        self._node = contacts.node
        self._anchors: dict[Link, Callable[[], None]] = {}
        self._stalled = self._node.pulse.lost
        self._schedule_probe(self._node.pulse.now())
        self._node.contact_listeners.append(self._on_new_addresses)

    def tick(self, now: float) -> None:
        self._anchor(self._contacts.table.contacts[: ANCHORS if self._node.contact.dialable else CLIENT_ANCHORS])
        # After a long stall the others count us as lost, and a probe tells them that we are back.
        if now >= self._probe_at or self._node.pulse.lost - self._stalled > self._node.dialler.timeout / 2:
            self._stalled = self._node.pulse.lost
            self._schedule_probe(now)
            self._probe_at_random()

    def _on_new_addresses(self) -> None:
        self._probe_at = -math.inf  # which tells the neighbours that we aren't connected to

    def _schedule_probe(self, now: float) -> None:
        self._probe_at = now + PROBE_SECONDS * self._node.env.rng.uniform(0.5, 1.5)

    def _probe_at_random(self) -> None:
        rng = self._node.env.rng
        if contacts := self._contacts.table.contacts:
            self._merger.probe(rng.choice(contacts), thorough=True)
        if links := [peer.link for peer in self._bootstrap.initial_peers if peer.link]:
            self._bootstrap.probe(rng.choice(links))

    def _anchor(self, contacts: list[Contact]) -> None:
        wanted = [self._node.link(contact) for contact in contacts]
        for link in [each for each in self._anchors if each not in wanted]:
            link.unwatch(self._anchors.pop(link))
        for link in wanted:
            if link not in self._anchors:
                self._anchors[link] = functools.partial(self._contacts.check, link)
                link.watch(self._anchors[link])
