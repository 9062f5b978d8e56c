"""Swarm keys: any shared secret, stretched into the handshake's pre-shared key."""

from __future__ import annotations

import functools
import secrets

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt


def generate_swarm_key() -> str:
    return "p2pavg-swarm-1-" + secrets.token_hex(32)


def stretch_swarm_key(key: str | bytes) -> bytes:
    """White space around a key and a byte order mark, which files and shells add, are no part of it."""
    if not isinstance(key, str | bytes):
        raise TypeError(f"swarm_key must be the key itself, as str or bytes, not {type(key).__name__}")
    secret = (key.encode() if isinstance(key, str) else key).removeprefix(b"\xef\xbb\xbf").strip()
    if not secret:
        raise ValueError("the swarm key is empty; make one with `p2pavg keygen`")
    return _scrypt(secret)


@functools.lru_cache(maxsize=8)
def _scrypt(secret: bytes) -> bytes:
    # Peers share nothing but the key, so the salt has to be fixed.
    return Scrypt(salt=b"p2pavg swarm key 1", length=32, n=2**15, r=8, p=1).derive(secret)
