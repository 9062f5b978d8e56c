"""Sets of tensors' indices, as they travel: a bit for each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable


def _to_bytes(bits: int) -> bytes:
    return bits.to_bytes(-(-bits.bit_length() // 8), "little")


def of(indices: Iterable[int]) -> bytes:
    return _to_bytes(sum(1 << index for index in set(indices)))


def has(mask: bytes, index: int) -> bool:
    return index // 8 < len(mask) and bool(mask[index // 8] >> index % 8 & 1)


def count(mask: bytes) -> int:
    return int.from_bytes(mask, "little").bit_count()


def indices(mask: bytes) -> list[int]:
    return [8 * place + bit for place, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1]


def common(masks: Iterable[bytes]) -> bytes:
    bits = [int.from_bytes(each, "little") for each in masks]
    return _to_bytes(functools.reduce(operator.and_, bits)) if bits else b""
