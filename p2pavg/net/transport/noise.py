"""The Noise XX and XXpsk3 handshakes over 25519, AESGCM and SHA256, with no I/O.

-> e
<- e, ee, s, es
-> s, se, psk      (psk only with a swarm key)
"""

from __future__ import annotations

import hashlib
import hmac

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from p2pavg.errors import ProtocolError

KEY_SIZE = 32
TAG_SIZE = 16


def _hkdf(chaining_key: bytes, material: bytes, count: int) -> list[bytes]:
    key, outputs = hmac.digest(chaining_key, material, "sha256"), [b""]
    for index in range(1, count + 1):
        outputs.append(hmac.digest(key, outputs[-1] + bytes([index]), "sha256"))
    return outputs[1:]


class NoiseHandshake:
    """The two sides call `write` and `read` in turn, the initiator first, for three messages. Then `split`."""

    def __init__(
        self, *, initiator: bool, static: X25519PrivateKey, ephemeral: bytes, prologue: bytes, psk: bytes | None
    ) -> None:
        self._initiator, self._static, self._psk = initiator, static, psk
        self._ephemeral = X25519PrivateKey.from_private_bytes(ephemeral)
        self._messages = [["e"], ["e", "ee", "s", "es"], ["s", "se", "psk"] if psk else ["s", "se"]]
        self._remote = {"e": b"", "s": b""}
        name = b"Noise_XXpsk3_25519_AESGCM_SHA256" if psk else b"Noise_XX_25519_AESGCM_SHA256"
        self._hash = self._chaining_key = name.ljust(32, b"\0")
        self._key: bytes | None = None
        self._nonce = 0
        self._mix_hash(prologue)

    @property
    def remote_static(self) -> bytes:
        return self._remote["s"]

    def write(self, payload: bytes) -> bytes:
        message = b""
        for token in self._messages.pop(0):
            if token == "e":
                message += (public := self._ephemeral.public_key().public_bytes_raw())
                self._mix_ephemeral(public)
            elif token == "s":
                message += self._encrypt(self._static.public_key().public_bytes_raw())
            else:
                self._mix_secret(token)
        return message + self._encrypt(payload)

    def read(self, message: bytes) -> bytes:
        try:
            for token in self._messages.pop(0):
                if token == "e":
                    self._remote["e"], message = message[:KEY_SIZE], message[KEY_SIZE:]
                    X25519PublicKey.from_public_bytes(self._remote["e"])
                    self._mix_ephemeral(self._remote["e"])
                elif token == "s":
                    self._remote["s"] = self._decrypt(message[: KEY_SIZE + TAG_SIZE])
                    message = message[KEY_SIZE + TAG_SIZE :]
                else:
                    self._mix_secret(token)
            return self._decrypt(message)
        except (InvalidTag, ValueError):
            raise ProtocolError("a handshake message doesn't decrypt") from None

    def split(self) -> tuple[bytes, bytes]:
        """The keys for sending and for receiving."""
        first, second = _hkdf(self._chaining_key, b"", 2)
        return (first, second) if self._initiator else (second, first)

    def _mix_hash(self, data: bytes) -> None:
        self._hash = hashlib.sha256(self._hash + data).digest()

    def _mix_key(self, material: bytes) -> None:
        (self._chaining_key, self._key), self._nonce = _hkdf(self._chaining_key, material, 2), 0

    def _mix_ephemeral(self, public: bytes) -> None:
        self._mix_hash(public)
        if self._psk:
            self._mix_key(public)

    def _mix_secret(self, token: str) -> None:
        if token == "psk":
            (self._chaining_key, extra, self._key), self._nonce = _hkdf(self._chaining_key, self._psk or b"", 3), 0
            self._mix_hash(extra)
            return
        ours, theirs = (token[0], token[1]) if self._initiator else (token[1], token[0])
        private = self._ephemeral if ours == "e" else self._static
        try:
            self._mix_key(private.exchange(X25519PublicKey.from_public_bytes(self._remote[theirs])))
        except ValueError:
            raise ProtocolError("a handshake message holds an invalid key") from None

    def _next_nonce(self) -> bytes:
        self._nonce += 1
        return (self._nonce - 1).to_bytes(12)

    def _encrypt(self, plain: bytes) -> bytes:
        sealed = AESGCM(self._key).encrypt(self._next_nonce(), plain, self._hash) if self._key else plain
        self._mix_hash(sealed)
        return sealed

    def _decrypt(self, sealed: bytes) -> bytes:
        plain = AESGCM(self._key).decrypt(self._next_nonce(), sealed, self._hash) if self._key else sealed
        self._mix_hash(sealed)
        return plain
