"""What a node does unasked: it retries lost contacts, probes now and then, and stays connected to a neighbour."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable

import trio

from p2pavg.dht.contacts import Contacts
from p2pavg.dht.holder import RecordHolder
from p2pavg.dht.join import Bootstrap
from p2pavg.dht.merge import Merger
from p2pavg.dht.messages import CLOCK
from p2pavg.net.link import Link
from p2pavg.net.wire import Contact

PROBE_SECONDS = 120.0  # on average, between probes of a random contact
SWEEP_SECONDS = 10.0
MAX_RETRIES = 16  # of lost contacts, at once
# Neighbours that we stay connected to. They refuse a copy of our identity, and can reach us if we are a client.
ANCHORS, CLIENT_ANCHORS = 1, 3


class Upkeep:
    def __init__(self, contacts: Contacts, holder: RecordHolder, merger: Merger, bootstrap: Bootstrap) -> None:
        self._contacts, self._holder, self._merger, self._bootstrap = contacts, holder, merger, bootstrap
        self._node = contacts.node
        self._anchors: dict[Link, Callable[[], None]] = {}
        self._anchors_stale = True
        self._retrying = 0
        self._resets: weakref.WeakKeyDictionary[Link, int] = weakref.WeakKeyDictionary()
        self._stalled = self._node.pulse.lost
        self._sweep_at = self._probe_at = 0.0
        self._schedule_probe(self._node.pulse.now())
        contacts.arrival_listeners.append(lambda *_: self._on_change())
        self._node.link_listeners.append(self._on_link)
        contacts.loss_listeners.append(self._on_change)
        self._node.contact_listeners.append(self._on_new_addresses)

    async def run(self) -> None:
        self._node.pulse.add(self._tick)
        try:
            await trio.sleep_forever()
        finally:
            self._node.pulse.remove(self._tick)
            self._node.link_listeners.remove(self._on_link)
            self._anchor([])

    def _on_change(self) -> None:
        self._anchors_stale = True

    def _on_link(self, link: Link) -> None:
        """A connection that breaks often means a death, and then its records need another holder."""
        if not link.connections and link.resets > self._resets.get(link, 0):
            self._resets[link] = link.resets
            if contact := self._contacts.table.get(link.contact.peer_id):
                self._try(contact)

    def _on_new_addresses(self) -> None:
        self._on_change()
        self._probe_at = -math.inf  # which tells the neighbours that we aren't connected to

    def _tick(self, now: float) -> None:
        if self._contacts.lost:
            for contact in self._contacts.due_for_retry(MAX_RETRIES - self._retrying):
                self._try(contact)
        if self._anchors_stale:
            self._anchors_stale = False
            self._anchor(self._contacts.table.contacts[: ANCHORS if self._node.contact.dialable else CLIENT_ANCHORS])
        # After a long stall the others count us as lost, and a probe tells them that we are back.
        if now >= self._probe_at or self._node.pulse.lost - self._stalled > self._node.dialler.timeout / 2:
            self._stalled = self._node.pulse.lost
            self._schedule_probe(now)
            self._probe_at_random()
        if now >= self._sweep_at:
            self._sweep_at = now + SWEEP_SECONDS
            self._holder.sweep()

    def _try(self, contact: Contact) -> None:
        async def call() -> None:
            await self._contacts.call(contact, CLOCK, True)  # any call will do, and this is the cheapest
            self._retrying -= 1

        self._retrying += 1
        self._contacts.in_background(call)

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
