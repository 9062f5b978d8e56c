"""What a step tells of itself, whether it worked or not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from p2pavg.errors import P2PAvgError
from p2pavg.matchmaking.exclusion import Exclusion
from p2pavg.net.identity import PeerID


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
