"""One member of a prefix: it picks its coordinator, keeps it informed, and coordinates when its own turn comes.

One coordinator serves all of a prefix's group keys, so that members who applied a round and moved on to another key
can still tell those who hold it. Every event only records a fact and wakes `_advance`, where all decisions are made.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, cast

import msgspec
import trio
from msgspec.structs import replace

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import ProtocolError, Reason
from p2pavg.matchmaking import awaiting, blame, paths
from p2pavg.matchmaking.bulletin import Bulletin
from p2pavg.matchmaking.coordinator import Coordinator, Planner
from p2pavg.matchmaking.messages import (
    Board,
    Body,
    CallerStatus,
    Farewell,
    Intro,
    JoinRefusal,
    Known,
    Lead,
    Left,
    LeftOut,
    Member,
    Post,
    Presence,
    Round,
    Status,
    Unknown,
    Verdict,
)
from p2pavg.matchmaking.packing import unpack
from p2pavg.matchmaking.participant import Participant
from p2pavg.matchmaking.path_check import PathCheck
from p2pavg.matchmaking.peer import Peer, RemotePeer, send_once
from p2pavg.matchmaking.roster import RENEWAL, SHUT_DOWN, Registration, Roster
from p2pavg.matchmaking.schema import Schema
from p2pavg.matchmaking.succession import Succession
from p2pavg.net import wire
from p2pavg.net.link import Fault, Link
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed

HOLD_TIMEOUTS = 4  # how many `peer_timeout`s a staged result is held for
LONG_STALL = 0.7  # of `peer_timeout`; with the gap between heartbeats, the members may have given up by then
FIRST_REREAD = 1.0  # seconds into a wait
AFTER_VERDICT = 0.01  # seconds in which the next join may come, and tell the coordinator of both
FEW_PEERS, REST_PER_PEER = 16, 0.0002  # after an advance, whose work grows with each peer beyond those


@dataclass(frozen=True)
class MatchConfig:
    prefix: str
    schema: Schema
    planner: Planner
    bits: str
    client_mode: bool
    straggler_timeout: float
    request_timeout: float  # how long a senior member has to answer before a junior one coordinates
    linger: float


class Caller(NamedTuple):
    """The thread that steps, where the owner of a matchmaker knows it."""

    thread: int
    blocked: bool


class Matchmaker:
    """`siblings` are all the matchmakers of this peer, by prefix."""

    def __init__(self, dht: Kademlia, config: MatchConfig, siblings: Mapping[str, Matchmaker]) -> None:
        self._siblings = siblings
        self.fault = ""  # that makes it leave, for the others to hear
        self.caller: Caller | None = None
        self.node = node = dht.node
        self.config, self._dht = config, dht
        self.mailbox = node.env.rng.getrandbits(62)
        member = Member(node.contact, self.mailbox, node.env.wall_time(), config.client_mode)
        self._own = Peer(member, node.pulse.now())
        self._own.schema = config.schema
        # A member that is frozen for as long as a straggler is awaited must still be in the roster.
        lease = RENEWAL + config.straggler_timeout + node.peer_timeout
        self.roster = Roster(self._own, lease, node.pulse.now(), self._connect)
        self.participant = Participant(self.mailbox, config.bits, self._poke)
        self.bulletin = Bulletin(self.roster, node.peer_timeout, self._poke)
        self._coordinator = Coordinator(self.roster, node.pulse, node.peer_timeout, config.planner)
        self._succession = Succession(node, self.roster, self.participant, self._coordinator, config.request_timeout)
        self._registration = Registration(dht, config.prefix, self.roster, self._poke, self._is_led)
        self.path = PathCheck(node, lambda: [*self.members(), *dht.table.contacts], self._stand_aside)
        self._settled: bytes | None = None  # a round whose verdict is known to be safe without us
        self._seated: tuple[Round | None, float] = None, -math.inf  # whose members were last renewed, and when
        self._lost_time = node.pulse.lost
        self._advanced = self._ready_at = -math.inf
        self._paths_seen = -1  # the roster's version
        self._poked, self._has_left = True, False
        self._wake, self._progress = Signal(), Signal()
        self._sleep, self._until = trio.CancelScope(), math.inf  # the wait for the next advance, and its end

    @property
    def member(self) -> Member:
        return self._own.member

    @property
    def followed(self) -> Peer | None:
        return self._succession.followed

    def _connect(self, member: Member) -> Peer:
        intro = Intro(self.member, self.config.schema)
        link = self.node.link(member.contact)
        return RemotePeer(member, self.node.pulse.now(), link, intro, self._poke, self._on_reconnect)

    def _poke(self) -> None:
        self._poked = True
        self._wake.notify()

    def _poke_soon(self, seconds: float) -> None:
        self._sleep.deadline = self._until = min(self._until, trio.current_time() + seconds)

    def members(self) -> list[Contact]:
        return [entry.member.contact for entry in self.roster.entries.values()]

    async def read_members(self) -> list[Contact]:
        await self._registration.read()
        return self.members()

    def _describe_caller(self) -> CallerStatus:
        now, stuck, blocking = trio.current_time(), [], {}
        for prefix, each in () if self.participant.is_active else self._siblings.items():
            if peers := awaiting.stuck_on(each.participant.join, each.participant.waiting, now):
                stuck.append(prefix)
                if self.caller and each.caller == Caller(self.caller.thread, True):
                    blocking[prefix] = peers
        blocked = bool(self.caller and self.caller.blocked and len(self._siblings) > 1)
        elsewhere = wire.printable(stuck[0]) if stuck else ""
        return CallerStatus(blocked, elsewhere, awaiting.yields_to(self.config.prefix, blocking))

    def explain(self) -> str:
        """Why this member has no group, or no verdict, yet."""
        if self.member.aside:
            return wire.printable(f"this peer is left out, since {self.member.aside}")
        if self.participant.waiting:
            return wire.printable("; ".join([self.participant.waiting.reason, *paths.unreached(self.roster)]))
        if self.followed:
            return f"no word yet from the coordinator, {self.followed.member}"
        if not self._registration.registered or self._succession.undecided:
            return "it is still looking for the other averagers"
        others = listed(each.member for each in self.roster.entries.values() if each.peer is not self._own)
        return wire.printable(
            "a group needs one peer that isn't in client mode, and none can be reached; open a port on one peer and "
            "pass it as host_maddrs or announce_maddrs, or run the seed with --relay "
            f"(the other averagers: {others or 'none'})"
        )

    def _on_notice(self, link: Link, sender: int, raw: msgspec.Raw | None) -> None:
        """Check what another member wrote to this one's mailbox. `raw` is None if the sender's own is closed."""
        peer = self.roster.peer(sender)
        if peer and not (isinstance(peer, RemotePeer) and peer.link.contact.peer_id == link.contact.peer_id):
            raise ProtocolError("it wrote from another member's mailbox")
        if raw is None:
            if peer:
                self.roster.remove(sender, SHUT_DOWN)
            self._poke()
            return
        post = wire.decode(raw, Post)
        body = unpack(post.body, cast("type[Body]", Body))
        if isinstance(body, Intro):
            peer = self._on_intro(link, sender, body.member)
        if isinstance(body, Left):
            self._on_left(link, sender, body)
        elif isinstance(body, Farewell):
            self._settled = self.participant.recent[-1] if self.participant.recent else None
        elif not isinstance(peer, RemotePeer) or (peer.schema is None and not isinstance(body, Intro | Unknown)):
            if not isinstance(body, Intro | Unknown) and (peer or self.roster.has_room_for(sender)):
                send_once(link, sender, self.mailbox, Unknown())
        elif isinstance(body, Unknown):
            peer.resend()
        elif peer.is_news(type(body), post.sequence):
            if not self._record(peer, body, trio.current_time() - post.sent):
                return
        self._poke()

    def _on_intro(self, link: Link, sender: int, member: Member) -> Peer | None:
        if member.mailbox != sender or not link.is_own(member.contact):
            raise ProtocolError("it introduced itself as another member")
        entry = self.roster.learn(member, self.node.pulse.now(), self.roster.lease)
        return self.roster.contact(entry) if entry else None

    def _on_left(self, link: Link, sender: int, left: Left) -> None:
        self._coordinator.applied_by_leavers.extend(left.recent)
        if left.settled and left.recent and left.recent[-1] in self.participant.recent:
            self._settled = left.recent[-1]
        if self.roster.peer(sender):
            self.roster.remove(
                sender, Fault(Reason.DISCONNECTED, wire.printable(left.fault)) if left.fault else SHUT_DOWN
            )
        send_once(link, sender, self.mailbox, Farewell())

    def _record(self, peer: Peer, body: Body, to_our_clock: float) -> bool:
        """Return whether that calls for an advance. What doesn't is seen at the next tick, or sooner."""
        match body:
            case Status():
                peer.on_status(body, to_our_clock)
            case Intro():
                peer.schema = body.schema
            case Lead():
                peer.lead = body
            case Known():
                for member in body.members:
                    self.roster.learn(member, self.node.pulse.now())
            case Presence():
                return self.bulletin.on_presence(peer, body)
            case Board():
                if not self.bulletin.on_board(peer, body, self.node.pulse.now()) and isinstance(peer, RemotePeer):
                    send_once(peer.link, peer.member.mailbox, self.mailbox, Unknown())
            case LeftOut() if body.exclusion.peer_id == self.node.peer_id:
                self.participant.on_left_out(body)
            case Left() | Farewell() | Unknown() | LeftOut():
                pass
            case _ if self._succession.follows(peer):
                self.participant.on_message(body)
                if isinstance(body, Verdict):
                    self._poke_soon(AFTER_VERDICT)
                return isinstance(body, JoinRefusal)  # after a `Round` the step soon has more to tell
        return True

    async def _run(self) -> None:
        while not self._has_left:  # a cancel comes too late for a task that is awake, and it might begin a round
            self._poked = False
            self._advance()
            self._progress.notify()
            if (rest := REST_PER_PEER * (len(self.roster.peers) - FEW_PEERS)) > 0:
                await trio.sleep(rest)
            elif self._poked:
                await trio.lowlevel.checkpoint()
            if not self._poked:
                with trio.move_on_at(self._until) as self._sleep:
                    await self._wake.wait()

    def _tick(self, now: float) -> None:
        idle = not self.participant.is_active and self.followed is not None and not self._coordinator.has_work()
        if not idle or now - self._advanced >= self.node.peer_timeout / 5:
            self._poke()

    def _advance(self) -> None:
        self._advanced = now = self.node.pulse.now()
        stalled, self._lost_time = self.node.pulse.lost - self._lost_time, self.node.pulse.lost
        if stalled and stalled + 3 * self.node.pulse.interval > LONG_STALL * self.node.peer_timeout:
            self._coordinator.new_term()
        self._renew_roster(now)
        if self._paths_seen != self.roster.version:
            self._paths_seen = self.roster.version
            paths.keep_in_touch(self.node, self.roster)
        self._succession.choose(now, registered=self._registration.registered)
        self._bound_holding(now)
        leading = self.followed is self._own and self.member.serves
        told = self._find_audience(leading)
        # A coordinator must have a member's presence by the time that it has its join.
        until = self.bulletin.advance(self.followed, told, undecided=self._succession.undecided)
        lead = Lead(self._coordinator.term, leading)
        for peer in told:
            peer.post(lead)
        self._report()
        self._until = min(until, self._coordinator.advance(self.followed))
        self._look_for_others()
        while self._own.inbox:
            if self._record(self._own, self._own.inbox.popleft(), 0.0):
                self._poked = True

    def _renew_roster(self, now: float) -> None:
        round_, followed = self.participant.round, self.followed
        if round_ and (round_ is not self._seated[0] or now - self._seated[1] >= RENEWAL / 2):
            self._seated = round_, now
            for seat in round_.seats:
                self.roster.learn(seat.member, now, self.roster.lease)  # a holder would take a forgotten one for dead
        if followed and followed.lead and followed.lead.leading:
            self._registration.vouch_for(followed.board.members.values(), now)
        self.roster.expire(now)

    def _is_led(self) -> bool:
        if self.followed is None:
            return self._succession.undecided
        return self.followed.lead is not None and self.followed.lead.leading

    def _bound_holding(self, now: float) -> None:
        if self.participant.is_bound:
            self._ready_at = now
        elif self.participant.holding and now - self._ready_at > HOLD_TIMEOUTS * self.node.peer_timeout:
            self.participant.give_up_holding()

    def _on_reconnect(self, seconds: float) -> None:
        if blame.path_stalls_connection(seconds, self.node.peer_timeout):
            self.path.suspect()

    def _stand_aside(self, why: str) -> None:
        self._revise(aside=why)
        for peer in self.roster.peers if why else ():
            self._tell_unlisted(peer)
            peer.reconnect()

    def _report(self) -> None:
        """Our status goes to our coordinator, and to any other member that takes itself for one."""
        caller = self._describe_caller()
        for peer in self.roster.peers:
            following, last = peer is self.followed, peer.posted(Status)
            if peer is self._own:
                peer.on_status(self.participant.status(self._coordinator.term, following, caller), 0.0)
            elif following or (peer.lead and peer.lead.leading) or (last and last.following):
                self._tell_unlisted(peer)
                peer.post(self.participant.status(self._succession.term_of(peer), following, caller))

    def _tell_unlisted(self, peer: Peer) -> None:
        if self.member.aside:
            peer.post(Known((self.member,)))
        elif peer.compared != self.roster.version:
            peer.compared, told = self.roster.version, peer.posted(Known)
            members = (entry.member for entry in self.roster.entries.values())
            known = Known(tuple(each for each in members if each.revision > peer.listed.get(each.mailbox, -1)))
            if told and set(told.members).issuperset(known.members):
                peer.amend(known)
            else:
                peer.post(known)

    def _find_audience(self, leading: bool) -> list[Peer]:
        """Those who hear whether this member leads, and get its board."""
        if leading and len(self.roster.peers) < len(self.roster.entries):
            for entry in self.roster.entries.values():
                self.roster.contact(entry)
        others = (peer for peer in self.roster.peers if peer is not self._own)
        return [peer for peer in others if leading or _takes_us_for_coordinator(peer)]

    def _look_for_others(self) -> None:
        """A member with no coordinator keeps looking, since none could dial a client to say that it has come.

        While a group is open, its coordinator rereads the roster too, less often the longer it waits.
        """
        now, last_read = trio.current_time(), self._registration.last_read
        if self.followed is None and self._registration.registered and now - last_read >= FIRST_REREAD:
            if not (self._succession.is_resting or self.member.aside):
                self._registration.reread()
        elif self.followed is self._own:
            asking = [(p.status.join, p.to_our_clock) for p in self.roster.peers if p.status and not p.fault]
            starts = [join.triggered + offset for join, offset in asking if join and join.triggered is not None]
            if starts and now - max(min(starts), last_read) >= max(FIRST_REREAD, (now - min(starts)) / 2):
                self._registration.reread()

    def _on_contact_change(self) -> None:
        self._revise(contact=self.node.contact)

    def _revise(self, **changes: object) -> None:
        member = replace(self.member, **changes, revision=self.member.revision + 1)
        self.roster.learn(member, self.node.pulse.now())
        for peer in self.roster.peers:
            peer.post(Intro(member, self.config.schema))
        self._registration.reread()
        self._poke()

    async def _linger(self) -> bool:
        """Stay until no member can need our word on a round. Return whether they were all seen to have it."""
        applied = self.participant.applied
        if self.node.pulse.now() - self._ready_at > HOLD_TIMEOUTS * self.node.peer_timeout:
            applied = None  # nobody holds it any more
        self._poke()
        while True:
            await self._progress.wait()
            wanted = applied if applied and applied.id != self._settled else None
            if self.followed is self._own:
                if self._coordinator.is_settled(wanted):
                    return True
            elif self._coordinator.is_settled(None):
                if wanted is None or (self.followed is None and not self._succession.undecided):
                    return False
                if self.followed:
                    self.followed.post(Left(tuple(self.participant.recent), settled=False, fault=self.fault))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Registering goes on in the background if it takes longer than `request_timeout`."""
        node, dht, config = self.node, self._dht, self.config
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
                    registering.start_soon(self.path.run)
                    with trio.move_on_after(config.request_timeout):
                        while not self._registration.registered:
                            await self._progress.wait()
                    yield
                with trio.move_on_after(config.linger):
                    settled = await self._linger()
                self._has_left = True
        finally:
            del node.rpc.mailboxes[self.mailbox]
            node.contact_listeners.remove(self._on_contact_change)
            dht.merge_listeners.remove(self._registration.reread)
            node.pulse.remove(self._tick)
            for peer in self.roster.peers:
                peer.post(Left(tuple(self.participant.recent), settled, self.fault))
                peer.close()
        with trio.move_on_after(min(config.linger, config.request_timeout) / 3):
            await self._registration.withdraw()


def _takes_us_for_coordinator(peer: Peer) -> bool:
    told = peer.posted(Lead)
    return bool((told and told.leading) or (peer.status and peer.status.following))
