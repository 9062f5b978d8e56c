"""Each member's presence. Members tell their coordinator, which tells all, so that clients hear of each other.

A change in a gauge alone waits for `PACE_SECONDS`. Any other change goes at once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import trio
from msgspec.structs import replace

from p2pavg.matchmaking.messages import Board, Member, Presence
from p2pavg.matchmaking.peer import Peer
from p2pavg.matchmaking.roster import Roster

PACE_SECONDS = 0.05
PACE_PER_MEMBER = 0.005  # a board costs the coordinator n * n entries


class Slots:
    """A small number for each member that wants one: the least that no other live member has.

    This is the coordinator's part. A member learns its slot from the board, and from then on states it itself. Of two
    that got the same while they were apart, the junior moves. A slot only rises, so a late board can't move it back.
    """

    def __init__(self) -> None:
        self._given: dict[int, int] = {}  # by mailbox

    def fill_in(self, members: Mapping[int, Presence], *, heard_all: bool) -> dict[int, Presence]:
        """`members` are by mailbox, the most senior first, and include those that are only silent."""
        self._given = {mailbox: slot for mailbox, slot in self._given.items() if mailbox in members}
        self._given |= {mailbox: each.slot for mailbox, each in members.items() if each.slot is not None}
        seniors: set[tuple[bytes, int | None]] = set()
        for mailbox, each in members.items():
            slot = self._given.get(mailbox)
            if heard_all and (each.wants_slot if slot is None else (each.schema, slot) in seniors):
                taken = {slot for other, slot in self._given.items() if members[other].schema == each.schema}
                self._given[mailbox] = next(free for free in itertools.count(slot or 0) if free not in taken)
            seniors.add((each.schema, self._given.get(mailbox)))
        return {
            mailbox: each if each.slot == self._given.get(mailbox) else replace(each, slot=self._given[mailbox])
            for mailbox, each in members.items()
        }


class View(NamedTuple):
    entries: tuple[tuple[Member, Presence], ...] = ()  # of the live members with this one's schema
    coordinator: Member | None = None
    complete: bool = False  # nobody who could be asked is still to answer
    outstaked: bool = False  # a live member with another schema has more at stake than this one


def _gist(presence: Presence) -> Presence:
    return replace(presence, gauge=b"")


class Bulletin:
    def __init__(self, roster: Roster, peer_timeout: float, poke: Callable[[], None]) -> None:
        self.listener: Callable[[View], None] = lambda _: None
        self._roster, self._peer_timeout, self._poke = roster, peer_timeout, poke
        self._own: Presence | None = None
        self._board: dict[int, Presence] = {}
        self._view, self._slots = View(), Slots()
        self._next = -math.inf
        self._deferred = False

    def publish(self, presence: Presence) -> None:
        before, self._own = self._own, presence
        if before != presence and not (self._deferred and before and _gist(before) == _gist(presence)):
            self._poke()

    def advance(self, followed: Peer | None, *, undecided: bool) -> float:
        """`undecided` is whether a better coordinator may yet answer. Return when to be called again, at the latest."""
        own, self._deferred = self._roster.own, False
        own.presence = self._own
        if followed is own:
            self._lead(heard_all=not undecided and not self._awaits_word(own))
        elif followed is None:
            alone = {own.member.mailbox: self._own} if self._own else {}
            self._board = self._slots.fill_in(alone, heard_all=not undecided)
        elif self._own:
            sent = followed.posted(Presence)
            if self._is_due({0: sent} if sent else {}, {0: self._own}):
                followed.post(self._own)
            self._board = followed.board.entries if followed.board else {}
        if self._own:
            self._tell_listener(self._own, followed, undecided)
        return self._next if self._deferred else math.inf

    def _lead(self, *, heard_all: bool) -> None:
        live = [peer for peer in self._roster.peers if peer.presence and not peer.loss(self._peer_timeout)]
        present = {
            peer.member.mailbox: peer.presence for peer in self._roster.peers if peer.presence and not peer.fault
        }
        present = self._slots.fill_in(present, heard_all=heard_all)
        board = {peer.member.mailbox: present[peer.member.mailbox] for peer in live}
        if self._is_due(self._board, board):
            self._board = board
        for peer in live:
            if peer is not self._roster.own:
                peer.post(Board(self._board))

    def _is_due(self, old: dict[int, Presence], new: dict[int, Presence]) -> bool:
        if old == new:
            return False
        now = trio.current_time()
        if now < self._next and old.keys() == new.keys() and all(_gist(old[key]) == _gist(new[key]) for key in new):
            self._deferred = True
            return False
        self._next = now + PACE_SECONDS + PACE_PER_MEMBER * len(self._roster.entries)
        return True

    def _tell_listener(self, own: Presence, followed: Peer | None, undecided: bool) -> None:
        roster = self._roster.entries
        entries = [
            (roster[m].member, each) for m, each in self._board.items() if m in roster and each.schema == own.schema
        ]
        complete = not undecided and self._roster.own.member.mailbox in self._board and not self._awaits_word(followed)
        outstaked = any(each.schema != own.schema and each.stake > own.stake for each in self._board.values())
        if (view := View(tuple(entries), followed.member if followed else None, complete, outstaked)) != self._view:
            self._view = view
            self.listener(view)

    def _awaits_word(self, followed: Peer | None) -> bool:
        """A member that has only just begun to coordinate hasn't heard from all who were there before it."""
        own = self._roster.own
        return followed is own and any(
            peer.presence is None and peer.schema in (None, own.schema) and not peer.loss(self._peer_timeout)
            for peer in self._roster.peers
        )
