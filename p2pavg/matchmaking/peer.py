"""Another member as this one sees it: the latest message of each kind, both ways, kept across resets."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec
import trio

from p2pavg.errors import ConnectionLostError, Reason
from p2pavg.matchmaking import blame
from p2pavg.matchmaking.board import BLANK, Edition
from p2pavg.matchmaking.messages import Board, Body, Gauge, Intro, Known, Lead, Member, Packed, Post, Presence, Status
from p2pavg.matchmaking.schema import Schema
from p2pavg.net import wire
from p2pavg.net.connection import MAX_QUEUED, Connection, Notice
from p2pavg.net.link import Fault, Link

B = TypeVar("B", bound=Body)
BACKLOG = 8 << 10  # bytes on their way, behind which no news is sent
_sequence = itertools.count(1)


def send_once(link: Link, to: int, sender: int, body: Body | Packed, sequence: int | None = None) -> None:
    post = Post(sequence or next(_sequence), trio.current_time(), body)
    link.send(Notice(to, sender, msgspec.Raw(wire.encode(post))))


class Peer:
    """A member's view of itself has no link, so a coordinator can treat its own member like the others."""

    def __init__(self, member: Member, now: float) -> None:
        self.member, self.contacted = member, now
        self.inbox: deque[Body] = deque()  # what a member has posted to itself
        self.schema: Schema | None = None  # known once it has answered
        self.lead: Lead | None = None
        self.status: Status | None = None
        self.last_presence: Presence | None = None
        self.board = BLANK
        self.gauges: dict[bytes, Gauge] = {}
        self.listed: dict[int, int] = {}  # by mailbox, the revision of each member that its board has ever had
        self.compared = -1  # the version of the roster that was last compared with those
        self.status_since = 0.0  # when its nonce last changed
        self.to_our_clock = 0.0  # our clock less its clock, as of that status
        # What this member notes as the coordinator
        self.spent = -1  # its last nonce that entered a round or was refused
        self.named = -1  # its nonce when a round last went without it
        self.told = -math.inf  # when it last heard why it waits
        self.shown: tuple[Edition, dict[bytes, Gauge]] = BLANK, {}  # the board as it has it, with its gauges
        self._posted: dict[type, tuple[Body, Body | Packed, int]] = {}

    @property
    def presence(self) -> Presence | None:
        return self.last_presence

    @property
    def fault(self) -> Fault | None:
        return Fault(Reason.UNREACHABLE, self.member.aside) if self.member.aside else None

    @property
    def silence(self) -> float:
        return 0.0

    @property
    def has_room(self) -> bool:
        """For news. It waits here, where a newer one replaces it, and not in a queue ahead of a round."""
        return True

    def loss(self, patience: float) -> Fault | None:
        """Why it can't be counted on, if it is gone or has been silent for `patience` seconds."""
        return self.fault

    def on_status(self, status: Status, to_our_clock: float) -> None:
        if self.status is None or (self.status.term, self.status.nonce) != (status.term, status.nonce):
            self.status_since = trio.current_time()
        self.status, self.to_our_clock = status, to_our_clock

    def posted(self, kind: type[B]) -> B | None:
        return cast(B, self._posted[kind][0]) if kind in self._posted else None

    def post(self, body: Body, packed: Body | Packed | None = None) -> None:
        """Tell it `body`, unless that is what it was told last."""
        kind = type(body)
        if (last := self._posted.get(kind)) is None or (last[0] is not body and last[0] != body):
            self._posted.pop(kind, None)  # so that they stay in the order of sending
            self._posted[kind] = entry = (body, packed or body, next(_sequence))
            self._send(*entry)

    def amend(self, body: Body) -> None:
        """In place of the last of its kind, which said all that `body` says. It goes only on a new connection."""
        self._posted[type(body)] = body, body, self._posted[type(body)][2]

    def show(self, board: Board, edition: Edition) -> None:
        self.shown = edition, board.gauges
        self._send(board, board, next(_sequence))

    def _send(self, body: Body, packed: Body | Packed, sequence: int) -> None:
        self.inbox.append(body)

    def reconnect(self) -> None:
        """What was sent may be stuck behind a large message."""

    def close(self) -> None:
        pass


class RemotePeer(Peer):
    def __init__(
        self,
        member: Member,
        now: float,
        link: Link,
        intro: Intro,
        on_change: Callable[[], None],
        on_reconnect: Callable[[float], None],
    ) -> None:
        """`on_reconnect` is given the seconds since the connection before was made."""
        super().__init__(member, now)
        self.link, self._sender, self._on_change = link, intro.member.mailbox, on_change
        self._on_reconnect, self._connected_at = on_reconnect, trio.current_time() if link.connection else None
        self._connection: Connection | None = link.connection
        self._seen: dict[type[Body], int] = {}
        link.watch(self._on_link_change)
        self.post(intro)

    @property
    def presence(self) -> Presence | None:
        """It tells only its coordinator, so what it said here is out of date while it follows another."""
        return None if self.status and not self.status.following else self.last_presence

    @property
    def fault(self) -> Fault | None:
        return super().fault if self.member.aside else self.link.fault

    @property
    def silence(self) -> float:
        return self.link.silence

    @property
    def has_room(self) -> bool:
        if connection := self.link.connection:
            with contextlib.suppress(ConnectionLostError):
                return connection.has_room(MAX_QUEUED) and connection.channel.stream.unacknowledged() < BACKLOG
        return False

    def loss(self, patience: float) -> Fault | None:
        return self.fault or blame.for_silence(self.silence, patience, connected=bool(self.link.connections))

    def _send(self, body: Body, packed: Body | Packed, sequence: int) -> None:
        send_once(self.link, self.member.mailbox, self._sender, packed, sequence)

    def is_news(self, kind: type[Body], sequence: int) -> bool:
        if sequence <= self._seen.get(kind, 0):
            return False
        if kind is Intro and Intro in self._seen:
            self.resend()  # it may have forgotten us, and begun again
        self._seen[kind] = sequence
        return True

    def resend(self) -> None:
        # The introduction leads even when it was revised later than the rest. But it may be too large for the path of
        # a member that stands aside, whose `Known` says only that.
        intro = self.posted(Intro)
        order: dict[type, int] = {Known: -2, Intro: -1} if intro and intro.member.aside else {Intro: -1}
        for kind in sorted(self._posted, key=lambda kind: order.get(kind, 0)):
            self._send(*self._posted[kind])
        self.shown = BLANK, {}

    def _on_link_change(self) -> None:
        if self.link.connection is not self._connection:
            self._connection = self.link.connection
            if self._connection:
                before, self._connected_at = self._connected_at, trio.current_time()
                if before is not None:
                    self._on_reconnect(self._connected_at - before)
                self.resend()
        self._on_change()

    def reconnect(self) -> None:
        for connection in self.link.connections:
            connection.retire()

    def close(self) -> None:
        self.link.unwatch(self._on_link_change)
