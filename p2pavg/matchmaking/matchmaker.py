"""One member of a prefix: it picks its coordinator, keeps it informed, and coordinates when its own turn comes.

The coordinator is the most senior member that serves and answers, whether or not it is stepping. One coordinator
serves all of a prefix's group keys, so that members who applied a round and moved on to another key can still tell
those who hold it. Every event only records a fact and wakes `_advance`, where all decisions are made.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
import trio
from msgspec.structs import replace

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import ProtocolError, Reason
from p2pavg.matchmaking.bulletin import Bulletin
from p2pavg.matchmaking.coordinator import Coordinator, Planner
from p2pavg.matchmaking.exclusion import Phase, exclude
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
    Progress,
    Status,
    Unknown,
)
from p2pavg.matchmaking.participant import Participant
from p2pavg.matchmaking.peer import OwnPeer, Peer, RemotePeer, send_once
from p2pavg.matchmaking.registration import RENEWAL, Registration
from p2pavg.matchmaking.roster import Entry, Roster
from p2pavg.matchmaking.schema import Schema
from p2pavg.net import wire
from p2pavg.net.link import Fault, Link
from p2pavg.net.tasks import Signal, open_tasks

logger = logging.getLogger(__name__)

HOLD_TIMEOUTS = 4  # how many `peer_timeout`s a staged result is held for
LONG_STALL = 0.7  # of `peer_timeout`; with the gap between heartbeats, the members may have given up by then
FIRST_REREAD = 1.0  # seconds into a wait
_STALLED = Fault(Reason.UNRESPONSIVE, "it stalled while it coordinated the round")
_SHUT_DOWN = Fault(Reason.LEFT, "its averager shut down")


@dataclass(frozen=True)
class MatchConfig:
    prefix: str
    schema: Schema
    planner: Planner
    bits: str = ""
    client_mode: bool = False
    straggler_timeout: float = 60.0
    request_timeout: float = 3.0  # how long a senior member has to answer before a junior one coordinates
    linger: float = 5.0


class Matchmaker:
    def __init__(self, dht: Kademlia, config: MatchConfig) -> None:
        self.node = node = dht.node
        self.config = config
        self.mailbox = node.env.rng.getrandbits(62)
        self._inbox: deque[Body] = deque()  # from this member to itself
        member = Member(node.contact, self.mailbox, node.env.wall_time(), config.client_mode)
        self._own = OwnPeer(member, node.pulse.now(), self._inbox.append)
        self._own.schema = config.schema
        # A member that is frozen for as long as a straggler is awaited must still be in the roster.
        self.roster = Roster(self._own, RENEWAL + config.straggler_timeout + node.peer_timeout, node.pulse.now())
        self.participant = Participant(self.mailbox, config.bits)
        self.bulletin = Bulletin(self.roster, node.peer_timeout, self.poke)
        self.leader: Peer | None = None
        self._coordinator = Coordinator(self.roster, node.pulse, node.peer_timeout, config.planner)
        self._registration = Registration(dht, config.prefix, self.roster, self.poke)
        self._leader_term = 0
        self._undecided = True  # a senior member hasn't answered yet
        self._known: tuple[object, Known] | None = None
        self._lost_time = node.pulse.lost
        self._advanced = self._ready_at = -math.inf
        self._settled: bytes | None = None  # a round whose verdict is known to be safe without us
        self._poked = True
        self._wake, self._progress = Signal(), Signal()

    @property
    def member(self) -> Member:
        return self._own.member

    def poke(self) -> None:
        """Call after any change to `participant`."""
        self._poked = True
        self._wake.notify()

    async def read_roster(self) -> None:
        await self._registration.read()

    def explain(self) -> str:
        """Why this member has no group, or no verdict, yet."""
        if self.participant.waiting:
            return wire.printable(self.participant.waiting.reason)
        if self.leader:
            return f"no word yet from the coordinator, {self.leader.member}"
        if not self._registration.registered or self._undecided:
            return "it is still looking for the other averagers"
        others = ", ".join(str(e.member) for e in self.roster.entries.values() if e.peer is not self._own)
        return wire.printable(
            "a group needs one dialable peer that isn't in client mode, and none can be reached; open a port on one "
            f"peer and pass it as host_maddrs or announce_maddrs (the other averagers: {others or 'none'})"
        )

    async def _run(self) -> None:
        while True:
            self._poked = False
            until = self._advance()
            self._progress.notify()
            if self._poked:
                await trio.lowlevel.checkpoint()
            else:
                with trio.move_on_at(until):
                    await self._wake.wait()

    def _tick(self, now: float) -> None:
        idle = not self.participant.is_active and self.leader is not None and not self._coordinator.has_work()
        if not idle or now - self._advanced >= self.node.peer_timeout / 5:
            self.poke()

    def _advance(self) -> float:
        self._advanced = now = self.node.pulse.now()
        stalled, self._lost_time = self.node.pulse.lost - self._lost_time, self.node.pulse.lost
        if stalled and stalled + 3 * self.node.pulse.interval > LONG_STALL * self.node.peer_timeout:
            self._coordinator.new_term()
            self._inbox.clear()
        while self._inbox:
            self._receive(self._own, self._inbox.popleft(), 0.0)
        for seat in self.participant.round.seats if self.participant.round else ():
            self.roster.learn(seat.member, now, self.roster.lease)  # a holder would take a forgotten one for dead
        self.roster.expire(now)
        self._choose_leader(now)
        self._bound_holding(now)
        self._report()
        self._announce(now)
        until = min(self.bulletin.advance(self.leader), self._coordinator.advance(self.leader))
        self._look_for_others()
        self._poked |= bool(self._inbox)
        return until

    def _choose_leader(self, now: float) -> None:
        old, patience = self.leader, self.node.peer_timeout
        loss = None if old is None else old.loss(patience)
        if old and self.roster.peer(old.member.mailbox) is not old:
            loss = self.roster.departed.get(old.member.mailbox, (None, _SHUT_DOWN))[1]
        if old and not loss and self._term_of(old) == self._leader_term and self.participant.is_bound:
            return
        new = self._most_senior(now, None if loss else old)
        if new is old and (old is None or self._term_of(old) == self._leader_term):
            return
        if old and not loss and self.participant.is_bound:
            loss = _STALLED
        self.leader, self._leader_term = new, self._term_of(new) if new else 0
        logger.debug("%s now follows %s", self.member, new and new.member)
        lost = None
        if old and loss and (self.participant.round or loss.reason is not Reason.UNRESPONSIVE):
            # Between rounds a silent coordinator is only passed over. The next one awaits it like any straggler.
            phase = Phase.ALLREDUCE if self.participant.round else Phase.MATCHMAKING
            lost = exclude(old.member.contact, Phase.COMMIT if self.participant.ready else phase, *loss)
        self.participant.on_coordinator_change(lost)

    def _term_of(self, peer: Peer) -> int:
        return self._coordinator.term if peer is self._own else peer.lead.term if peer.lead else 0

    def _most_senior(self, now: float, current: Peer | None) -> Peer | None:
        self._undecided = not self._registration.registered
        for entry in self.roster.entries.values():
            if not entry.member.serves:
                continue
            peer = self._contact(entry)
            if peer.loss(self.node.peer_timeout):
                continue
            if peer.schema:
                return current if peer is self._own and self._undecided else peer
            self._undecided |= now - peer.contacted < self.config.request_timeout
            if now - peer.contacted < self.node.pulse.interval:  # most answer at once, which saves dialling the rest
                return current
        # A group of one needs no lanes, so a member that can't serve may still decide for itself.
        join = self.participant.join
        content = current is self._own or (join is not None and join.terms.min_size == 1)
        alone = all(entry.member.serves or entry.peer is self._own for entry in self.roster.entries.values())
        return self._own if content and alone and self.participant.is_active and not self._undecided else None

    def _contact(self, entry: Entry) -> Peer:
        if entry.peer is None:
            link, intro = self.node.link(entry.member.contact), Intro(self.member, self.config.schema)
            entry.peer = RemotePeer(entry.member, self.node.pulse.now(), link, intro, self.poke)
        return entry.peer

    def _bound_holding(self, now: float) -> None:
        if self.participant.is_bound:
            self._ready_at = now
        elif self.participant.holding and now - self._ready_at > HOLD_TIMEOUTS * self.node.peer_timeout:
            self.participant.give_up_holding()

    def _report(self) -> None:
        """Our status goes to our coordinator, and to any other member that takes itself for one."""
        for peer in self.roster.peers:
            following, last = peer is self.leader, peer.posted(Status)
            if peer is self._own:
                peer.on_status(self.participant.status(self._coordinator.term, following=following), 0.0)
            elif following or (peer.lead and peer.lead.leading) or (isinstance(last, Status) and last.following):
                peer.post(self._unlisted(peer))
                peer.post(self.participant.status(self._term_of(peer), following=following))

    def _unlisted(self, peer: Peer) -> Known:
        key = (peer, peer.lead, self.roster.version)
        if self._known is None or self._known[0] != key:
            listed = {member.mailbox for member in peer.lead.members} if peer.lead else set()
            self._known = key, Known(tuple(e.member for m, e in self.roster.entries.items() if m not in listed))
        return self._known[1]

    def _announce(self, now: float) -> None:
        leading = self.leader is self._own and self.member.serves
        if leading:
            for entry in self.roster.entries.values():
                self._contact(entry)
        peers = self.roster.peers
        told = [p for p in peers if leading or p.posted(Lead) or (p.status and p.status.following)]
        if told := [peer for peer in told if peer is not self._own]:
            lead = Lead(self._coordinator.term, leading, tuple(p.member for p in peers if p.schema and not p.fault))
            for peer in told:
                last = peer.posted(Lead)
                if leading or (isinstance(last, Lead) and last.leading) or (peer.status and peer.status.following):
                    peer.post(lead)

    def _look_for_others(self) -> None:
        """A member with no coordinator keeps looking, since none could dial a client to say that it has come.

        While a group is open, its coordinator rereads the roster too, less often the longer it waits.
        """
        now, last_read = trio.current_time(), self._registration.last_read
        if self.leader is None and self._registration.registered and now - last_read >= FIRST_REREAD:
            self._registration.reread()
        elif self.leader is self._own:
            asking = [(p.status.join, p.clock_offset) for p in self.roster.peers if p.status and not p.fault]
            starts = [join.triggered + offset for join, offset in asking if join and join.triggered is not None]
            if starts and now - max(min(starts), last_read) >= max(FIRST_REREAD, (now - min(starts)) / 2):
                self._registration.reread()

    def _on_notice(self, link: Link, sender: int, raw: msgspec.Raw | None) -> None:
        peer = self.roster.peer(sender)
        if peer and not (isinstance(peer, RemotePeer) and peer.link.contact.peer_id == link.contact.peer_id):
            raise ProtocolError("it wrote from another member's mailbox")
        self.poke()
        if raw is None:
            if peer:
                self.roster.remove(sender, _SHUT_DOWN)
            return
        post = wire.decode(raw, Post)
        if isinstance(post.body, Intro):
            peer = self._on_intro(link, sender, post.body.member)
        if isinstance(post.body, Left):
            self._on_left(link, sender, post.body)
        elif isinstance(post.body, Farewell):
            self._settled = self.participant.recent[-1] if self.participant.recent else None
        elif not isinstance(peer, RemotePeer) or (peer.schema is None and not isinstance(post.body, Intro | Unknown)):
            if not isinstance(post.body, Intro | Unknown) and (peer or self.roster.has_room_for(sender)):
                send_once(link, sender, self.mailbox, Unknown())
        elif isinstance(post.body, Unknown):
            peer.resend()
        elif peer.is_news(post):
            self._receive(peer, post.body, trio.current_time() - post.sent)

    def _on_intro(self, link: Link, sender: int, member: Member) -> Peer | None:
        ours, theirs = link.contact, member.contact
        if (member.mailbox, theirs.peer_id, theirs.incarnation) != (sender, ours.peer_id, ours.incarnation):
            raise ProtocolError("it introduced itself as another member")
        entry = self.roster.learn(member, self.node.pulse.now(), self.roster.lease)
        return self._contact(entry) if entry else None

    def _on_left(self, link: Link, sender: int, left: Left) -> None:
        self._coordinator.applied_by_leavers.extend(left.recent)
        if left.settled and left.recent and left.recent[-1] in self.participant.recent:
            self._settled = left.recent[-1]
        if self.roster.peer(sender):
            self.roster.remove(sender, _SHUT_DOWN)
        send_once(link, sender, self.mailbox, Farewell())

    def _receive(self, peer: Peer, body: Body, clock_offset: float) -> None:
        match body:
            case Intro():
                peer.schema = body.schema
            case Known() | Lead():
                peer.lead = body if isinstance(body, Lead) else peer.lead
                for member in body.members:
                    self.roster.learn(member, self.node.pulse.now())
            case Progress():
                peer.progress = body
            case Board():
                peer.board = body
            case Status():
                peer.on_status(body, clock_offset)
            case LeftOut() if body.exclusion.peer_id == self.node.peer_id:
                self.participant.on_left_out(body)
            case Left() | Farewell() | Unknown() | LeftOut():
                pass
            case _ if peer is self.leader and self._term_of(peer) == self._leader_term:
                self.participant.on_message(body)

    def _on_contact_change(self) -> None:
        member = replace(self.member, contact=self.node.contact, revision=self.member.revision + 1)
        self.roster.learn(member, self.node.pulse.now())
        for peer in self.roster.peers:
            peer.post(Intro(member, self.config.schema))
        self._registration.reread()
        self.poke()

    async def _linger(self) -> bool:
        """Stay until no member can need our word on a round. Return whether they were all seen to have it."""
        applied = self.participant.applied
        if self.node.pulse.now() - self._ready_at > HOLD_TIMEOUTS * self.node.peer_timeout:
            applied = None  # nobody holds it any more
        self.poke()
        while True:
            await self._progress.wait()
            wanted = applied if applied and applied.id != self._settled else None
            if self.leader is self._own:
                if self._coordinator.is_settled(wanted):
                    return True
            elif self._coordinator.is_settled(None):
                if wanted is None or (self.leader is None and not self._undecided):
                    return False
                if self.leader:
                    self.leader.post(Left(tuple(self.participant.recent), settled=False))


@asynccontextmanager
async def open_matchmaker(dht: Kademlia, config: MatchConfig) -> AsyncIterator[Matchmaker]:
    """Registering goes on in the background if it takes longer than `request_timeout`."""
    self, node = Matchmaker(dht, config), dht.node
    node.rpc.mailboxes[self.mailbox] = self._on_notice
    node.contact_listeners.append(self._on_contact_change)
    dht.merge_listeners.append(self._registration.reread)
    node.pulse.add(self._tick)
    settled = False
    try:
        async with open_tasks() as tasks:
            tasks.start_soon(self._run)
            async with open_tasks() as registering:
                registering.start_soon(self._registration.run)
                with trio.move_on_after(config.request_timeout):
                    while not self._registration.registered:
                        await self._progress.wait()
                yield self
            with trio.move_on_after(config.linger):
                settled = await self._linger()
    finally:
        del node.rpc.mailboxes[self.mailbox]
        node.contact_listeners.remove(self._on_contact_change)
        dht.merge_listeners.remove(self._registration.reread)
        node.pulse.remove(self._tick)
        for peer in self.roster.peers:
            peer.post(Left(tuple(self.participant.recent), settled))
            peer.close()
    with trio.move_on_after(min(config.linger, config.request_timeout) / 3):
        await self._registration.withdraw()
