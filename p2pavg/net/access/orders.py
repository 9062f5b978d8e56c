"""Orders: statements that an owner has signed. They only accumulate, so any two sets of them can be merged.

What one about a run means is in `p2pavg.run.orders`. The signature covers only a digest of the detail, so that it can
be shown and checked without that.
"""

from __future__ import annotations

import hashlib
import unicodedata
from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from p2pavg.net.access.key import Key, Signature, SignatureBytes, Use
from p2pavg.net.wire import Message

MAX_ORDERS = 4096  # of each kind
MAX_SUBJECT, MAX_DETAIL = 64, 512  # bytes
DIGEST_BYTES = 16


class Kind(IntEnum):
    REVOKE = 0
    ROLL_BACK = 1
    FORGET = 2


class Order(Message, frozen=True):
    """Seeds store it as it travels."""

    kind: Kind
    subject: Annotated[bytes, Meta(max_length=MAX_SUBJECT)]
    detail: Annotated[bytes, Meta(max_length=MAX_DETAIL)]
    signature: SignatureBytes

    @classmethod
    def signed(cls, key: Key, kind: Kind, subject: bytes, detail: bytes = b"") -> Order:
        return cls(kind, subject, detail, key.sign(Use.ORDER, kind, subject, digest(detail)).value)

    @property
    def gist(self) -> tuple[Kind, bytes, bytes]:
        """The same whichever key has signed it."""
        return self.kind, self.subject, self.detail

    def is_owners(self, key: Key) -> bool:
        return is_ordered(key, self.kind, self.subject, digest(self.detail), self.signature)


Orders = Annotated[tuple[Order, ...], Meta(max_length=MAX_ORDERS * len(Kind))]
Digest = Annotated[bytes, Meta(max_length=DIGEST_BYTES)]


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def is_ordered(key: Key, kind: Kind, subject: bytes, detail_digest: bytes, signature: bytes) -> bool:
    return key.verifies(Signature(signature), Use.ORDER, kind, subject, detail_digest)


def guest_subject(name: str) -> bytes:
    """An owner who revokes `Ana` means `ana` too."""
    return digest(unicodedata.normalize("NFKC", name).casefold().encode())


def revocation(key: Key, name: str) -> Order:
    return Order.signed(key, Kind.REVOKE, guest_subject(name))
