"""Chooses how a round's frames on one lane are sealed. docs/transport.md has the argument for its keys and nonces."""

from __future__ import annotations

import nacl.bindings  # noqa: F401 - it starts libsodium, which then picks the processor's AES instructions
from nacl._sodium import ffi, lib

from p2pavg import _native
from p2pavg.net.transport.channel import Channel

# The flow's thread calls these itself, so that it needs no GIL.
ENCRYPT, DECRYPT = (
    int(ffi.cast("uintptr_t", ffi.addressof(lib, f"crypto_aead_aegis128l_{name}"))) for name in ("encrypt", "decrypt")
)


def make_wire(lane: Channel) -> _native.Wire:
    """Both ends call this once for each use of the lane in a round. Raises ConnectionLostError."""
    keys = lane.next_bulk_keys()
    descriptor = lane.stream.descriptor()
    return _native.Wire(
        lane.stream if descriptor is None else descriptor,
        lane.take_read_ahead(),
        lane if lane.is_sealed else None,
        keys and (ENCRYPT, DECRYPT, *keys),
        lane.stream.peer_pid or 0,
    )
