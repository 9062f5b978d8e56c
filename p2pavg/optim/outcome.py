"""What a round means for the run, worked out alike by every member from what each of them sent. Pure functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from p2pavg.averaging.report import RoundReport
from p2pavg.errors import ProtocolError, Reason
from p2pavg.matchmaking.exclusion import Exclusion, Phase
from p2pavg.matchmaking.lineage import Hash, Lineage, leading
from p2pavg.net import wire
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Count, Message, Name


class Contribution(Message, frozen=True):
    """An optimizer's `gather` data."""

    name: Name
    lineage: Lineage | None  # None for an auxiliary peer
    samples: Count = 0  # its weight
    finite: bool = True
    digest: Hash = b""  # of the shared parameters, if it took one
    frozen_digest: Hash = b""


@dataclass(frozen=True)
class Outcome:
    report: RoundReport
    contributions: Mapping[PeerID, Contribution]
    parent: Lineage  # the lineage that the mean belongs to

    @classmethod
    def of(cls, report: RoundReport, gathered: Mapping[PeerID, Any]) -> Outcome | None:
        """None if only auxiliary peers met."""
        contributions = {}
        for peer_id, data in gathered.items():
            if not isinstance(data, bytes):
                raise ProtocolError(f"{peer_id} uses this run's prefix, and is not an optimizer")
            contributions[peer_id] = wire.decode(data, Contribution)
        parent = leading(each.lineage for each in contributions.values())
        return cls(report, contributions, parent) if parent else None

    @property
    def current(self) -> dict[PeerID, Contribution]:
        """The members that weren't stale."""
        return {id_: c for id_, c in self.contributions.items() if c.lineage and c.lineage.head == self.parent.head}

    @property
    def samples(self) -> int:
        return sum(each.samples for each in self.current.values())

    @property
    def child(self) -> Lineage:
        return self.parent.after((self.report.round_id or "").encode(), [c.samples for c in self.current.values()])

    @property
    def num_peers(self) -> int:
        return sum(each.lineage is not None for each in self.contributions.values())

    @property
    def non_finite(self) -> list[Exclusion]:
        detail = "its update has a NaN or an infinity, so its weight is 0 and it takes the shared parameters"
        return [
            Exclusion(peer_id, each.name, Phase.ALLREDUCE, Reason.NON_FINITE, detail)
            for peer_id, each in self.current.items()
            if not each.finite
        ]

    def camps(self) -> list[list[PeerID]]:
        """Members of one lineage by the bits of their parameters. The first camp's bits are the run's."""
        camps: dict[bytes, list[PeerID]] = defaultdict(list)
        for peer_id, each in sorted(self.current.items(), key=lambda item: item[0]):
            if each.digest:
                camps[each.digest].append(peer_id)
        return sorted(camps.values(), key=lambda camp: -sum(self.contributions[each].finite for each in camp))

    def label(self, peer_id: PeerID) -> str:
        return wire.label(self.contributions[peer_id].name, peer_id)
