"""Swarm keys and invitations as people keep and paste them. No message here shows any part of one.

A swarm key is any secret. A text that has one generated key, or one invitation, stands for that, whatever is around it.

An invitation of version 1 is its prefix, and then in URL-safe Base64 without padding: `_FIELDS`, and the name as UTF-8.
The owners' signature covers all of it, so it needs no checksum.
"""

from __future__ import annotations

import base64
import functools
import re
import secrets
import struct

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from p2pavg.net.access.key import LATEST_EXPIRY, Grant, Key
from p2pavg.net.files import plain_text

MAX_GUEST_NAME = 48
_SWARM, _INVITATION = "p2pavg-swarm-1-", "p2pavg-invite-1-"
_GENERATED = re.compile(rf"{_SWARM}[0-9a-f]{{64}}(?![0-9A-Za-z])")
_STUB = re.compile(rf"{_SWARM}[0-9a-f]{{0,31}}\.*")  # or the manual's example, with its dots
_INVITED = re.compile(r"p2pavg-invite-[\w-]*", re.ASCII)
# The name's length, the expiry, the pre-shared key, the owners' public key, the guest's private key, the signature
_FIELDS = struct.Struct(">BQ32s32s32s64s")
_GUEST_NAME = re.compile(rf"\w([\w.@ -]{{0,{MAX_GUEST_NAME - 2}}}\w)?")
_TEMPLATE = re.compile(r"""^ *(# .*|#|(export +)?P2PAVG_SWARM_KEY *[=:] *["']*) *$""", re.MULTILINE)
_ASK_AGAIN = "Copy the whole line again, in one piece, or ask the swarm's owner for a new one"
# What is surely no part of a secret, the likeliest first.
_SLIPS = (
    (re.compile(r"P2PAVG_SWARM_KEY\s*[=:]"), "holds the variable's name, as a line of an env file does"),
    (re.compile(r"\A#\s|\A#.*\n|\n\s*#"), "has a comment line"),
    (re.compile(_SWARM), "starts like a generated key, but is cut short or damaged"),
)


def generate_swarm_key() -> str:
    return _SWARM + secrets.token_hex(32)


def read_secret(given: str | bytes) -> str:
    """Without what editors and shells add. Raises ValueError and TypeError."""
    if not isinstance(given, str | bytes):
        raise TypeError(f"swarm_key must be the key itself, as str or bytes, not {type(given).__name__}")
    text = plain_text(given.encode(errors="surrogateescape") if isinstance(given, str) else given).strip()
    if not text:
        raise ValueError("the swarm key is empty; make one with `p2pavg keygen`")
    rest = _TEMPLATE.sub("", text).strip()
    uncommented = _find_keys(rest)
    found = uncommented or _find_keys(text)
    if len(found) > 1:
        raise ValueError(f"the swarm key's text has {len(found)} different keys or invitations; leave only one in it")
    if found and rest and not uncommented:
        raise ValueError("the swarm key's text has a key in a comment, and other text beside it; leave only one in it")
    if not found and not rest:  # which anybody could guess
        raise ValueError("the swarm key's text has only comments or the variable's name; add one from `p2pavg keygen`")
    if _STUB.fullmatch(rest):
        raise ValueError("the swarm key is cut short, and could be guessed. Copy the whole line again")
    return found.pop() if found else text


def _find_keys(text: str) -> set[str]:
    return {*_GENERATED.findall(text), *_INVITED.findall(text)}


def read_key(given: str | bytes) -> Key:
    """Raises ValueError and TypeError."""
    secret = read_secret(given)
    return _read_invitation(secret) if _INVITED.fullmatch(secret) else Key.of_owner(stretch(secret))


def is_generated(secret: str) -> bool:
    return _GENERATED.fullmatch(secret) is not None


def find_slip(secret: str) -> str | None:
    """Why this is probably not the key that was meant."""
    return None if is_generated(secret) else next((words for each, words in _SLIPS if each.search(secret)), None)


@functools.lru_cache(maxsize=8)
def stretch(secret: str) -> bytes:
    # Peers share nothing but the key, so the salt has to be fixed.
    return Scrypt(salt=b"p2pavg swarm key 1", length=32, n=2**15, r=8, p=1).derive(secret.encode())


def check_guest_name(name: str) -> str:
    if not _GUEST_NAME.fullmatch(name) or "p2pavg-" in name:
        raise ValueError(
            f"a guest's name has 1 to {MAX_GUEST_NAME} letters and digits, with spaces or any of . _ - @ between them"
        )
    return name


def write_invitation(key: Key) -> str:
    if (grant := key.grant) is None:
        raise ValueError("an owner's key is no invitation")
    name = grant.name.encode()
    fields = _FIELDS.pack(len(name), grant.expires, key.psk, key.owners, key.seed, grant.signature)
    return _INVITATION + base64.urlsafe_b64encode(fields + name).decode().rstrip("=")


def _read_invitation(text: str) -> Key:
    if not (text.startswith(_INVITATION) or _INVITATION.startswith(text)):
        raise ValueError("the invitation has been altered, or is from a later p2pavg than this one")
    body = text[len(_INVITATION) :]
    data = base64.urlsafe_b64decode(body[: len(body) - (len(body) % 4 == 1)] + "==")
    if len(data) < _FIELDS.size + (data[0] if data else 0):
        raise ValueError(f"the invitation is cut short, after {len(text)} characters. {_ASK_AGAIN}")
    _, expires, psk, owners, seed, signature = _FIELDS.unpack_from(data)
    grant = Grant(data[_FIELDS.size :][:255].decode(errors="replace"), expires, Key(psk, seed).public, signature)
    key = Key(psk, seed, owners, grant)
    if expires > LATEST_EXPIRY or not key.has_granted(grant) or write_invitation(key) != text:
        raise ValueError(f"the invitation has been altered: its signature doesn't fit. {_ASK_AGAIN}")
    return key
