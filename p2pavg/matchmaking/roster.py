"""Who averages under a prefix, as far as this member knows: from leases in the DHT, from hearsay and from contact."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import Reason
from p2pavg.matchmaking.messages import MAX_MEMBERS, Member
from p2pavg.matchmaking.peer import Peer
from p2pavg.matchmaking.report import Exclusion, Phase, exclude
from p2pavg.net import wire
from p2pavg.net.link import Fault
from p2pavg.net.tasks import Signal

SHUT_DOWN = Fault(Reason.LEFT, "its averager shut down")
_UNKNOWN = Fault(Reason.UNREACHABLE, "the coordinator has not heard from it")
RENEWAL = 20.0
MIN_PAUSE = 0.25  # between two reads
READERS = 8  # of the leases at a time, beside the coordinator


@dataclass
class RosterEntry:
    member: Member
    added: float
    expires: float
    peer: Peer | None = None  # once either side has had a reason to speak to the other


class Roster:
    def __init__(self, own: Peer, lease: float, now: float, connect: Callable[[Member], Peer]) -> None:
        self.own, self.lease, self._connect = own, lease, connect
        self.entries = {own.member.mailbox: RosterEntry(own.member, now, now + lease, own)}  # the most senior first
        self.departed: dict[int, tuple[Member, Fault]] = {}  # kept so that a later round can name them
        self.version = 0
        self._peers: list[Peer] | None = None
        self._next_expiry = now + lease

    @property
    def peers(self) -> list[Peer]:
        if self._peers is None:
            self._peers = [entry.peer for entry in self.entries.values() if entry.peer]
        return self._peers

    def peer(self, mailbox: int) -> Peer | None:
        entry = self.entries.get(mailbox)
        return entry.peer if entry else None

    def contact(self, entry: RosterEntry) -> Peer:
        """Its peer. The first call dials it, and introduces this member."""
        if entry.peer is None:
            entry.peer, self._peers = self._connect(entry.member), None
        return entry.peer

    def learn(self, member: Member, now: float, ttl: float | None = None) -> RosterEntry | None:
        """Only a sign of life renews an entry. Hearsay has no `ttl`, or two members could keep a ghost."""
        entry = self.entries.get(member.mailbox)
        if entry is None:
            return self._add(member, now, self.lease if ttl is None else ttl)
        if member.contact.peer_id != entry.member.contact.peer_id:
            return None
        if ttl is not None:
            entry.expires = max(entry.expires, now + ttl)
        if member.revision > entry.member.revision and member.seniority == entry.member.seniority:
            entry.member = member
            if entry.peer:
                entry.peer.member = member
            self.version += 1
        return entry

    def has_room_for(self, mailbox: int) -> bool:
        """One that has left never returns, whatever is still said of it."""
        departure = self.departed.get(mailbox)
        return len(self.entries) < MAX_MEMBERS and not (departure and departure[1].reason is Reason.LEFT)

    def _add(self, member: Member, now: float, ttl: float) -> RosterEntry | None:
        if member.contact.peer_id == self.own.member.contact.peer_id or not self.has_room_for(member.mailbox):
            return None
        self.departed.pop(member.mailbox, None)
        youngest, entry = next(reversed(self.entries.values())), RosterEntry(member, now, now + ttl)
        self.entries = {**self.entries, member.mailbox: entry}
        if member.seniority < youngest.member.seniority:
            self.entries = dict(sorted(self.entries.items(), key=lambda item: item[1].member.seniority))
        self._next_expiry = min(self._next_expiry, entry.expires)
        self.version += 1
        return entry

    def remove(self, mailbox: int, fault: Fault) -> None:
        if entry := self.entries.pop(mailbox, None):
            if entry.peer:
                entry.peer.close()
                self._peers = None
            self.departed[mailbox] = (entry.member, fault)
            if len(self.departed) > MAX_MEMBERS:
                del self.departed[next(iter(self.departed))]
            self.version += 1

    def loss_of(self, mailbox: int) -> Exclusion | None:
        if (peer := self.peer(mailbox)) and peer.fault:
            return exclude(peer.member.contact, Phase.MATCHMAKING, *peer.fault)
        if departure := self.departed.get(mailbox):
            return exclude(departure[0].contact, Phase.MATCHMAKING, *departure[1])
        return None

    def account_for(self, mailbox: int) -> Exclusion | None:
        """What this member itself knows of a loss, for when the coordinator never met that peer."""
        if (loss := self.loss_of(mailbox)) or not (entry := self.entries.get(mailbox)):
            return loss
        return exclude(entry.member.contact, Phase.MATCHMAKING, *_UNKNOWN)

    def expire(self, now: float) -> None:
        if now <= self._next_expiry:
            return
        for mailbox, entry in list(self.entries.items()):
            if entry.expires < now:
                peer = entry.peer
                if peer and peer.schema and not peer.loss(self.lease):
                    entry.expires = now + self.lease - peer.silence
                else:
                    loss = peer.loss(0) if peer else None
                    self.remove(mailbox, loss or Fault(Reason.DISCONNECTED, "its lease in the DHT ran out"))
        self._next_expiry = min(entry.expires for entry in self.entries.values())


def _key(prefix: str) -> str:
    return f"averagers/{prefix}"


async def read_members(dht: Kademlia, prefix: str) -> list[tuple[Member, float]]:
    """Each with the seconds that its lease has left."""
    return [
        (member, lease.ttl)
        for lease, member in await dht.fetch_as(_key(prefix), Member)
        if member.contact.peer_id == lease.peer_id and lease.guest in (None, member.contact.name)
    ]


class Registration:
    """Keeps this member's lease in the DHT, and reads the others'.

    If all read all, the holders would send n * n leases. So in a roster of over `READERS` a member takes its
    coordinator's word for who is there. It reads only by chance, in case it can see leases that the coordinator can't.
    """

    def __init__(
        self, dht: Kademlia, prefix: str, roster: Roster, on_read: Callable[[], None], is_led: Callable[[], bool]
    ) -> None:
        """`is_led` is whether another member coordinates this one, or is about to."""
        self.last_read = -math.inf
        self._dht, self._prefix, self._key, self._roster = dht, prefix, _key(prefix), roster
        self._on_read, self._is_led = on_read, is_led
        self._vouched = -math.inf
        self._wanted = False
        self._wake = Signal()

    @property
    def registered(self) -> bool:
        return self.last_read > -math.inf

    def reread(self) -> None:
        self._wanted = True
        self._wake.notify()

    async def run(self) -> None:
        """Publishing comes before reading, so that of two members who start at once, at least one sees the other."""
        published, renew_at = None, -math.inf
        while True:
            self._wanted = False
            if published != (member := self._roster.own.member) or trio.current_time() >= renew_at:
                stored = await self._dht.publish(self._key, wire.encode(member), self._roster.lease)
                published, renew_at = member, trio.current_time() + RENEWAL / (1 if stored else 10)
            if self._may_skip():
                self.last_read = trio.current_time()
            else:
                await self.read()
            await trio.sleep(MIN_PAUSE)
            with trio.move_on_at(renew_at):
                while not self._wanted:
                    await self._wake.wait()

    def _may_skip(self) -> bool:
        size = len(self._roster.entries)
        return (
            size > READERS and self.registered and self._is_led() and self._dht.node.env.rng.random() > READERS / size
        )

    def vouch_for(self, members: Iterable[Member], now: float) -> None:
        """A live coordinator lists them. Their entries must outlast it by the time to find another, or to read."""
        if len(self._roster.entries) > READERS and now - self._vouched >= RENEWAL / 2:
            self._vouched = now
            for member in members:
                self._roster.learn(member, now, 2.5 * RENEWAL)

    async def read(self) -> None:
        for member, ttl in sorted(await read_members(self._dht, self._prefix), key=lambda each: each[0].seniority):
            # Its renewal is seen only at the next read, so the entry must last until then.
            self._roster.learn(member, self._dht.node.pulse.now(), max(ttl, 1.25 * RENEWAL))
        self.last_read = trio.current_time()
        self._on_read()

    async def withdraw(self) -> None:
        await self._dht.withdraw(self._key)
