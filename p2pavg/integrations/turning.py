"""Another order of any sequence of indices, examples or batches, which leaves none of them out.

A *turn* leaves the first items in place, and begins the rest at a later point. What it has passed over comes last. Of a
stream that is too long to hold, it then takes every n-th step's items, as a DDP rank does, and reads the stream again
for the others.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Reader = Callable[[], Iterator[Any]]
MIN_STEPS = 8  # with fewer to choose from, a turn may begin within a step
UNKNOWN_BYTES = 2**18  # such as an image's


class Turn(NamedTuple):
    after: int  # items
    share: float  # of the rest, to pass over
    steps: int = 0  # to pass over besides


class Window(NamedTuple):
    """How far a turn may read ahead."""

    items: float = math.inf
    size: float = math.inf  # in bytes


def share_of(slot: int) -> float:
    """0, 1/2, 1/4, 3/4, 1/8 and so on, which are far apart however many slots are in use."""
    return int(f"{slot:b}"[::-1], 2) / (1 << slot.bit_length())


def _size(item: object) -> int:
    """Roughly."""
    if isinstance(size := getattr(item, "nbytes", None), int):
        return size
    if isinstance(item, Mapping):
        return sum(map(_size, item.values()))
    if isinstance(item, list | tuple):
        return 32 * len(item) if item and isinstance(item[0], int | float) else sum(map(_size, item))
    if isinstance(item, str | bytes):
        return len(item)
    return 32 if isinstance(item, int | float | None) else UNKNOWN_BYTES


def _read_ahead(items: Iterator[Any], window: Window) -> tuple[collections.deque[Any], bool]:
    """Also return whether that is all of them."""
    ahead, size = collections.deque[Any](), 0
    for item in items:
        ahead.append(item)
        size += _size(item) if window.size < math.inf else 0
        if len(ahead) > window.items or (size > window.size and len(ahead) >= MIN_STEPS):
            return ahead, False
    return ahead, True


def _drain(items: collections.deque[Any]) -> Iterator[Any]:
    while items:
        yield items.popleft()


def turned(read: Reader, turn: Turn, per_step: int, window: Window, *, may_reread: bool) -> Iterator[Any]:
    """`read` starts the sequence anew. A step's items stay together, since a sampler may have grouped them."""
    yield from itertools.islice(items := read(), turn.after)
    ahead, is_all = _read_ahead(items, window)
    unit = per_step if len(ahead) >= MIN_STEPS * per_step else 1
    units = max(math.ceil(len(ahead) / unit), 1)
    passed = (math.ceil(turn.share * units) + turn.steps * per_step // unit) % units * unit
    held = [ahead.popleft() for _ in range(passed)]
    items = itertools.chain(_drain(ahead), () if is_all else items)
    numerator, stride = turn.share.as_integer_ratio() if may_reread and not is_all else (0, 1)
    first = int(share_of(numerator) * stride)  # the slot that has this share
    for sweep in range(stride):
        rest = itertools.islice(read(), turn.after + passed, None) if sweep else items
        yield from (item for index, item in enumerate(rest, passed) if (index // per_step - first) % stride == sweep)
    yield from held
