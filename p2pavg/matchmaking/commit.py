"""Whether a round is applied: pure functions of what its members have said.

1. With `ready` from every member, the coordinator commits. If one is lost, fails or withdraws first, it aborts.
2. A member that loses the coordinator stops listening to it, *holds* its staged result, and asks the next one.
3. The next one *awaits* every live member of that round. If one applied it, the holders do too. Otherwise they drop it.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from p2pavg.errors import Reason
from p2pavg.matchmaking.messages import Round, RoundMark, Seat, Status
from p2pavg.matchmaking.report import Exclusion, Phase, exclude
from p2pavg.net.link import Fault


class Witness(NamedTuple):
    """What the coordinator knows of one member of a round."""

    status: Status | None
    loss: Fault | None  # it is gone, or has been silent for `peer_timeout`
    fading: Fault | None = None  # the same, for most of that time


class Outcome(NamedTuple):
    commit: bool
    excluded: tuple[Exclusion, ...] = ()


def judge(round_: Round, witnesses: Mapping[int, Witness], *, entry_overdue: bool) -> Outcome | None:
    """The verdict on a round that this coordinator runs, or None to wait."""
    statuses = [witnesses[seat.member.mailbox].status for seat in round_.seats]
    if all(status and status.round_id == round_.id and status.ready for status in statuses):
        return Outcome(commit=True)
    faults = [_fault_of(seat, round_, witnesses[seat.member.mailbox], entry_overdue) for seat in round_.seats]
    if any(faults):
        return Outcome(False, tuple(filter(None, faults)))
    for seat, status in zip(round_.seats, statuses, strict=True):
        if status and status.round_id == round_.id and status.failure:
            return Outcome(False, _weigh(seat, status.failure, round_, witnesses))
    if any(status and status.nonce > seat.nonce for seat, status in zip(round_.seats, statuses, strict=True)):
        return Outcome(commit=False)  # it turned to another coordinator before the round reached it
    return None


def _fault_of(seat: Seat, round_: Round, witness: Witness, entry_overdue: bool) -> Exclusion | None:
    status, contact = witness.status, seat.member.contact
    entered = status is not None and status.round_id == round_.id
    if status and status.declined and status.declined_at >= seat.nonce:
        return status.declined
    if witness.loss:
        return exclude(contact, Phase.COMMIT if status and entered and status.ready else Phase.ALLREDUCE, *witness.loss)
    if entry_overdue and not entered and not (status and status.nonce > seat.nonce):
        return exclude(contact, Phase.ALLREDUCE, Reason.UNRESPONSIVE, "it never entered the round")
    return None


def _weigh(accuser: Seat, failure: Exclusion, round_: Round, witnesses: Mapping[int, Witness]) -> tuple[Exclusion, ...]:
    """A member got nothing from another. If the coordinator still hears both, the fault is the link's."""
    accused = next((seat for seat in round_.seats if seat.member.contact.peer_id == failure.peer_id), accuser)
    if fading := witnesses[accused.member.mailbox].fading:
        return (exclude(accused.member.contact, Phase.ALLREDUCE, *fading),)
    if accused is accuser or failure.reason is not Reason.UNREACHABLE:
        return (failure,)
    detail = f"it had no working lane to {accused.member}"
    return failure, exclude(accuser.member.contact, Phase.ALLREDUCE, Reason.UNREACHABLE, detail)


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
