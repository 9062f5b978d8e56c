"""Kademlia's routing table: few contacts far from our own position, and all of the nearest."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact

ID_BITS = 256


@functools.lru_cache(maxsize=16384)
def position(peer_id: PeerID) -> int:
    """A peer's place in the id space, where distance is XOR."""
    return int.from_bytes(hashlib.sha256(peer_id.to_bytes()).digest())


def nearest(positions: Iterable[int], target: int, count: int) -> list[int]:
    return sorted(positions, key=target.__xor__)[:count]


class RoutingTable:
    """A bucket keeps its oldest contacts, which are the likeliest to last. Nearest neighbours always have room."""

    def __init__(self, peer_id: PeerID, bucket_size: int) -> None:
        self.position, self.bucket_size = position(peer_id), bucket_size
        self.by_position: dict[int, Contact] = {}
        self._buckets: dict[int, list[int]] = {}  # by the bit length of the distance

    @property
    def contacts(self) -> list[Contact]:
        """All of them, nearest first."""
        return self.nearest(self.position, len(self))

    def __len__(self) -> int:
        return len(self.by_position)

    def get(self, peer_id: PeerID) -> Contact | None:
        return self.by_position.get(position(peer_id))

    def nearest(self, target: int, count: int) -> list[Contact]:
        return [self.by_position[place] for place in nearest(self.by_position, target, count)]

    def buckets(self) -> list[list[Contact]]:
        return [[self.by_position[place] for place in bucket] for bucket in self._buckets.values() if bucket]

    def is_neighbour(self, peer_id: PeerID) -> bool:
        """Whether it is, or would be, among our `bucket_size` nearest."""
        distance = position(peer_id) ^ self.position
        return sum(place ^ self.position < distance for place in self.by_position) < self.bucket_size

    def has_room(self, peer_id: PeerID) -> bool:
        return len(self._bucket(position(peer_id))) < self.bucket_size or self.is_neighbour(peer_id)

    def put(self, contact: Contact) -> bool:
        """Add or update a contact. Return whether the table has it now."""
        place = position(contact.peer_id)
        if place not in self.by_position:
            if place == self.position or not contact.dialable or not self.has_room(contact.peer_id):
                return False
            bucket = self._bucket(place)
            bucket.append(place)
            if len(bucket) > self.bucket_size:  # a neighbour displaces the farthest, which can't be one
                self.remove(self.by_position[max(bucket, key=self.position.__xor__)].peer_id)
        self.by_position[place] = contact
        return True

    def remove(self, peer_id: PeerID) -> None:
        place = position(peer_id)
        if self.by_position.pop(place, None):
            self._bucket(place).remove(place)

    def gaps(self) -> list[int]:
        """A position in each empty bucket that lies beyond our neighbours. Nearer ones are empty for good reason."""
        if len(self) < self.bucket_size:
            return []
        reach = nearest(self.by_position, self.position, self.bucket_size)[-1] ^ self.position
        depths = range(reach.bit_length() + 1, ID_BITS + 1)
        return [self.position ^ (1 << depth - 1) for depth in depths if not self._buckets.get(depth)]

    def _bucket(self, place: int) -> list[int]:
        return self._buckets.setdefault((place ^ self.position).bit_length(), [])
