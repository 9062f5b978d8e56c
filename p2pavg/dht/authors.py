"""Each record is signed by the owner or the guest who wrote it, so that a revoked guest's records are void everywhere.

Those of a guest whose invitation has only expired stay. An expiration moves between clocks, so what is signed is the
lifetime. A member can store another's old record again, but only for that long.
"""

from __future__ import annotations

from msgspec.structs import replace

from p2pavg.dht.messages import Key, Record
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import Use

MARGIN_SECONDS = 60.0  # since copies gain the time that they travel


def _signed_parts(key: Key, record: Record) -> tuple[object, ...]:
    return key, record.subkey, record.value, record.seal, record.lifetime


def signed(gate: Gate, key: Key, record: Record, wall_time: float) -> Record:
    record = replace(record, lifetime=max(record.expiration - wall_time, 0.0))
    return replace(record, author=gate.key.sign(Use.RECORD, *_signed_parts(key, record)))


def is_revoked(gate: Gate, record: Record) -> bool:
    return gate.revocation_of(record.author.guest) is not None


def vetted(gate: Gate, key: Key, record: Record, wall_time: float) -> Record | None:
    if is_revoked(gate, record) or not gate.key.verifies(record.author, Use.RECORD, *_signed_parts(key, record)):
        return None
    latest = wall_time + record.lifetime + MARGIN_SECONDS
    return record if record.expiration <= latest else replace(record, expiration=latest)
