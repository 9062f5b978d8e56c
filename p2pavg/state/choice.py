"""Who donates. Pure functions.

A caller says only which state it needs, by naming its holders: all of an averager's members, or the trainers on a
lineage. Each holder is then asked for an `Offer`, since what was last heard of it could be stale.

1. A holder that offers nothing is no donor. Nor is one that has failed `MAX_FAILURES` times in this download.
2. Of the rest, only those with the highest priority are. Where there are no priorities, a silent holder has nothing
   better, so it is awaited only for a moment after another has offered.
3. The one that has failed least goes first, then the nearest, and then the least busy. Chance decides among equals.
4. The next ones help, unless they are further away, up to `MAX_DONORS` in all.
5. Joiners that choose at the same moment see the same loads. So the first donor turns a joiner away if it has become
   busier than the second, unless that download has had failures.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from random import Random
from typing import NamedTuple

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact
from p2pavg.state.messages import Offer

MAX_DONORS = 3
MAX_FAILURES = 8  # a reset before a whole frame counts once, and any other fault counts in full


class Distance(IntEnum):
    OWN = 0  # a reader shares its node with a trainer
    DIRECT = 1
    RELAYED = 2


class Candidate(NamedTuple):
    contact: Contact
    offer: Offer
    distance: Distance


class Choice(NamedTuple):
    first: Candidate  # whose snapshot is the one to download, unless the helpers agree on another
    helpers: list[Candidate]
    max_load: int | None  # above which `first` declines


def is_given_up(holder: Contact, failures: Counter[PeerID]) -> bool:
    return failures[holder.peer_id] >= MAX_FAILURES


def wait_after(offer: Offer, moment: float, *, by_priority: bool) -> float:
    """For how long the holders that haven't answered are awaited, now that one has."""
    return math.inf if by_priority or offer.priority is None else moment


def choose(candidates: Iterable[Candidate], failures: Counter[PeerID], rng: Random) -> Choice | None:
    willing = [each for each in candidates if not is_given_up(each.contact, failures)]
    best = max((each.offer.priority for each in willing if each.offer.priority is not None), default=None)
    if best is None:
        return None
    equals = sorted((each for each in willing if each.offer.priority == best), key=lambda each: each.contact.peer_id)
    rng.shuffle(equals)
    first, *rest = sorted(equals, key=lambda each: (failures[each.contact.peer_id], each.distance, each.offer.load))
    helpers = [each for each in rest if each.distance <= first.distance][: MAX_DONORS - 1]
    return Choice(first, helpers, helpers[0].offer.load if helpers and not failures else None)
