"""Checks what other members write to this one's mailbox, and records it. It decides nothing."""

from __future__ import annotations

from collections.abc import Callable

import msgspec
import trio

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.coordinator import Coordinator
from p2pavg.matchmaking.messages import (
    Board,
    Body,
    Farewell,
    Intro,
    Known,
    Lead,
    Left,
    LeftOut,
    Member,
    Post,
    Presence,
    Status,
    Unknown,
)
from p2pavg.matchmaking.participant import Participant
from p2pavg.matchmaking.peer import Peer, RemotePeer, send_once
from p2pavg.matchmaking.roster import SHUT_DOWN, Roster
from p2pavg.matchmaking.succession import Succession
from p2pavg.net import wire
from p2pavg.net.link import Link
from p2pavg.net.pulse import Pulse


class Inbox:
    def __init__(
        self,
        pulse: Pulse,
        roster: Roster,
        participant: Participant,
        coordinator: Coordinator,
        succession: Succession,
        on_news: Callable[[], None],
    ) -> None:
        self.settled: bytes | None = None  # a round whose verdict is known to be safe without us
        self._roster, self._participant, self._coordinator = roster, participant, coordinator
        self._pulse, self._succession, self._on_news = pulse, succession, on_news
        self._mailbox = roster.own.member.mailbox

    def on_notice(self, link: Link, sender: int, raw: msgspec.Raw | None) -> None:
        """`raw` is None if the sender's mailbox is closed."""
        peer = self._roster.peer(sender)
        if peer and not (isinstance(peer, RemotePeer) and peer.link.contact.peer_id == link.contact.peer_id):
            raise ProtocolError("it wrote from another member's mailbox")
        self._on_news()
        if raw is None:
            if peer:
                self._roster.remove(sender, SHUT_DOWN)
            return
        post = wire.decode(raw, Post)
        if isinstance(post.body, Intro):
            peer = self._on_intro(link, sender, post.body.member)
        if isinstance(post.body, Left):
            self._on_left(link, sender, post.body)
        elif isinstance(post.body, Farewell):
            self.settled = self._participant.recent[-1] if self._participant.recent else None
        elif not isinstance(peer, RemotePeer) or (peer.schema is None and not isinstance(post.body, Intro | Unknown)):
            if not isinstance(post.body, Intro | Unknown) and (peer or self._roster.has_room_for(sender)):
                send_once(link, sender, self._mailbox, Unknown())
        elif isinstance(post.body, Unknown):
            peer.resend()
        elif peer.is_news(post):
            self.record(peer, post.body, trio.current_time() - post.sent)

    def _on_intro(self, link: Link, sender: int, member: Member) -> Peer | None:
        ours, theirs = link.contact, member.contact
        if (member.mailbox, theirs.peer_id, theirs.incarnation) != (sender, ours.peer_id, ours.incarnation):
            raise ProtocolError("it introduced itself as another member")
        entry = self._roster.learn(member, self._pulse.now(), self._roster.lease)
        return self._roster.contact(entry) if entry else None

    def _on_left(self, link: Link, sender: int, left: Left) -> None:
        self._coordinator.applied_by_leavers.extend(left.recent)
        if left.settled and left.recent and left.recent[-1] in self._participant.recent:
            self.settled = left.recent[-1]
        if self._roster.peer(sender):
            self._roster.remove(sender, SHUT_DOWN)
        send_once(link, sender, self._mailbox, Farewell())

    def record(self, peer: Peer, body: Body, to_our_clock: float) -> None:
        match body:
            case Intro():
                peer.schema = body.schema
            case Known() | Lead():
                peer.lead = body if isinstance(body, Lead) else peer.lead
                for member in body.members:
                    self._roster.learn(member, self._pulse.now())
            case Presence():
                peer.presence = body
            case Board():
                peer.board = body
            case Status():
                peer.on_status(body, to_our_clock)
            case LeftOut() if body.exclusion.peer_id == self._roster.own.member.contact.peer_id:
                self._participant.on_left_out(body)
            case Left() | Farewell() | Unknown() | LeftOut():
                pass
            case _ if self._succession.follows(peer):
                self._participant.on_message(body)
