"""Who counts towards a group, out of the live members of one group key and schema. Pure.

1. A member that aborts keep naming sits out. `screening.unfit` refuses its retry, and a new step of it counts only
   if the others need it.
2. After an abort the group is that round's members, while enough of them are left.
3. The *current* members are those that a group can't close without: of the newest round, or, where members have
   ranks, those with the key of the highest.
4. Where there are several groups, peers behind NAT that have failed to reach each other don't make one by themselves.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from p2pavg.errors import Reason
from p2pavg.matchmaking.messages import Join, Terms
from p2pavg.matchmaking.standing import Standing
from p2pavg.net.identity import PeerID

MAX_ABORTS = 2  # that name one peer, in one step


def merge_terms(joins: Iterable[Join]) -> Terms:
    """Where members disagree, the most patient one wins, and the smallest target."""
    given = [join.terms for join in joins]
    min_size = max(terms.min_size for terms in given)
    target = min((terms.target_size for terms in given if terms.target_size), default=None)
    return Terms(
        target and max(target, min_size),
        min_size,
        max(terms.min_time for terms in given),
        max(terms.straggler_timeout for terms in given),
        max((terms.expected for terms in given if terms.expected), default=None),
    )


def repeat_offenders(joins: Iterable[Join]) -> set[PeerID]:
    """The peers that `MAX_ABORTS` aborts of one step have named."""
    counts: Counter[PeerID] = Counter()
    for join in joins:
        if join.excluded:
            counts |= Counter(each.peer_id for each in join.excluded)
    return {peer_id for peer_id, count in counts.items() if count >= MAX_ABORTS}


def _joins(members: Iterable[Standing]) -> list[Join]:
    return [each.join for each in members if each.join]


def _is_open(standing: Standing) -> bool:
    return standing.member.serves and standing.member.contact.dialable


def _lack_routes(members: Sequence[Standing]) -> bool:
    """All who could own a share are behind NAT, and a lane to each has lately failed."""
    failed = {mailbox for join in _joins(members) for mailbox, _ in join.unreachable}
    return all(each.member.mailbox in failed and not _is_open(each) for each in members if each.member.serves)


class Candidates:
    """At least one of `live` has a join."""

    def __init__(self, live: Sequence[Standing], *, has_bits: bool) -> None:
        self.live, self.has_bits = live, has_bits
        self.joined = sorted((each for each in live if each.join), key=lambda each: each.join.since if each.join else 0)
        self.terms = merge_terms(_joins(self.joined))
        self.single = not has_bits and len(live) <= (self.terms.target_size or math.inf)  # one sequence of rounds
        offenders = repeat_offenders(_joins(self.joined))
        sound = [each for each in self.joined if each.member.contact.peer_id not in offenders]
        if offenders and not self.shortfall(sound):
            self.joined = sound
        self.joins = _joins(self.joined)
        self.ready = [each for each in self.joined if each.triggered]
        # Two members that had no lane between them are both fine, and are wanted back.
        self.dropped = {e.peer_id for join in self.joins for e in join.excluded if e.reason is not Reason.UNREACHABLE}
        self.dropped |= offenders
        counted = [each for each in live if each in self.joined or each.member.contact.peer_id not in self.dropped]
        self.comeback = {mailbox for join in self.joins for mailbox in join.comeback}
        if self.shortfall([each for each in counted if each.member.mailbox in self.comeback]):
            self.comeback = set()  # too few are left of that round, so this is a search like any other
        self.newest = max((each.applied for each in live if each.applied), key=lambda m: m.recency, default=None)
        self.first_round = self.newest is None and not self.comeback and self.terms.expected is not None
        self.ranked = any(each.presence for each in self.joined)
        heard = [each.presence for each in counted if each.presence and not each.silent]
        self.key = max(heard, key=lambda each: each.rank).key if heard else None
        # If all of them have just failed, the others go on without them.
        self.current = [each for each in counted if self._is_current(each)] or counted

    def _is_current(self, standing: Standing) -> bool:
        if self.ranked:
            return standing.presence is not None and standing.presence.key == self.key
        return not self.single or standing.applied == self.newest

    def was_in_newest(self, standing: Standing) -> bool:
        return self.single and self.newest is not None and standing.member.mailbox in self.newest.nonces

    def shortfall(self, members: Sequence[Standing]) -> str | None:
        if len(members) < self.terms.min_size:
            return f"{len(members)} of the {self.terms.min_size} peers that a group needs"
        if len(members) > 1 and not any(each.member.serves for each in members):
            return "a group needs one peer that all can reach and that isn't in client mode, and has none"
        if not self.single and len(members) > 1 and _lack_routes(members) and any(map(_is_open, self.live)):
            return "these peers can't be dialled and have found no route to each other, so they await one that can"
        return None

    def absent(self, present: Sequence[Standing]) -> list[Standing]:
        mailboxes = {each.member.mailbox for each in present}
        return [each for each in self.live if each.member.mailbox not in mailboxes]
