"""How far each optimizer has got. Members tell their coordinator, which tells all, so clients hear of each other.

A change in the count of samples alone waits for `PACE_SECONDS`. Any other change goes at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import trio
from msgspec.structs import replace

from p2pavg.matchmaking.messages import Board, Member, Progress
from p2pavg.matchmaking.peer import Peer
from p2pavg.matchmaking.roster import Roster

PACE_SECONDS = 0.05
PACE_PER_MEMBER = 0.005  # a board costs the coordinator n * n entries
View = tuple[tuple[Member, Progress], ...]


def _gist(progress: Progress) -> Progress:
    return replace(progress, samples=0)


class Bulletin:
    def __init__(self, roster: Roster, peer_timeout: float, poke: Callable[[], None]) -> None:
        self.own: Progress | None = None
        self.listener: Callable[[View], None] = lambda _: None  # hears of live members with this one's schema
        self._roster, self._peer_timeout, self._poke = roster, peer_timeout, poke
        self._board: dict[int, Progress] = {}
        self._view: View = ()
        self._next = -math.inf
        self._deferred = False

    def publish(self, progress: Progress) -> None:
        before, self.own = self.own, progress
        if not (self._deferred and before and _gist(before) == _gist(progress)):
            self._poke()

    def advance(self, leader: Peer | None) -> float:
        """Return when to be called again, at the latest."""
        own, self._deferred = self._roster.own, False
        own.progress = self.own
        if leader is own:
            self._lead()
        elif leader is None:
            self._board = {own.member.mailbox: self.own} if self.own else {}
        elif self.own:
            sent = leader.posted(Progress)
            if self._is_due({0: sent} if isinstance(sent, Progress) else {}, {0: self.own}):
                leader.post(self.own)
            self._board = leader.board.entries if leader.board else {}
        self._tell_listener()
        return self._next if self._deferred else math.inf

    def _lead(self) -> None:
        live = [peer for peer in self._roster.peers if peer.progress and not peer.loss(self._peer_timeout)]
        board = {peer.member.mailbox: peer.progress for peer in live if peer.progress}
        if self._is_due(self._board, board):
            self._board = board
        for peer in live:
            if peer is not self._roster.own:
                peer.post(Board(self._board))

    def _is_due(self, old: dict[int, Progress], new: dict[int, Progress]) -> bool:
        if old == new:
            return False
        now = trio.current_time()
        if now < self._next and old.keys() == new.keys() and all(_gist(old[key]) == _gist(new[key]) for key in new):
            self._deferred = True
            return False
        self._next = now + PACE_SECONDS + PACE_PER_MEMBER * len(self._roster.entries)
        return True

    def _tell_listener(self) -> None:
        entries, schema = self._roster.entries, self.own and self.own.schema
        view = tuple(
            (entries[m].member, each) for m, each in self._board.items() if m in entries and each.schema == schema
        )
        if view != self._view:
            self._view = view
            self.listener(view)
