"""The board: the members that a coordinator has heard from, and what they say of themselves. Pure.

1. It comes in numbered *editions*. A member is sent only how the newest differs from the last that it was sent, so
   one that has skipped some gets them all in one. On a new connection it gets the whole.
2. Nobody is sent another's gauge. A member gets the sum of the others' for its own key, and for the leading keys.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.messages import MAX_GAUGE, MAX_KEYS, MAX_MEMBERS, Changes, Entry, Gauge, Member, Presence

V = TypeVar("V")

_NOTHING = Gauge()


class Edition(NamedTuple):
    """By mailbox. It never changes."""

    number: int = 0
    members: Mapping[int, Member] = {}
    entries: Mapping[int, Entry] = {}  # of those that are live, and have a presence

    def since(self, old: Edition) -> Changes:
        return Changes(_difference(old.members, self.members), _difference(old.entries, self.entries))

    def changed(self, number: int, changes: Changes) -> Edition:
        """Raises ProtocolError."""
        return Edition(number, _patched(self.members, changes.members), _patched(self.entries, changes.entries))


BLANK = Edition()


def _difference(old: Mapping[int, V], new: Mapping[int, V]) -> dict[int, V | None]:
    gone: dict[int, V | None] = {mailbox: None for mailbox in old if mailbox not in new}
    return gone | {mailbox: each for mailbox, each in new.items() if old.get(mailbox) != each}


def _patched(old: Mapping[int, V], changes: Mapping[int, V | None]) -> Mapping[int, V]:
    if not changes:
        return old
    new = {mailbox: each for mailbox, each in {**old, **changes}.items() if each is not None}
    if len(new) > MAX_MEMBERS:
        raise ProtocolError(f"its board lists over {MAX_MEMBERS} members")
    return new


class _Sum:
    def __init__(self) -> None:
        self._total = 0
        self._highest: list[int] = []  # two, so that either can be left out

    def add(self, gauge: Gauge) -> None:
        self._total += gauge.total
        if gauge.highest is not None:
            self._highest = sorted([*self._highest, gauge.highest], reverse=True)[:2]

    def without(self, gauge: Gauge) -> Gauge:
        highest = self._highest[1:] if self._highest[:1] == [gauge.highest] else self._highest
        return Gauge(highest[0] if highest else None, min(self._total - gauge.total, MAX_GAUGE))


class Sums:
    """Of the gauges of the members that have one schema and one key."""

    def __init__(self, presences: Mapping[int, Presence]) -> None:
        self.presences = presences
        self._by_schema: dict[bytes, dict[bytes, _Sum]] = {}  # the leading key first
        for each in sorted(presences.values(), key=lambda each: each.rank, reverse=True):
            if each.key is not None:
                self._by_schema.setdefault(each.schema, {}).setdefault(each.key, _Sum()).add(each.gauge)

    def of_others(self, mailbox: int) -> dict[bytes, Gauge]:
        if (own := self.presences.get(mailbox)) is None:
            return {}
        sums = self._by_schema.get(own.schema, {})
        gauges = {key: each.without(_NOTHING) for key, each in itertools.islice(sums.items(), MAX_KEYS - 1)}
        if own.key is not None:
            gauges[own.key] = sums[own.key].without(own.gauge)
        return gauges
