"""What a peer holds, and signs with: the swarm key, which makes it an *owner*, or an invitation, for a *guest*.

1. The stretched swarm key gives the handshake's pre-shared key and the owners' signing key, and never travels itself.
2. A guest has the pre-shared key, the owners' public key, and a signing key of its own, which their `Grant` names.
3. Every signature is for one `Use`, so that none can stand in for another.
4. Peers without a key, which stay on loopback, are all owners, and sign nothing.

Stored keys, invitations and orders depend on `_derive`, `_statement` and `text.stretch`, so those never change.
"""

from __future__ import annotations

import hashlib
from enum import StrEnum
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Meta

from p2pavg.net import wire
from p2pavg.net.identity import has_signed
from p2pavg.net.wire import Message, Name

KEY_BYTES, SIGNATURE_BYTES = 32, 64
LATEST_EXPIRY = 2**36
SignatureBytes = Annotated[bytes, Meta(max_length=SIGNATURE_BYTES)]


class Use(StrEnum):
    GRANT = "grant"
    HANDSHAKE = "handshake"
    ORDER = "order"
    RECORD = "record"
    CREDIT = "credit"


class Grant(Message, frozen=True):
    """An owner's word that whoever signs with `public` is the guest `name`, until that time of day."""

    name: Name
    expires: Annotated[int, Meta(ge=0, le=LATEST_EXPIRY)]
    public: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
    signature: SignatureBytes


class Signature(Message, frozen=True):
    value: SignatureBytes = b""
    grant: Grant | None = None  # an owner has none

    @property
    def guest(self) -> str | None:
        return self.grant.name if self.grant else None


class Key:
    """It never changes, so any thread may use it. Its `repr` has no secret."""

    def __init__(self, psk: bytes | None, seed: bytes, owners: bytes | None = None, grant: Grant | None = None) -> None:
        self.psk, self.seed, self.grant = psk, seed, grant
        self._signer = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = self._signer.public_key().public_bytes_raw()
        self.owners = owners or self.public

    @classmethod
    def of_owner(cls, stretched: bytes) -> Key:
        return cls(_derive(stretched, "pre-shared key"), _derive(stretched, "owners"))

    @property
    def guest(self) -> str | None:
        return self.grant.name if self.grant else None

    @property
    def page_token(self) -> str:
        """One from which no key can be worked out, and that a guest can't work out for an owner's page."""
        return _derive(self.seed, "page token")[:16].hex()

    def is_of_swarm(self, other: Key) -> bool:
        return (self.psk, self.owners) == (other.psk, other.owners)

    def invite(self, name: str, expires: int, seed: bytes) -> Key:
        """`seed` is random, and becomes the guest's signing key."""
        public = Key(self.psk, seed).public
        grant = Grant(name, expires, public, self.sign(Use.GRANT, self.psk, name, expires, public).value)
        return Key(self.psk, seed, self.owners, grant)

    def sign(self, use: Use, *parts: object) -> Signature:
        return Signature(self._signer.sign(_statement(use, parts)), self.grant) if self.psk else Signature()

    def verifies(self, signature: Signature, use: Use, *parts: object) -> bool:
        """Whether an owner, or the guest that it names, has signed that. The gate knows if that guest still is one."""
        grant = signature.grant
        if not self.psk:
            return grant is None
        if grant and not self.has_granted(grant):
            return False
        return has_signed(grant.public if grant else self.owners, _statement(use, parts), signature.value)

    def has_granted(self, grant: Grant) -> bool:
        return self.verifies(Signature(grant.signature), Use.GRANT, self.psk, grant.name, grant.expires, grant.public)

    def __repr__(self) -> str:
        return f"<the invitation of {self.guest!r}>" if self.grant else "<a swarm key>" if self.psk else "<no key>"


NO_KEY = Key(None, bytes(KEY_BYTES))


def _derive(secret: bytes, label: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"p2pavg {label} 1".encode()).derive(secret)


def _statement(use: Use, parts: tuple[object, ...]) -> bytes:
    return f"p2pavg {use} 1\0".encode() + hashlib.sha256(wire.encode(parts)).digest()
