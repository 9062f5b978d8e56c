"""Each record is signed by the owner or the guest who wrote it, so that a revoked guest's records are void everywhere.

Those of a guest whose invitation has only expired stay. The expiration isn't signed, since it moves between clocks.
"""

from __future__ import annotations

from msgspec.structs import replace

from p2pavg.dht.messages import Key, Record
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import Use


def signed(gate: Gate, key: Key, record: Record) -> Record:
    return replace(record, author=gate.key.sign(Use.RECORD, key, record.subkey, record.value, record.seal))


def is_revoked(gate: Gate, record: Record) -> bool:
    return gate.revocation_of(record.author.guest) is not None


def counts(gate: Gate, key: Key, record: Record) -> bool:
    is_signed = gate.key.verifies(record.author, Use.RECORD, key, record.subkey, record.value, record.seal)
    return is_signed and not is_revoked(gate, record)
