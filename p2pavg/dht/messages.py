"""The DHT's calls, and the limits on what they carry."""

from __future__ import annotations

import hashlib
import math
from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from p2pavg.net.access.key import Signature
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact, Count, Finite, Message, Method, Text

MAX_VALUE = 4 << 20
MAX_SUBKEY = 1024
MAX_SUBKEYS = 16384  # under one key
MAX_KEY_BYTES = 16 << 20  # under one key, so that they fit in one answer
MAX_CONTACTS = 256  # in one message; it caps bucket_size and num_replicas
MAX_BATCH = 512  # records in one call
RECORD_OVERHEAD = 256  # about what a record costs besides its subkey and value

Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Order = tuple[Count, Count]  # a lease's generation and sequence


class Space(IntEnum):
    USER = 0
    LEASE = 1


class Key(Message, frozen=True):
    space: Space
    digest: Digest

    @classmethod
    def of(cls, space: Space, name: bytes) -> Key:
        return cls(space, hashlib.sha256(bytes([space]) + name).digest())

    @property
    def position(self) -> int:
        return int.from_bytes(self.digest)


class Seal(Message, frozen=True):
    """What makes a record a lease: its publisher's signature, on its place among that publisher's others."""

    order: Order
    withdrawn: bool
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


class Record(Message, frozen=True):
    subkey: Annotated[bytes, Meta(max_length=MAX_SUBKEY)]  # empty for a key's plain value
    value: Annotated[bytes, Meta(max_length=MAX_VALUE)]
    expiration: Annotated[float, Meta(ge=-1.7e308)]  # on the clock of whoever has or sends the record
    seal: Seal | None = None
    lifetime: Annotated[float, Meta(ge=0)] = math.inf  # in seconds, when it was written
    author: Signature = Signature()

    @property
    def size(self) -> int:
        return len(self.subkey) + len(self.value) + RECORD_OVERHEAD


class Find(Message, frozen=True):
    target: Digest
    space: Space | None  # whose records under `target` to send, if any


class Found(Message, frozen=True):
    contacts: Annotated[list[Contact], Meta(max_length=MAX_CONTACTS)]
    records: Annotated[list[Record], Meta(max_length=MAX_SUBKEYS)]
    wall_time: Finite


class StoreEntry(Message, frozen=True):
    key: Key
    record: Record
    holders: Annotated[tuple[PeerID, ...], Meta(max_length=MAX_CONTACTS)]  # who else has it, or is being sent it


class Store(Message, frozen=True):
    entries: Annotated[list[StoreEntry], Meta(max_length=MAX_BATCH)]
    wall_time: Finite


class StoreOutcome(IntEnum):
    STORED = 0
    KNOWN = 1  # the holder had this very record
    STALE = 2  # it has a newer one, or this one has expired
    REFUSED = 3


class Receipt(Message, frozen=True):
    outcome: StoreOutcome
    reason: Text = ""  # for a refusal
    newer: Order | None = None  # for a stale lease


class Reading(Message, frozen=True):
    wall_time: Finite


CLOCK = Method("dht.clock", bool, Reading)
FIND = Method("dht.find", Find, Found)
STORE = Method("dht.store", Store, list[Receipt])
MEET = Method("dht.meet", Contact, bool)
