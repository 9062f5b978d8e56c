"""Which key a peer has. Without one it stays on loopback.

1. Its key comes from `swarm_key` or its variable, and from the ends of its initial peers' addresses. All must be of one
   swarm. The swarm key then goes before an invitation, and a later expiry before an earlier.
2. With none of those, it has the one that it once made, which is kept beside its identity's file. That must not be
   another than a given one, or a key that was replaced would come back whenever the new one was left out.
3. With none still, it makes one if it starts a swarm that reaches beyond loopback, and is refused if it joins one.
"""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import NO_KEY, Key
from p2pavg.net.access.text import find_slip, generate_swarm_key, is_generated, read_key, read_secret
from p2pavg.net.address import Address, KeyedAddress
from p2pavg.net.files import MAX_KEY_FILE, create_secret_file, expand

logger = logging.getLogger(__name__)

KEPT_SUFFIX = ".swarm-key"


class Access(NamedTuple):
    key: Key = NO_KEY
    can_invite: bool = False  # a guest could guess any key that p2pavg hasn't generated
    passed_on: str = ""  # the text, where it goes with addresses, and the user doesn't handle it apart
    is_made: bool = False

    def attach_to(self, address: Address) -> Address:
        if not self.passed_on:
            return address
        return KeyedAddress(address.kind, address.host, address.port, address.peer_id, self.passed_on, self.is_made)

    def __repr__(self) -> str:
        return repr(self.key)


def read_given(swarm_key: str | bytes | None, in_addresses: Sequence[str]) -> Access:
    """By default `swarm_key` is P2PAVG_SWARM_KEY. Raises ValueError and TypeError."""
    what = "the swarm key that was given"
    if swarm_key is None:
        what, swarm_key = "P2PAVG_SWARM_KEY", os.environ.get("P2PAVG_SWARM_KEY") or None  # empty is unset
    given = [_of(each)._replace(passed_on=each) for each in in_addresses]
    if not all(each.key.is_of_swarm(given[0].key) for each in given):
        raise ValueError("the initial peers' addresses end in keys of different swarms")
    if swarm_key is not None:
        _check_for_slips(swarm_key, what)
        given.insert(0, _of(swarm_key))
        if not given[0].key.is_of_swarm(given[-1].key):
            raise ValueError(f"{what} is of another swarm than the key in the initial peer's address. Leave one out")
    best = max(given, key=lambda each: each.key.grant.expires if each.key.grant else math.inf, default=Access())
    if why := Gate(best.key, time.time).lockout:
        raise ValueError(why)
    return best


def check_in_address(key: str) -> None:
    """Before the addresses are read, since an error about those might show the rest of a key that was broken in two."""
    if key.startswith("p2pavg-"[: len(key)]) and not (key and (is_generated(read_secret(key)) or read_key(key).grant)):
        raise ValueError("the key at the end of the address is cut short or altered. Copy the whole line again")


def _of(text: str | bytes) -> Access:
    return Access(read_key(text), is_generated(read_secret(text)))


def _made(secret: str) -> Access:
    return Access(read_key(secret), can_invite=True, passed_on=secret, is_made=True)


def _check_for_slips(swarm_key: str | bytes, what: str) -> None:
    if isinstance(swarm_key, str) and os.path.isfile(swarm_key):  # noqa: PTH113 - pathlib's raises for a long key
        raise ValueError(f"{what} is the name of a file, which anybody could guess. Give that file's contents")
    if slip := find_slip(read_secret(swarm_key)):
        logger.warning(
            "The swarm key %s. All of the text is used as the secret, so only peers with that very text can join. "
            "If that isn't meant, give every peer the key alone, in its file or variable",
            slip,
        )


def kept_file(identity_path: str | os.PathLike[str] | None) -> Path | None:
    return None if identity_path is None else Path(f"{expand(identity_path)}{KEPT_SUFFIX}")


def read_kept(file: Path | None) -> Access:
    """Raises ValueError."""
    if file is None or not os.path.lexists(file):
        return Access()
    try:
        with file.open("rb") as stream:
            secret = read_secret(stream.read(MAX_KEY_FILE))
        if not is_generated(secret):
            raise ValueError("it holds no generated swarm key")
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"can't use {file}: {why}. Restore it, or move it away to start a new swarm") from None
    return _made(secret)


def given_or_kept(given: Access, file: Path | None) -> Access:
    """Raises ValueError."""
    kept = read_kept(file)
    if given.key.psk and kept.key.psk and not given.key.is_of_swarm(kept.key):
        raise ValueError(f"this peer once made another swarm key, which is in {file}. To use the new one, delete that")
    return given if given.key.psk else kept


def make(file: Path | None) -> Access:
    """Raises ValueError."""
    secret = generate_swarm_key()
    if file is None:
        return _made(secret)
    try:
        create_secret_file(file, f"{secret}\n".encode())
    except OSError as error:
        raise ValueError(
            f"can't keep a new swarm key in {file}: {error.strerror}. Make one with `p2pavg keygen`, and set "
            "P2PAVG_SWARM_KEY"
        ) from None
    return read_kept(file)


def refuse_beyond_loopback(addresses: Sequence[Address]) -> None:
    """For a peer that joins, and has no key."""
    if remote := next((each for each in addresses if not each.is_loopback), None):
        raise ValueError(
            f"this peer has no key, so it stays on loopback, and can't use {remote}. Give it the whole address that "
            "the swarm's first peer printed, which ends in /key/..., or an invitation, or set P2PAVG_SWARM_KEY. For a "
            "swarm that has no key yet, make one with `p2pavg keygen`, and set it on every peer"
        )
