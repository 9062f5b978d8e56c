"""What a coordinator knows of one member, and the words for its absence."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from p2pavg.errors import Reason
from p2pavg.matchmaking.messages import Join, Member, Presence, RoundMark
from p2pavg.matchmaking.report import Exclusion, Phase, exclude
from p2pavg.matchmaking.schema import Schema
from p2pavg.net.identity import PeerID
from p2pavg.reminders import listed


@dataclass(eq=False)
class Standing:
    """All times are on the coordinator's clock."""

    member: Member
    added: float
    schema: Schema | None = None
    join: Join | None = None
    arrived: float = 0.0  # when that join, or its trigger, came here
    applied: RoundMark | None = None
    busy: bool = False  # in a round, or holding one
    silent: bool = False  # for `peer_timeout`
    declined: Exclusion | None = None  # why it gave up the step that was meant for this round
    faded: bool = False  # it has joined, but has been too quiet since for that to count
    gave_up: bool = False  # on any step since its last round
    refused: bool = False  # its last step was, for its schema, and it hasn't tried again
    passed_over: bool = False  # a round has already gone without this very join
    presence: Presence | None = None
    elsewhere: str = ""  # another prefix, under which it waits for somebody
    blocked: bool = False
    yields_to: tuple[PeerID, ...] = ()

    @property
    def triggered_at(self) -> float:
        return math.inf if self.join is None or self.join.triggered is None else self.join.triggered

    @property
    def triggered(self) -> bool:
        return self.triggered_at < math.inf

    @property
    def absence(self) -> Exclusion:
        contact = self.member.contact
        if self.declined:
            return self.declined
        if self.schema is None:
            reason = Reason.UNREACHABLE if self.silent else Reason.STRAGGLER  # or it is only just starting
            return exclude(contact, Phase.MATCHMAKING, reason, "it hasn't answered the coordinator yet")
        detail = "it didn't trigger its step in time" if self.join else "it didn't call step in time"
        if self.faded:
            detail = "it called step, but then fell silent"
        elif self.silent:
            detail += "; it is silent, so it may be frozen"
        elif self.elsewhere:
            detail += f"; it was waiting under {self.elsewhere!r}"
        return exclude(contact, Phase.MATCHMAKING, Reason.STRAGGLER, detail)


def names(members: Iterable[Standing]) -> str:
    return listed(each.member for each in members)


def excuses(missing: Iterable[Standing]) -> str:
    """What is known of why they haven't come, to follow a sentence that names them."""
    members, text = list(missing), ""
    if silent := [each for each in members if each.silent]:
        text += f"; {names(silent)} may be frozen"
    if paused := [each for each in members if each.presence and each.presence.paused]:
        text += f"; {names(paused)} announced a pause, as for a checkpoint"
    if stuck := [each for each in members if each.elsewhere and not each.silent]:
        text += (
            f"; {listed(f'{each.member} is itself waiting under {each.elsewhere!r}' for each in stuck)}. If one loop "
            "makes both calls, peers have reached them in different orders, and wait for each other until a timeout"
        )
    return text
