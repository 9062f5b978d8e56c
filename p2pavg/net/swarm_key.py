"""Swarm keys: any shared secret, stretched into the handshake's pre-shared key."""

from __future__ import annotations

import codecs
import contextlib
import functools
import secrets

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt


def generate_swarm_key() -> str:
    return "p2pavg-swarm-1-" + secrets.token_hex(32)


def stretch_swarm_key(key: str | bytes) -> bytes:
    """What editors and shells add is no part of a key: white space around it, a byte order mark, CR before LF."""
    if not isinstance(key, str | bytes):
        raise TypeError(f"swarm_key must be the key itself, as str or bytes, not {type(key).__name__}")
    secret = key.encode(errors="surrogateescape") if isinstance(key, str) else key
    if secret.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Windows PowerShell's `>` writes UTF-16
        with contextlib.suppress(UnicodeDecodeError):
            secret = secret.decode("utf-16").encode()
    secret = secret.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").strip()
    if not secret:
        raise ValueError("the swarm key is empty; make one with `p2pavg keygen`")
    return _scrypt(secret)


@functools.lru_cache(maxsize=8)
def _scrypt(secret: bytes) -> bytes:
    # Peers share nothing but the key, so the salt has to be fixed.
    return Scrypt(salt=b"p2pavg swarm key 1", length=32, n=2**15, r=8, p=1).derive(secret)
