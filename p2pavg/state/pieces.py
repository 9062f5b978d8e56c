"""Which bytes of a snapshot are still missing. Each is asked of one donor at a time, and comes back if it fails."""

from __future__ import annotations

import bisect

FIRST_PIECE = 128 << 10
SMALLEST_PIECE = 16 << 10
LARGEST_PIECE = 32 << 20
PIECE_SECONDS = 2.0  # from asking for a piece to its last byte, which is how long a slow donor can delay the end


class Missing:
    def __init__(self, size: int) -> None:
        self.size, self.arrived = size, 0
        self._unclaimed = [(0, size)] if size else []

    @property
    def complete(self) -> bool:
        return self.arrived == self.size

    def claim(self, limit: int) -> range | None:
        """The first unclaimed bytes, up to `limit` of them. The caller must `receive` or `release` each."""
        if not self._unclaimed:
            return None
        start, stop = self._unclaimed.pop(0)
        if start + limit < stop:
            self._unclaimed.insert(0, (start + limit, stop))
        return range(start, min(start + limit, stop))

    def receive(self, count: int) -> None:
        self.arrived += count

    def release(self, piece: range) -> None:
        if piece:
            bisect.insort(self._unclaimed, (piece.start, piece.stop))


def next_piece_bytes(piece_bytes: int, seconds: float) -> int:
    """How much to ask of a donor whose last piece took `seconds`."""
    if seconds < PIECE_SECONDS / 2:
        return min(2 * piece_bytes, LARGEST_PIECE)
    return max(piece_bytes // 2, SMALLEST_PIECE) if seconds > PIECE_SECONDS else piece_bytes
