"""Ed25519 identities, their files, and peer ids in libp2p's text form."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from p2pavg.net.files import MAX_KEY_FILE, create_secret_file, expand, plain_text

logger = logging.getLogger(__name__)

_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
# An identity multihash of 36 bytes, around libp2p's protobuf for an Ed25519 public key of 32.
_ID_PREFIX = bytes.fromhex("002408011220")
_ID_SIZE = len(_ID_PREFIX) + 32
_ID_TEXT_SIZE = 52
_HIVEMIND_PREFIX = bytes.fromhex("080012")  # a protobuf: key type RSA, then the key's length and its DER


class PeerID(msgspec.Struct, frozen=True, order=True, array_like=True, forbid_unknown_fields=True, cache_hash=True):
    """A peer's public key. `PeerID(other.to_bytes()) == other`."""

    multihash: bytes

    def __post_init__(self) -> None:
        if len(self.multihash) != _ID_SIZE or not self.multihash.startswith(_ID_PREFIX):
            raise ValueError("not an Ed25519 peer id")

    @classmethod
    def from_base58(cls, text: str) -> PeerID:
        if len(text) != _ID_TEXT_SIZE or not text.startswith("12D3KooW") or not set(text) <= set(_BASE58):
            hint = "; ids that start with Qm are Hivemind's, whose peers can't be joined" if text[:2] == "Qm" else ""
            raise ValueError(f"{text[:80]!r} is not a peer id: one has 52 characters and starts with 12D3KooW{hint}")
        number = 0
        for digit in text:
            number = number * 58 + _BASE58.index(digit)
        return cls(number.to_bytes(_ID_SIZE))

    def to_bytes(self) -> bytes:
        return self.multihash

    def to_base58(self) -> str:
        return _to_base58(self.multihash)

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        return has_signed(self.multihash[len(_ID_PREFIX) :], message, signature)

    def __str__(self) -> str:
        return self.to_base58()

    def __repr__(self) -> str:
        return f"PeerID({self})"


@functools.lru_cache(maxsize=32768)
def has_signed(public: bytes, message: bytes, signature: bytes) -> bool:
    """The answers are kept, so `message` must be short."""
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except InvalidSignature:
        return False
    return True


@functools.lru_cache(maxsize=4096)
def _to_base58(multihash: bytes) -> str:
    number, digits = int.from_bytes(multihash), []
    while number:
        number, digit = divmod(number, 58)
        digits.append(_BASE58[digit])
    return "1" + "".join(reversed(digits))  # the "1" stands for the leading zero byte


class Identity:
    """A private key, and the peer id that goes with it."""

    def __init__(self, seed: bytes | None = None) -> None:
        self._key = Ed25519PrivateKey.generate() if seed is None else Ed25519PrivateKey.from_private_bytes(seed)
        self.peer_id = PeerID(_ID_PREFIX + self._key.public_key().public_bytes_raw())

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)

    def to_pem(self) -> bytes:
        return self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )


def load_identity(path: str | os.PathLike[str]) -> Identity:
    """Read the identity at `path`, after creating one if nothing is there. An existing file is never changed."""
    file = expand(path)
    try:
        if not os.path.lexists(file):
            create_secret_file(file, Identity().to_pem())
        with file.open("rb") as stream:
            data = stream.read(MAX_KEY_FILE)
    except OSError as error:
        raise ValueError(f"can't use the identity file {file}: {error.strerror or error}") from None
    try:
        return _from_hivemind(data, file) if data.startswith(_HIVEMIND_PREFIX) else _from_pem(data)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError(
            f"the identity file {file} holds no unencrypted Ed25519 key in PEM form; "
            "restore it, or move it away to get a new identity"
        ) from None


def _from_pem(data: bytes) -> Identity:
    key = serialization.load_pem_private_key(plain_text(data).encode(), password=None)
    if not isinstance(key, Ed25519PrivateKey):
        raise TypeError("another kind of key")
    return Identity(key.private_bytes_raw())


def _from_hivemind(data: bytes, file: Path) -> Identity:
    der = data[len(_HIVEMIND_PREFIX) + 2 :]  # every RSA key's length takes two bytes as a varint
    serialization.load_der_private_key(der, password=None, unsafe_skip_rsa_key_validation=True)
    identity = Identity(hashlib.sha256(b"p2pavg identity from an RSA key\0" + der).digest())
    logger.warning(
        "%s is a Hivemind identity. It is left as it is and gives the stable peer id %s, which differs from Hivemind's",
        file,
        identity.peer_id,
    )
    return identity
