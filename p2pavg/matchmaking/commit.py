"""Whether a round is applied: pure functions of what its members have said.

1. With `ready` from every member, the coordinator commits. If `blame` finds a culprit first, it aborts.
2. A member that loses the coordinator stops listening to it, *holds* its staged result, and asks the next one.
3. The next one *awaits* every live member of that round. If one applied it, the holders do too. Otherwise they drop it.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from p2pavg.matchmaking import blame
from p2pavg.matchmaking.messages import Round, RoundMark, Status
from p2pavg.matchmaking.report import Exclusion
from p2pavg.matchmaking.standing import Witness


class Outcome(NamedTuple):
    commit: bool
    excluded: tuple[Exclusion, ...] = ()


def judge(round_: Round, witnesses: Mapping[int, Witness], age: float, peer_timeout: float) -> Outcome | None:
    """The verdict on a round that this coordinator began `age` seconds ago, or None to wait."""
    statuses = [witnesses[seat.member.mailbox].status for seat in round_.seats]
    if all(status and status.round_id == round_.id and status.ready for status in statuses):
        return Outcome(commit=True)
    if culprits := blame.culprits(round_, witnesses, age, peer_timeout):
        return Outcome(False, culprits)
    if any(status and status.nonce > seat.nonce for seat, status in zip(round_.seats, statuses, strict=True)):
        return Outcome(commit=False)  # it turned to another coordinator before the round reached it
    return None


def undecided(held: RoundMark, witnesses: Mapping[int, Witness]) -> list[int]:
    """The live members that may yet hear a verdict on `held` from another coordinator."""

    def is_done(mailbox: int, status: Status | None) -> bool:
        if status is None or status.nonce <= held.nonces[mailbox]:
            return False
        return status.following or status.held is None or status.held.id != held.id

    return [m for m in held.nonces if not witnesses[m].loss and not is_done(m, witnesses[m].status)]


def recover(held: RoundMark, witnesses: Mapping[int, Witness], applied: Container[bytes]) -> Outcome | None:
    """The verdict on a round whose coordinator was lost, or None to wait."""
    if held.id in applied:
        return Outcome(commit=True)
    return None if undecided(held, witnesses) else Outcome(commit=False)
