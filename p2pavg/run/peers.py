"""What a peer has heard of the others in its run. A pure value."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.bulletin import View
from p2pavg.net import wire
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact
from p2pavg.run.lineage import Lineage, leading, outranks
from p2pavg.run.messages import Activity, Gauge, Note
from p2pavg.run.orders import RunOrders


class Peer(NamedTuple):
    contact: Contact
    lineage: Lineage
    activity: Activity
    gauge: Gauge
    foreign: bool = False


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

    @classmethod
    def read(cls, view: View, own: PeerID, fragments: int, orders: RunOrders) -> Peers:
        peers, others = [], [each for each in view.entries if each[0].contact.peer_id != own]
        for member, presence in others:
            with contextlib.suppress(ProtocolError):  # it is then one with nothing to offer
                note, gauge = wire.decode(presence.note, Note), wire.decode(presence.gauge, Gauge)
                if note.lineage and note.lineage.fragment < fragments and (lineage := orders.vet(note.lineage)):
                    peers.append(Peer(member.contact, lineage, note.activity, gauge, note.foreign))
        echo = next((presence for member, presence in view.entries if member.contact.peer_id == own), None)
        return cls(tuple(peers), len(others), view.complete, echo.slot if echo else None, view.outstaked)

    @property
    def active(self) -> int:
        return sum(each.activity is not Activity.IDLE for each in self.peers)

    def leader(self, own: Lineage | None = None) -> Lineage | None:
        """A seed's state has a donor, but doesn't lead for that alone: the trainers would go back to it forever."""
        live = [own, *(each.lineage for each in self.peers)]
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
        return sum(each.gauge.samples for each in self.on([lineage.head]) if each.activity is not Activity.IDLE)

    def highest_step(self, lineage: Lineage, *, idle: bool = True) -> int | None:
        counted = [each for each in self.on([lineage.head]) if idle or each.activity is not Activity.IDLE]
        return max((each.gauge.step for each in counted), default=None)
