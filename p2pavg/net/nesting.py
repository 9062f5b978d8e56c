"""Keeps a deeply nested message from overflowing the C stack.

msgspec recurses, and on Python 3.11 nothing but the recursion limit stops it. Programs that have raised that limit far
pay for a scan of each long message.
"""

from __future__ import annotations

import sys

from p2pavg.errors import ProtocolError

SAFE_DEPTH = 5000
# By msgpack's first byte: how many bytes follow it; or the size of a length field, and what that length leaves out.
_FIXED = {0xCA: 4, 0xCB: 8} | {0xCC + n: 1 << n % 4 for n in range(8)} | {0xD4 + n: 1 + (1 << n) for n in range(5)}
_SIZED = {first + n: (1 << n, extra) for first, extra in ((0xC4, 0), (0xC7, 1), (0xD9, 0)) for n in range(3)}
# The size of a count field, and the items that each count stands for.
_CONTAINERS = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}


def is_unguarded() -> bool:
    return sys.version_info < (3, 12) and sys.getrecursionlimit() > SAFE_DEPTH


def check_depth(data: memoryview, limit: int = SAFE_DEPTH) -> None:
    """Anything else that is wrong with the message is left to the decoder."""
    owed, position = [1], 0  # the items that each open container still lacks
    while owed and position < len(data):
        owed[-1] -= 1
        position, items = _skip(data, position)
        if items:
            owed.append(items)
            if len(owed) - 1 > limit:
                raise ProtocolError(f"malformed message: nested more than {limit} deep")
        while owed and not owed[-1]:
            owed.pop()


def _skip(data: memoryview, position: int) -> tuple[int, int]:
    """Step over a plain item or a container's head. Return the next position, and the container's item count."""
    first, position = data[position], position + 1
    if 0x80 <= first < 0xA0:
        return position, (first & 15) * (2 if first < 0x90 else 1)
    if 0xA0 <= first < 0xC0:
        return position + (first & 31), 0
    if first in _CONTAINERS:
        size, items = _CONTAINERS[first]
        return position + size, items * int.from_bytes(data[position : position + size])
    if first in _SIZED:
        size, extra = _SIZED[first]
        return position + size + extra + int.from_bytes(data[position : position + size]), 0
    return position + _FIXED.get(first, 0), 0
