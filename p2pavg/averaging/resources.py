"""What an averager's steps share, and what one step leaves for the next."""

from __future__ import annotations

from dataclasses import dataclass, field

from p2pavg.allreduce.butterfly import Butterfly
from p2pavg.allreduce.payload import Payload
from p2pavg.allreduce.planner import LONG_RTT
from p2pavg.averaging.report import RoundReport
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.matchmaking.matchmaker import Matchmaker
from p2pavg.matchmaking.messages import Capacity
from p2pavg.matchmaking.peer import RemotePeer

AVOID_SECONDS = 600.0  # for how long a member to which a lane failed is given no share


@dataclass
class Resources:
    settings: Settings
    matchmaker: Matchmaker
    butterfly: Butterfly
    payload: Payload
    lock: TensorLock
    last_round: RoundReport | None = None
    seat_key: bytes = b""  # for the next step's join
    _avoided: dict[int, tuple[int, float]] = field(default_factory=dict)  # by mailbox: since which round, until when

    def capacity(self) -> Capacity:
        declared = self.settings.bandwidth
        bandwidth = self.butterfly.bandwidth.estimate if declared is None else declared * 1e6 / 8
        size = self.payload.offsets[-1]
        return Capacity(bandwidth, declared is not None, self.settings.auxiliary, self._round_trip(), size)

    def _round_trip(self) -> float | None:
        if not isinstance(leader := self.matchmaker.leader, RemotePeer):
            return 0.0 if leader else None
        if leader.link.least_rtt >= LONG_RTT:
            leader.link.ping()  # earlier pings may have queued behind tensors, and between rounds there are none
        return leader.link.least_rtt if leader.link.rtt is not None else None

    def avoid(self, mailbox: int, round_number: int) -> None:
        self._avoided[mailbox] = round_number, self.matchmaker.node.pulse.now() + AVOID_SECONDS

    def avoided(self) -> dict[int, int]:
        """By mailbox, the number of the last round in which a lane to that member failed."""
        now = self.matchmaker.node.pulse.now()
        self._avoided = {mailbox: entry for mailbox, entry in self._avoided.items() if entry[1] > now}
        return {mailbox: round_number for mailbox, (round_number, _) in self._avoided.items()}
