"""The rule that joins a node to a network, and two networks to each other.

- To *probe* a contact is to look up our own position through that contact alone. If it is in another network, that
  finds our neighbours there.
- Probed are initial peers, contacts that return, new neighbours, and whoever a `meet` names.
- A probe that finds new neighbours is news. The node then fills its empty buckets, sends `meet(contact)` to one
  earlier contact in each bucket, and probes again. Without `meet` a merge would stay in one corner of the id space.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from p2pavg.dht.contacts import Contacts
from p2pavg.dht.messages import MEET
from p2pavg.dht.queries import look_up
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.routes.dialback import is_loopback_only
from p2pavg.net.tasks import Signal
from p2pavg.net.wire import Contact

MAX_QUEUED = 64  # probes; initial peers don't count
GAP_WIDTH = 8  # the contacts sought for an empty bucket


class _Probe(NamedTuple):
    contact: Contact
    thorough: bool  # otherwise contacts in the table aren't asked, so a probe within one network is a call or two


class Merger:
    def __init__(self, contacts: Contacts) -> None:
        self.settled = False  # whether the probe of an initial peer has been answered and brought no news
        self.changed = Signal()
        self._contacts, self._table = contacts, contacts.table
        self._queue: dict[PeerID, _Probe] = {}
        self._urgent: dict[PeerID, _Probe] = {}
        contacts.arrival_listeners.append(self._on_arrival)
        contacts.node.rpc.serve(MEET, self._serve_meet)

    def probe(self, contact: Contact, *, urgent: bool = False, thorough: bool = False) -> None:
        if urgent or len(self._queue) < MAX_QUEUED:
            (self._urgent if urgent else self._queue)[contact.peer_id] = _Probe(contact, thorough)
            self.changed.notify()

    def send_meet(self, contact: Contact, receivers: Iterable[Contact]) -> None:
        for receiver in receivers:
            if contact.dialable and receiver.peer_id != contact.peer_id:
                self._contacts.in_background(self._contacts.call, receiver, MEET, contact)

    async def run(self) -> None:
        while True:
            while not (queue := self._urgent or self._queue):
                await self.changed.wait()
            probe = queue.pop(next(iter(queue)))
            self._queue.pop(probe.contact.peer_id, None)
            if await self._follow(probe) and queue is self._urgent:
                self.settled = True
                self.changed.notify()

    async def _serve_meet(self, link: Link, contact: Contact) -> bool:
        self._contacts.hear(link)
        if self._contacts.is_worth_asking(contact):
            self.probe(contact)
        return True

    def _on_arrival(self, contact: Contact, returned: bool) -> None:
        if returned or self._table.is_neighbour(contact.peer_id):
            self.probe(contact)
        if not is_loopback_only(contact):  # if it is on another host, it can't reach these, and they must find out
            self.send_meet(contact, filter(is_loopback_only, self._table.by_position.values()))

    async def _follow(self, probe: _Probe) -> bool:
        """Probe until there is no news. Return whether the contact answered."""
        contact, thorough = probe
        while True:
            buckets = self._table.buckets()
            known = {each.peer_id for bucket in buckets for each in bucket}
            found, _ = await look_up(
                self._contacts, self._table.position, self._table.bucket_size, [contact], skip=() if thorough else known
            )
            new = [each for each in found if each.peer_id not in known and self._is_adopted(each)]
            for each in new:
                self._queue.pop(each.peer_id, None)  # this very probe has asked them
            if new:
                self.send_meet(contact, self._pick_one_each(buckets))
            if new or thorough:
                await self._fill_gaps()
            if not new:
                return bool(found)
            thorough = True

    def _is_adopted(self, contact: Contact) -> bool:
        return self._table.get(contact.peer_id) is not None and self._table.is_neighbour(contact.peer_id)

    def _pick_one_each(self, buckets: list[list[Contact]]) -> list[Contact]:
        live = ([each for each in bucket if not self._contacts.is_doubtful(each)] for bucket in buckets)
        return [self._contacts.node.env.rng.choice(bucket) for bucket in live if bucket]

    async def _fill_gaps(self) -> None:
        for target in self._table.gaps():
            start = [each for each in self._table.nearest(target, GAP_WIDTH) if not self._contacts.is_doubtful(each)]
            await look_up(self._contacts, target, GAP_WIDTH, start, answered=True)
