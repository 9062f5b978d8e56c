"""What a peer has heard of the others in its run. A pure value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.messages import Entry, Gauge, Member
from p2pavg.net import wire
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact
from p2pavg.run.lineage import Lineage, leading, outranks
from p2pavg.run.messages import Activity, Note
from p2pavg.run.orders import RunOrders


class Peer(NamedTuple):
    contact: Contact
    lineage: Lineage
    activity: Activity
    foreign: bool = False
    step: int | None = None  # as in its note


class Kept(NamedTuple):
    """The best state that a seed has."""

    contact: Contact
    lineage: Lineage


@dataclass(frozen=True)
class Peers:
    peers: tuple[Peer, ...] = ()  # those that have a lineage
    count: int = 0  # all of them
    complete: bool = False  # nobody who could be asked is still to answer
    slot: int | None = None  # this peer's
    outstaked: bool = False  # the run is others', whose model or settings differ
    kept: tuple[Kept, ...] = ()  # by seeds, which are in no round
    gauges: Mapping[bytes, Gauge] = field(default_factory=dict)  # by head, for this peer's own and the leading ones
    lineages: tuple[Lineage, ...] = ()  # those of `peers`, for rules that need no more. They are seldom over two

    def __post_init__(self) -> None:
        if self.peers and not self.lineages:
            object.__setattr__(self, "lineages", _distinct(each.lineage for each in self.peers))

    @classmethod
    def read(cls, entries: Iterable[tuple[Member, Entry]], own: PeerID, fragments: int, orders: RunOrders) -> Peers:
        peers, count, slot, notes = [], 0, None, dict[bytes, Note]()  # most have the same
        for member, entry in entries:
            if member.contact.peer_id == own:
                slot = entry.slot
                continue
            count += 1
            if (note := notes.get(entry.note)) is None:
                note = notes[entry.note] = _read_note(entry.note, fragments, orders)
            if note.lineage:
                peers.append(Peer(member.contact, note.lineage, note.activity, note.foreign, note.step))
        return cls(tuple(peers), count, slot=slot)

    @property
    def active(self) -> int:
        return sum(each.activity is not Activity.IDLE for each in self.peers)

    def leader(self, own: Lineage | None = None) -> Lineage | None:
        """A seed's state has a donor, but doesn't lead for that alone: the trainers would go back to it forever."""
        live = [own, *self.lineages]
        kept = leading(each.lineage for each in self.kept)
        if kept and all(outranks(kept, replace(each, has_donor=True)) for each in live if each):
            return kept
        return leading(live)

    def ahead_of(self, own: Lineage) -> Lineage | None:
        """The lineage that a peer on `own` has to take."""
        best = self.leader(own)
        return best if best and best.head != own.head else None

    def on(self, heads: Collection[bytes]) -> list[Peer]:
        return [each for each in self.peers if each.lineage.head in heads]

    def holding(self, heads: Collection[bytes]) -> list[Peer | Kept]:
        return [*self.on(heads), *(each for each in self.kept if each.lineage.head in heads)]

    def calling(self, lineage: Lineage, *activities: Activity) -> list[Peer]:
        """Those that wait for this lineage's next round."""
        wanted = activities or (Activity.LAUNCHED, Activity.FINISHING)
        return [each for each in self.on([lineage.head]) if each.activity in wanted]

    def samples_on(self, lineage: Lineage) -> int:
        return gauge.total if (gauge := self.gauges.get(lineage.head)) else 0

    def step_of(self, peer: Peer) -> int:
        """Those who are still stepping on one lineage are known only by the furthest of them."""
        if peer.step is not None:
            return peer.step
        return self.gauges.get(peer.lineage.head, Gauge()).highest or 0

    def highest_step(self, lineage: Lineage, *, idle: bool = True) -> int | None:
        counted = [each for each in self.on([lineage.head]) if idle or each.activity is not Activity.IDLE]
        return max(map(self.step_of, counted), default=None)


def _distinct(lineages: Iterable[Lineage]) -> tuple[Lineage, ...]:
    """Before the first round each peer's has an age of its own. Of those that differ in no more, only one can lead."""
    ranked = sorted(dict.fromkeys(lineages), key=lambda each: each.rank)
    return tuple({replace(each, born=0.0, stepped=True): each for each in ranked}.values())


def _read_note(data: bytes, fragments: int, orders: RunOrders) -> Note:
    """One that makes no sense here is of a peer with nothing to offer."""
    try:
        note = wire.decode(data, Note)
    except ProtocolError:
        return Note()
    if note.lineage is None or note.lineage.fragment >= fragments:
        return Note()
    return replace(note, lineage=orders.vet(note.lineage))
