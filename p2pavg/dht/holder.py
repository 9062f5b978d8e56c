"""This node as a holder of records: it takes them in, and sees that the nodes nearest to each key have them.

- When a contact arrives or is lost, or this node stops being a holder, each record goes to whoever is newly among
  its `num_replicas` nearest.
- A record that is news goes on to those of its nearest that the sender didn't list.
"""

from __future__ import annotations

import functools

import trio

from p2pavg.dht import authors
from p2pavg.dht.clocks import skew_of_request
from p2pavg.dht.contacts import Contacts
from p2pavg.dht.messages import (
    CLOCK,
    MAX_BATCH,
    MAX_CONTACTS,
    STORE,
    Key,
    Reading,
    Receipt,
    Space,
    Store,
    StoreEntry,
    StoreOutcome,
)
from p2pavg.dht.records import Held, Now, RecordStore
from p2pavg.dht.routing import nearest, position
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.tasks import Signal
from p2pavg.net.wire import Contact

BATCH_BYTES = 256 << 10  # heartbeats and lookups queue behind a batch
KEYS_A_TURN = 256
FAREWELL_SECONDS = 0.5
SWEEP_SECONDS = 10.0
# What one contact is still to be sent, with each record's holders. The store's limits bound it too.
_Outbox = dict[tuple[Key, bytes], tuple[Held, tuple[PeerID, ...]]]


class RecordHolder:
    def __init__(self, contacts: Contacts, num_replicas: int) -> None:
        self.stores = {space: RecordStore() for space in Space}
        self._contacts, self._num_replicas = contacts, num_replicas
        self._node, self._table = contacts.node, contacts.table
        self._outboxes: dict[PeerID, _Outbox] = {}
        self._supplied = self._candidates(leaving=False)  # the holders as of the last hand-over
        self._stale = self._busy = self._leaving = False
        self._changed = Signal()
        contacts.arrival_listeners.append(self._on_arrival)
        contacts.loss_listeners.append(self._on_change)
        self._node.contact_listeners.append(self._on_change)
        self._node.gate.listeners.append(self._on_orders)
        self._node.rpc.serve(STORE, self._serve_store)
        self._node.rpc.serve(CLOCK, self._serve_clock)

    def now(self) -> Now:
        return Now(self._node.env.wall_time(), trio.current_time())

    def put(self, entry: StoreEntry) -> Receipt:
        if self._leaving or not self._node.contact.dialable:
            return Receipt(StoreOutcome.REFUSED, "it is a client or is leaving, and takes no records")
        now = self.now()
        if (record := authors.vetted(self._node.gate, entry.key, entry.record, now.wall)) is None:
            return Receipt(StoreOutcome.REFUSED, "the record is neither an owner's nor an invited guest's")
        receipt = self.stores[entry.key.space].put(entry.key, record, now)
        if receipt.outcome is StoreOutcome.STORED:
            holders = self._holders(entry.key, self._candidates(leaving=False))
            if missed := [each for each in holders if each not in entry.holders]:
                told = dict.fromkeys([*entry.holders, *holders])
                self._send(missed, entry.key, [Held.of(record, now)], tuple(told)[-MAX_CONTACTS:])
        return receipt

    def is_holder(self, key: Key) -> bool:
        """As far as the routing table tells."""
        return self._node.peer_id in self._holders(key, self._candidates(leaving=False))

    async def sweep(self) -> None:
        while True:
            await trio.sleep(SWEEP_SECONDS)
            for store in self.stores.values():
                store.sweep(self.now())

    async def run(self) -> None:
        while True:
            while not self._stale:
                await self._changed.wait()
            self._stale, self._busy, began = False, True, trio.current_time()
            await self._hand_over()
            self._busy = False
            self._changed.notify()
            await trio.sleep(2 * (trio.current_time() - began))  # a full store under churn must not take a whole core

    async def leave(self) -> None:
        """Pass the records on to those who hold them next, as far as a moment allows."""
        self._leaving = True
        self._on_change()
        with trio.move_on_after(FAREWELL_SECONDS):
            while self._stale or self._busy or self._outboxes.keys() - self._contacts.silent.keys():
                await self._changed.wait()

    async def _serve_store(self, link: Link, request: Store) -> list[Receipt]:
        self._contacts.hear(link)
        skew = await skew_of_request(self._node, link, request.wall_time)
        return [
            self.put(StoreEntry(entry.key, skew.localize(entry.record), entry.holders)) for entry in request.entries
        ]

    async def _serve_clock(self, link: Link, request: bool) -> Reading:
        return Reading(self._node.env.wall_time())

    def _on_arrival(self, contact: Contact, returned: bool) -> None:
        self._supplied.pop(position(contact.peer_id), None)  # it may have come and gone between two hand-overs
        self._on_change()

    def _on_orders(self) -> None:
        for store in self.stores.values():
            store.discard_if(functools.partial(authors.is_revoked, self._node.gate))

    def _on_change(self) -> None:
        self._stale = True
        self._changed.notify()

    def _candidates(self, *, leaving: bool) -> dict[int, Contact]:
        own = self._node.contact
        return self._table.by_position | ({self._table.position: own} if own.dialable and not leaving else {})

    def _holders(self, key: Key, candidates: dict[int, Contact]) -> tuple[PeerID, ...]:
        return tuple(candidates[place].peer_id for place in nearest(candidates, key.position, self._num_replicas))

    async def _hand_over(self) -> None:
        before, after = self._supplied, self._candidates(leaving=self._leaving)
        self._supplied = dict(after)
        for count, key in enumerate([key for store in self.stores.values() for key in store.keys], 1):
            store, holders = self.stores[key.space], self._holders(key, after)
            had = self._holders(key, before)
            if new := [each for each in holders if each not in had]:
                self._send(new, key, store.held(key, self.now()), holders)
            if holders and not self._node.contact.dialable and self._table.position not in after:
                store.discard(key)
            if count % KEYS_A_TURN == 0:
                await trio.lowlevel.checkpoint()

    def _send(self, receivers: list[PeerID], key: Key, records: list[Held], holders: tuple[PeerID, ...]) -> None:
        for peer_id in receivers:
            if peer_id == self._node.peer_id:
                continue
            if (outbox := self._outboxes.get(peer_id)) is None:
                outbox = self._outboxes[peer_id] = {}
                self._contacts.in_background(self._deliver, peer_id, outbox)
            outbox.update({(key, held.record.subkey): (held, holders) for held in records})

    async def _deliver(self, peer_id: PeerID, outbox: _Outbox) -> None:
        # A contact that is lost meanwhile gets everything anew when it returns.
        while outbox and (contact := self._table.get(peer_id)):
            now, entries, size = self.now(), list[StoreEntry](), 0
            while outbox and len(entries) < MAX_BATCH and size < BATCH_BYTES:
                (key, _), (held, holders) = outbox.popitem()
                entries.append(StoreEntry(key, held.at(now), holders))
                size += held.record.size
            await self._contacts.call(contact, STORE, Store(entries, now.wall))
        del self._outboxes[peer_id]
        self._changed.notify()
