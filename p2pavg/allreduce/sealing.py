"""Seals a round's frames on one lane, with AEGIS-128L, which many processors run over twice as fast as AES-GCM.

It seals all that follows `Opening`, or `Resume` if the owner sends one, and its tag of 32 bytes covers the header too.
For each use of the lane, both ends take a key for each direction from `Cipher.next_bulk_key`. The nonce counts that
use's frames from 1, in 16 big-endian bytes, and so also the waits of an owner that has yet to hear of the round.

1. No key and nonce meet twice. Taking a key moves the chain on, whatever then happens, and one counter has that key.
   Nothing that a peer or a coordinator says enters either. After a reset there is a new handshake.
2. The ends stay in step. A lane is kept only after a use that both ends have finished, and is otherwise closed.
3. A frame fits in one place. One that is replayed, reordered, reflected or follows a dropped one has the wrong key or
   nonce. Both ends know how many bytes are due, so they notice a missing end.
"""

from __future__ import annotations

from p2pavg import _native
from p2pavg.net.transport.channel import HEADER, Channel
from p2pavg.net.transport.frames import WAIT


class Sealer:
    """The keys of one use of a lane. Each end makes exactly one for each use, or the ends' keys fall out of step."""

    def __init__(self, lane: Channel) -> None:
        self._lane, self._keys = lane, lane.next_bulk_keys()
        self._sealed = 0  # frames

    async def send_wait(self) -> None:
        """For an owner that has no flow yet, while the contributor's is reading the lane."""
        frame = HEADER.pack(WAIT, 0)
        if self._keys:
            self._sealed += 1
            frame += _native.aegis128l(self._keys[0], self._sealed.to_bytes(16), frame, b"")
        await self._lane.write(frame)

    def make_wire(self) -> _native.Wire:
        """The wire seals all further frames. Raises ConnectionLostError."""
        stream, ahead = self._lane.stream, self._lane.take_read_ahead()
        descriptor = stream.descriptor()
        source = stream if descriptor is None else descriptor
        return _native.Wire(source, ahead, self._keys, self._sealed, stream.peer_pid or 0)
