"""What a coordinator knows of one member: the evidence on which `awaiting`, `blame` and `commit` decide."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from p2pavg.matchmaking.messages import CallerStatus, Join, Member, Presence, RoundMark, Status
from p2pavg.matchmaking.report import Exclusion
from p2pavg.matchmaking.schema import Schema
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Fault


@dataclass(eq=False)
class Standing:
    """While a group forms. All times are on the coordinator's clock."""

    member: Member
    added: float
    schema: Schema | None = None  # known once it has answered
    presence: Presence | None = None
    applied: RoundMark | None = None
    silent: bool = False  # for `peer_timeout`
    fading: bool = False  # for most of that
    join: Join | None = None  # that is still open
    nonce: int = 0
    arrived: float = 0.0  # when it last began or ended a join
    passed_over: bool = False  # a round has gone without it since then
    busy: bool = False  # in a round, or holding one
    gave_up: Exclusion | None = None  # why, if it has given up a step since its last round
    resting: bool = False  # and hasn't begun another
    caller: CallerStatus = field(default_factory=CallerStatus)
    # What `awaiting.review` makes of the above
    faded: bool = False  # its join doesn't count
    excuse: Exclusion | None = None  # why it won't come to this round

    @property
    def peer_id(self) -> PeerID:
        return self.member.contact.peer_id

    @property
    def triggered_at(self) -> float:
        return math.inf if self.join is None or self.join.triggered is None else self.join.triggered

    @property
    def triggered(self) -> bool:
        return self.triggered_at < math.inf


class Witness(NamedTuple):
    """While its round runs."""

    status: Status | None
    loss: Fault | None  # it is gone, or has been silent for `peer_timeout`
    fading: Fault | None = None  # the same, for most of that time
