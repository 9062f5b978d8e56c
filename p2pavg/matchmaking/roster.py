"""Who averages under a prefix, as far as this member knows: from the DHT, from hearsay and from contact."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from p2pavg.errors import Reason
from p2pavg.matchmaking.exclusion import Exclusion, Phase, exclude
from p2pavg.matchmaking.messages import MAX_MEMBERS, Member
from p2pavg.matchmaking.peer import Peer
from p2pavg.net.link import Fault

SHUT_DOWN = Fault(Reason.LEFT, "its averager shut down")
_UNKNOWN = Fault(Reason.UNREACHABLE, "the coordinator has not heard from it")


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

    @property
    def peers(self) -> list[Peer]:
        return [entry.peer for entry in self.entries.values() if entry.peer]

    def peer(self, mailbox: int) -> Peer | None:
        entry = self.entries.get(mailbox)
        return entry.peer if entry else None

    def contact(self, entry: RosterEntry) -> Peer:
        """Its peer. The first call dials it, and introduces this member."""
        if entry.peer is None:
            entry.peer = self._connect(entry.member)
        return entry.peer

    def learn(self, member: Member, now: float, ttl: float | None = None) -> RosterEntry | None:
        """Only the member's own lease renews an entry. Hearsay has no `ttl`, or two members could keep a ghost."""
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
        self.entries[member.mailbox] = entry = RosterEntry(member, now, now + ttl)
        self.entries = dict(sorted(self.entries.items(), key=lambda item: item[1].member.seniority))
        self.version += 1
        return entry

    def remove(self, mailbox: int, fault: Fault) -> None:
        if entry := self.entries.pop(mailbox, None):
            if entry.peer:
                entry.peer.close()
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
        for mailbox, entry in list(self.entries.items()):
            if entry.expires < now:
                peer = entry.peer
                if peer and peer.schema and not peer.loss(self.lease):
                    entry.expires = now + self.lease - peer.silence
                else:
                    loss = peer.loss(0) if peer else None
                    self.remove(mailbox, loss or Fault(Reason.DISCONNECTED, "its lease in the DHT ran out"))
