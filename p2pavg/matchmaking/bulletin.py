"""Each member's presence. Members tell their coordinator, whose board tells all, so that clients hear of each other.

1. A change in a gauge alone waits for its turn, which comes less often the more members there are. So however many
   they are, the coordinator hears and sends at most one such message every `PACE_PER_MEMBER`.
2. Any other change goes at once. But with over `FEW_MEMBERS`, editions of the board keep to that rate too.
3. A peer whose connection is behind is sent no news, until it has caught up.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import trio
from msgspec.structs import replace

from p2pavg.matchmaking.board import BLANK, Edition, Sums
from p2pavg.matchmaking.messages import Board, Changes, Entry, Gauge, Member, Packed, Presence
from p2pavg.matchmaking.packing import pack, unpack
from p2pavg.matchmaking.peer import Peer
from p2pavg.matchmaking.roster import Roster

PACE_SECONDS, PACE_PER_MEMBER = 0.05, 0.005
FEW_MEMBERS = 8
SHORTEST_PACKED = 400  # bytes of changes: those of two members or more, who mostly say the same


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
    entries: tuple[tuple[Member, Entry], ...] = ()  # of the live members with this one's schema
    gauges: Mapping[bytes, Gauge] = {}  # of the others among them, by key
    complete: bool = False  # nobody who could be asked is still to answer
    outstaked: bool = False  # a live member with another schema has more at stake than this one


def _differs_in_gauge_alone(old: Presence | None, new: Presence) -> bool:
    return old is not None and replace(old, gauge=new.gauge) == new


class Bulletin:
    def __init__(self, roster: Roster, peer_timeout: float, poke: Callable[[], None]) -> None:
        self.listener: Callable[[View], None] = lambda _: None
        self._roster, self._peer_timeout, self._poke = roster, peer_timeout, poke
        self._own: Presence | None = None
        self._view, self._slots = View(), Slots()
        self._viewed: tuple[Mapping[int, Entry], int, int] = {}, -1, 0  # the entries, the roster's version, the stake
        self._edition, self._sums = BLANK, Sums({})  # of this member's own board
        self._gauges_at = self._edition_at = -math.inf  # their next turns
        self._until = math.inf  # when `advance` is called again in any case

    def publish(self, presence: Presence) -> None:
        before, self._own = self._own, presence
        if self._needs_advance(before, presence):
            self._poke()

    def on_presence(self, peer: Peer, presence: Presence) -> bool:
        """Return whether `advance` has to be called for it."""
        before, peer.last_presence = peer.last_presence, presence
        return self._needs_advance(before, presence)

    def _needs_advance(self, old: Presence | None, new: Presence) -> bool:
        return old != new and not (self._until < math.inf and _differs_in_gauge_alone(old, new))

    def on_board(self, peer: Peer, board: Board, now: float) -> bool:
        """Return whether it fits the last one. Raises ProtocolError."""
        if board.base not in (BLANK.number, peer.board.number):
            return False
        changes = unpack(board.changes, Changes)
        peer.board, peer.gauges = (peer.board if board.base else BLANK).changed(board.edition, changes), board.gauges
        for member in filter(None, changes.members.values()):
            self._roster.learn(member, now)
            peer.listed[member.mailbox] = member.revision
        if len(peer.listed) > 2 * len(self._roster.entries):
            peer.listed = {mailbox: each for mailbox, each in peer.listed.items() if mailbox in self._roster.entries}
        return True

    def advance(self, followed: Peer | None, readers: Sequence[Peer], *, undecided: bool) -> float:
        """Return when to be called again, at the latest.

        `readers` get this member's board. `undecided` is whether a better coordinator may yet answer.
        """
        own, now, self._until = self._roster.own, trio.current_time(), math.inf
        own.last_presence = self._own
        is_heard = not undecided and not (followed is own and self._awaits_word())
        if readers or self._own:
            present = self._roster.peers if followed is own else [] if followed else [own]
            self._edit(present, now, lists_members=bool(readers), heard_all=is_heard)
            self._show(readers, now)
        if self._own and followed and followed is not own:
            self._report(self._own, followed, now)
            self._tell_listener(self._own, followed.board.entries, followed.gauges, is_heard)
        elif self._own:
            self._tell_listener(self._own, self._edition.entries, self._sums.of_others(own.member.mailbox), is_heard)
        return self._until

    def _defer(self, until: float) -> None:
        self._until = min(self._until, until)

    def _next_turn(self, now: float) -> float:
        return now + PACE_SECONDS + PACE_PER_MEMBER * len(self._roster.entries)

    def _report(self, own: Presence, followed: Peer, now: float) -> None:
        if (sent := followed.posted(Presence)) == own:
            return
        if not _differs_in_gauge_alone(sent, own) or (now >= self._gauges_at and followed.has_room):
            self._gauges_at = self._next_turn(now)
            followed.post(own)
        else:
            self._defer(self._gauges_at if now < self._gauges_at else self._next_turn(now))

    def _edit(self, present: Sequence[Peer], now: float, *, lists_members: bool, heard_all: bool) -> None:
        if now < self._edition_at:
            self._defer(self._edition_at)
            return
        peers, old = self._roster.peers if lists_members else (), self._edition
        members = {peer.member.mailbox: peer.member for peer in peers if peer.schema and not peer.fault}
        live = self._find_live(present, heard_all=heard_all)
        entries = {mailbox: Entry(each.schema, each.stake, each.note, each.slot) for mailbox, each in live.items()}
        if (members, entries) != (old.members, old.entries):
            self._edition = Edition(old.number + 1, members, entries)
            self._edition_at = now + PACE_PER_MEMBER * (len(members) - FEW_MEMBERS)
        elif live == self._sums.presences:
            return
        elif now < self._gauges_at:
            self._defer(self._gauges_at)
            return
        self._sums, self._gauges_at = Sums(live), self._next_turn(now)

    def _find_live(self, peers: Sequence[Peer], *, heard_all: bool) -> dict[int, Presence]:
        own = self._roster.own  # which counts even while it stands aside
        present = {peer: peer.presence for peer in peers if peer.presence and (peer is own or not peer.fault)}
        if not present:
            return {}
        filled = self._slots.fill_in({peer.member.mailbox: each for peer, each in present.items()}, heard_all=heard_all)
        live = (peer.member.mailbox for peer in present if peer is own or not peer.loss(self._peer_timeout))
        return {mailbox: filled[mailbox] for mailbox in live}

    def _show(self, readers: Sequence[Peer], now: float) -> None:
        edition, changes = self._edition, dict[int, Changes | Packed]()  # by the edition that they apply to
        for peer in readers:
            (base, shown), gauges = peer.shown, self._sums.of_others(peer.member.mailbox)
            if (base is edition and shown == gauges) or peer.fault:
                continue
            if peer.has_room:
                if base.number not in changes:
                    changes[base.number] = pack(edition.since(base), SHORTEST_PACKED)
                peer.show(Board(base.number, edition.number, changes[base.number], gauges), edition)
            elif not peer.loss(self._peer_timeout):
                self._defer(self._next_turn(now))

    def _tell_listener(
        self, own: Presence, entries: Mapping[int, Entry], gauges: Mapping[bytes, Gauge], is_heard: bool
    ) -> None:
        roster, view = self._roster.entries, self._view
        if (viewed := (entries, self._roster.version, own.stake)) != self._viewed:
            self._viewed = viewed
            alike = (
                (roster[m].member, each) for m, each in entries.items() if m in roster and each.schema == own.schema
            )
            outstaked = any(each.schema != own.schema and each.stake > own.stake for each in entries.values())
            view = view._replace(entries=tuple(alike), outstaked=outstaked)
        view = view._replace(gauges=gauges, complete=is_heard and self._roster.own.member.mailbox in entries)
        if view != self._view:
            self._view = view
            self.listener(view)

    def _awaits_word(self) -> bool:
        """A member that has only just begun to coordinate hasn't heard from all who were there before it."""
        schema = self._roster.own.schema
        return any(
            peer.presence is None and peer.schema in (None, schema) and not peer.loss(self._peer_timeout)
            for peer in self._roster.peers
        )
