"""The record of a peer that was left out."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from p2pavg.errors import P2PAvgError, Reason
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact, Name, Text, label, printable


class Phase(StrEnum):
    MATCHMAKING = "matchmaking"
    ALLREDUCE = "allreduce"
    COMMIT = "commit"


@dataclass(frozen=True)
class Exclusion:
    """Who was left out of a round, at which point, and why."""

    peer_id: PeerID
    name: Name
    phase: Phase
    reason: Reason
    detail: Text

    def __str__(self) -> str:
        return f"{label(self.name, self.peer_id)}: {self.reason} during {self.phase}: {printable(self.detail)}"


class ExchangeError(P2PAvgError):
    """This member can't finish the round, through the fault of the one that `exclusion` names."""

    def __init__(self, exclusion: Exclusion) -> None:
        super().__init__(exclusion)
        self.exclusion = exclusion


def exclude(contact: Contact, phase: Phase, reason: Reason, detail: str) -> Exclusion:
    return Exclusion(contact.peer_id, contact.name, phase, reason, printable(detail))
