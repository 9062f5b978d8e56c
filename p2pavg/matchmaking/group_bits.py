"""Group keys that change each round, so that small groups reach the global mean (Moshpit SGD)."""

from __future__ import annotations

from p2pavg.matchmaking.messages import MAX_GROUP_BITS


def check_bits(bits: str) -> str:
    if not isinstance(bits, str) or bits.strip("01") or len(bits) > MAX_GROUP_BITS:
        raise ValueError(f"group bits must be a string of at most {MAX_GROUP_BITS} zeros and ones, not {bits!r}")
    return bits


def next_bits(bits: str, index: int, group_size: int) -> str:
    """Shift a member's index into its key. Members of one group have different indices, so they part."""
    width = max(1, (group_size - 1).bit_length())
    return (bits + format(index, f"0{width}b"))[-len(bits) :] if bits else ""
