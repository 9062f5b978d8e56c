"""Whose samples a run has counted: by name, for credit, and by slot, for going on with each slot's data. A pure value.

It is part of the shared state, so all peers of a lineage have the same, and it comes with a download. A slot also
counts the samples of an update that got no weight, since its trainer has read on past them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, TypeVar

import msgspec

from p2pavg.net.wire import Count, Message, Name
from p2pavg.run.lineage import MAX_COUNT

K = TypeVar("K", str, int)

MAX_NAMES = MAX_SLOTS = 4096
OTHERS = "(others)"  # the names that come once there are too many
Slot = Annotated[int, msgspec.Meta(ge=0, lt=MAX_SLOTS)]


def _totals(pairs: Iterable[tuple[K, int]]) -> tuple[tuple[K, int], ...]:
    totals: dict[K, int] = {}
    for key, samples in pairs:
        totals[key] = min(totals.get(key, 0) + samples, MAX_COUNT)
    return tuple(sorted(each for each in totals.items() if each[1]))


class Ledger(Message, frozen=True):
    names: Annotated[tuple[tuple[Name, Count], ...], msgspec.Meta(max_length=MAX_NAMES + 1)] = ()
    slots: Annotated[tuple[tuple[Slot, Count], ...], msgspec.Meta(max_length=MAX_SLOTS)] = ()

    @classmethod
    def of(cls, names: Iterable[tuple[str, int]], slots: Iterable[tuple[int, int]] = ()) -> Ledger:
        return cls(_totals(names), _totals(slots))

    def __add__(self, later: Ledger) -> Ledger:
        known, names = {name for name, _ in self.names} - {OTHERS}, list(self.names)
        for name, samples in later.names:
            if len(known) < MAX_NAMES:
                known.add(name)
            names.append((name if name in known else OTHERS, samples))
        return Ledger(_totals(names), _totals((*self.slots, *later.slots)))

    def samples_of(self, slot: int) -> int:
        return dict(self.slots).get(slot, 0)
