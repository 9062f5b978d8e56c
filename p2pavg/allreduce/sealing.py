"""Seals a round's frames on one lane. docs/reference/transport.md has the argument for its keys and nonces."""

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
