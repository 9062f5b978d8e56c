"""The records that a node holds, and which of two records wins.

- Among users' records the later expiration wins, and then the value's hash. A key shows either its plain value or
  its subkeys: a plain value replaces subkeys if it outlasts them all, and is hidden by one that outlasts it.
- Among leases the higher order wins.
- A record ends on the monotonic clock, so a jump in the time of day neither ends nor prolongs it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.dht.clocks import SAME_CLOCK
from p2pavg.dht.leases import is_authentic
from p2pavg.dht.messages import MAX_KEY_BYTES, MAX_SUBKEYS, Key, Receipt, Record, Space, StoreOutcome

MAX_RECORDS = 131072  # in each key space, so that users' records can't crowd out leases
MAX_BYTES = 256 << 20
SWEEP_SECONDS = 1.0  # at least, between two searches for expired records
PLAIN = b""


class Now(NamedTuple):
    wall: float
    monotonic: float


class Held(NamedTuple):
    record: Record
    deadline: float

    @classmethod
    def of(cls, record: Record, now: Now) -> Held:
        return cls(record, now.monotonic + (record.expiration - now.wall))

    def at(self, now: Now) -> Record:
        """The record, with its expiration on the time of day as that runs now."""
        expiration = now.wall + (self.deadline - now.monotonic)
        jumped = abs(expiration - self.record.expiration) > SAME_CLOCK
        return replace(self.record, expiration=expiration) if jumped or self.record.seal else self.record


def compare(one: Record, other: Record) -> int:
    """Positive if `one` wins, and zero if they are the same record."""
    if one.seal and other.seal:
        return (one.seal.order > other.seal.order) - (one.seal.order < other.seal.order)
    if one.expiration != other.expiration:
        return 1 if one.expiration > other.expiration else -1
    if one.value == other.value:
        return 0
    return 1 if hashlib.sha256(one.value).digest() > hashlib.sha256(other.value).digest() else -1


def is_valid(key: Key, record: Record) -> bool:
    return is_authentic(key, record) if key.space is Space.LEASE else record.seal is None


def winners(key: Key, copies: Iterable[Record], wall_time: float) -> list[Record]:
    """What a reader sees, given the holders' copies."""
    best: dict[bytes, Record] = {}
    for record in copies:
        rival = best.get(record.subkey)
        if record.expiration > wall_time and (rival is None or compare(record, rival) > 0) and is_valid(key, record):
            best[record.subkey] = record
    plain = best.pop(PLAIN, None)
    shown = [best[subkey] for subkey in sorted(best) if plain is None or best[subkey].expiration > plain.expiration]
    return shown or ([plain] if plain else [])


class RecordStore:
    """The records of one key space."""

    def __init__(self) -> None:
        self.count = self.size = 0
        self._held: dict[Key, dict[bytes, Held]] = {}
        self._sizes: dict[Key, int] = {}
        self._earliest, self._swept = math.inf, -math.inf

    @property
    def keys(self) -> list[Key]:
        return list(self._held)

    def held(self, key: Key, now: Now) -> list[Held]:
        return [held for held in self._held.get(key, {}).values() if held.deadline > now.monotonic]

    def put(self, key: Key, record: Record, now: Now) -> Receipt:
        if not is_valid(key, record):
            return Receipt(StoreOutcome.REFUSED, "the record isn't signed as its key space requires")
        if record.expiration <= now.wall:
            return Receipt(StoreOutcome.STALE)
        old = self._held.get(key, {}).get(record.subkey)
        if old and old.deadline > now.monotonic and (rank := compare(record, old.at(now))) <= 0:
            if rank == 0 and record.seal == old.record.seal:
                return Receipt(StoreOutcome.KNOWN)
            return Receipt(StoreOutcome.STALE, newer=old.record.seal.order if old.record.seal else None)
        if self._is_hidden(key, record, now):
            return Receipt(StoreOutcome.STALE)
        if self._excess(key, record):
            self.sweep(now)
            if reason := self._excess(key, record):
                return Receipt(StoreOutcome.REFUSED, reason)
        if record.subkey == PLAIN:
            self.discard(key)
        self._drop(key, record.subkey)
        self._add(key, Held.of(record, now))
        return Receipt(StoreOutcome.STORED)

    def sweep(self, now: Now) -> None:
        if now.monotonic < max(self._earliest, self._swept + SWEEP_SECONDS):
            return
        self._earliest, self._swept = math.inf, now.monotonic
        for key, slots in list(self._held.items()):
            for subkey, held in list(slots.items()):
                if held.deadline <= now.monotonic:
                    self._drop(key, subkey)
                elif held.deadline < self._earliest:
                    self._earliest = held.deadline

    def discard(self, key: Key) -> None:
        for subkey in list(self._held.get(key, ())):
            self._drop(key, subkey)

    def discard_if(self, is_void: Callable[[Record], bool]) -> None:
        for key, slots in list(self._held.items()):
            for subkey in [subkey for subkey, held in slots.items() if is_void(held.record)]:
                self._drop(key, subkey)

    def _is_hidden(self, key: Key, record: Record, now: Now) -> bool:
        slots = self._held.get(key, {})
        if record.subkey == PLAIN:
            return any(subkey and held.at(now).expiration > record.expiration for subkey, held in slots.items())
        return PLAIN in slots and slots[PLAIN].at(now).expiration >= record.expiration

    def _excess(self, key: Key, record: Record) -> str:
        """The limit that storing the record would break, if any."""
        slots = self._held.get(key, {})
        old = slots.get(record.subkey)
        growth = record.size - (old.record.size if old else 0)
        if not old and len(slots) >= MAX_SUBKEYS:
            return f"the key is at its limit of {MAX_SUBKEYS} subkeys"
        if self._sizes.get(key, 0) + growth > MAX_KEY_BYTES:
            return f"the key is at its limit of {MAX_KEY_BYTES} bytes"
        if not old and self.count >= MAX_RECORDS:
            return f"it is at its limit of {MAX_RECORDS} records"
        if self.size + growth > MAX_BYTES:
            return f"it is at its limit of {MAX_BYTES} bytes of records"
        return ""

    def _add(self, key: Key, held: Held) -> None:
        self._held.setdefault(key, {})[held.record.subkey] = held
        self._sizes[key] = self._sizes.get(key, 0) + held.record.size
        self.count += 1
        self.size += held.record.size
        self._earliest = min(self._earliest, held.deadline)

    def _drop(self, key: Key, subkey: bytes) -> None:
        if held := self._held.get(key, {}).pop(subkey, None):
            self._sizes[key] -= held.record.size
            self.count -= 1
            self.size -= held.record.size
            if not self._held[key]:
                del self._held[key], self._sizes[key]
