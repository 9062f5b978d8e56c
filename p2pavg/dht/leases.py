"""Leases: the library's own records, each signed by the peer that its subkey names.

A publisher numbers its leases, within a generation. Its clock suggests the generation, but on seeing that an earlier
run got further it goes above that, so a restarted peer wins whatever its clock says.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from p2pavg.dht.messages import Key, Order, Record, Seal
from p2pavg.net import wire
from p2pavg.net.identity import Identity, PeerID

TOMBSTONE_MARGIN = 60.0  # by which a tombstone outlives the lease, since copies gain the time that they travel
_MAX_GENERATION = 2**62


class Lease(NamedTuple):
    peer_id: PeerID
    payload: bytes
    ttl: float  # the remaining lifetime
    guest: str | None = None  # who wrote it, unless an owner did


class Publisher:
    def __init__(self, identity: Identity, wall_time: float) -> None:
        self._identity = identity
        self._generation, self._sequence = max(0, int(wall_time * 1000)), 0

    def sign(self, key: Key, payload: bytes | None, expiration: float) -> Record:
        """The newest lease so far. Without a payload it is a tombstone."""
        self._sequence += 1
        order, withdrawn, value = (self._generation, self._sequence), payload is None, payload or b""
        seal = Seal(order, withdrawn, self._identity.sign(_statement(key, order, withdrawn, value)))
        return Record(self._identity.peer_id.to_bytes(), value, expiration, seal)

    def outrank(self, order: Order) -> None:
        """Make the next lease newer than one that was seen under our name."""
        if order > (self._generation, self._sequence):
            self._generation = min(order[0] + 1, _MAX_GENERATION)


def is_authentic(key: Key, record: Record) -> bool:
    if (seal := record.seal) is None:
        return False
    try:
        publisher = PeerID(record.subkey)
    except ValueError:
        return False
    return publisher.has_signed(_statement(key, seal.order, seal.withdrawn, record.value), seal.signature)


def _statement(key: Key, order: Order, withdrawn: bool, value: bytes) -> bytes:
    return b"p2pavg lease\0" + hashlib.sha256(wire.encode((key.digest, order, withdrawn, value))).digest()
