"""What a step tells of itself, whether it worked or not, and of the peers that were left out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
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


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """For a step that failed, `round_id` and `members` are those of its last attempt, if it found a group at all."""

    round_id: str | None = None
    members: tuple[PeerID, ...] = ()  # in the order of summation
    total_weight: float = 0.0
    attempts: int = 1
    missed_rounds: int = 0  # that the others applied since this peer's last
    seconds: Mapping[str, float] = field(default_factory=dict)  # in "matchmaking", "allreduce" and "commit"
    bytes_sent: Mapping[PeerID, int] = field(default_factory=dict)  # of tensors, in wire form
    bytes_received: Mapping[PeerID, int] = field(default_factory=dict)
    resets: Mapping[PeerID, int] = field(default_factory=dict)  # lanes that broke, and were resumed or given up
    excluded: tuple[Exclusion, ...] = ()  # also this peer itself, if earlier rounds went without it


class AllreduceException(P2PAvgError):
    """A step failed, and the tensors are untouched."""

    def __init__(self, message: str = "", report: RoundReport | None = None) -> None:
        super().__init__(message)
        self.report = report or RoundReport()


class MatchmakingException(AllreduceException):
    """A step found no group, or was refused one."""
