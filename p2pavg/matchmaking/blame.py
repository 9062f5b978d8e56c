"""Who is blamed, for what, and what follows from it. Pure: the others report evidence, and carry the verdicts out.

Any time:

1. A member is *lost* if its link has a fault (`net/link.py` proves those), if it stands aside, or if it has been silent
   for `peer_timeout`. After most of that time it is *fading*.
2. A member that knows of its own fault says so, and is believed: a cancel, a timeout, a NaN, or locked tensors.
3. A member that loses its coordinator names it, and one that can't reach the coordinator is named itself.
4. Nobody else can tell whose path drops large packets, since the messages about it stall too. So a member whose lane or
   connection has stalled tries its path with a few peers. If all of them fail, it *stands aside* until the path mends.

Before a round:

5. Where schemas differ, all are refused but the camp with the highest stake, then the most members, the most rounds and
   seniority. So is the second holder of an identity, and the largest gather data of a group that has too much.
6. A round names those who were awaited in vain, the lost among those who had joined or were in the last one, the
   refused, and whomever the step's aborts have named. A trainer of the last one that has finished or failed has left.

In a round:

7. A member *accuses* an owner whose lane is silent or keeps breaking, and a contributor whose part holds a strip up or
   who keeps breaking the protocol. It also accuses one whose gather data it can't read.
8. The coordinator aborts for a member that is lost, has given up, or never enters the round. Failing that, it aborts
   for an accusation. A fading accused is at fault alone. If it hears both ends of a lane, it names both as unreachable.

After an abort:

9. Both ends of a failed lane stay in, but own no share for `AVOID_SECONDS`, while others can.
10. A member that `MAX_ABORTS` aborts of one step name has its retry refused. A new step of it sits out unless needed.
11. A member's accusations lapse once the others of its round have committed a later one: it was the one cut off.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from p2pavg.errors import Reason
from p2pavg.matchmaking.messages import MAX_EXCLUSIONS, MAX_GATHER_TOTAL, Join, Member, Round, RoundMark, Seat
from p2pavg.matchmaking.report import ExchangeError, Exclusion, Phase, exclude
from p2pavg.matchmaking.standing import Standing, Witness
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Fault

FADING = 0.6  # of `peer_timeout`: longer than any gap between heartbeats
LOCK_PATIENCE = 0.9  # of the others' patience, so that a member names the true cause before they guess at one
ENOUGH_WITNESSES, MOST_WITNESSES = 2, 3  # of a path, that answer
MAX_FRUITLESS_RESETS = 32  # of the lanes to one owner, with no whole frame between them
MAX_VIOLATIONS = 3  # by one contributor, likewise. A path may garble a frame now and then
AVOID_SECONDS = 600.0
MAX_ABORTS = 2
_NEVER = -1  # as the number of a round


@dataclass(frozen=True)
class Timeouts:
    """How long a lane may carry nothing."""

    sender: float
    reducer: float

    @property
    def keepalive(self) -> float:
        return self.reducer / 10


# Any time: rules 1 to 4


def for_silence(seconds: float, patience: float, *, connected: bool) -> Fault | None:
    if seconds < patience:
        return None
    if connected:
        return Fault(Reason.UNRESPONSIVE, f"silent for {seconds:.0f} s: it is frozen, or its network is cut")
    return Fault(Reason.DISCONNECTED, f"its connection closed, and nothing has come for {seconds:.0f} s")


def lost_coordinator(coordinator: Member, loss: Fault | None, phase: Phase) -> Exclusion | None:
    """A member has turned away from it in that phase. With no `loss` in a round, it has begun a new term."""
    if phase is not Phase.MATCHMAKING:
        stalled = Fault(Reason.UNRESPONSIVE, "it stalled while it coordinated the round")
        return exclude(coordinator.contact, phase, *(loss or stalled))
    # Between rounds a silent coordinator is only passed over. The next one awaits it like any straggler.
    return exclude(coordinator.contact, phase, *loss) if loss and loss.reason is not Reason.UNRESPONSIVE else None


def stranded(member: Member, coordinator: Member, seconds: float, peer_timeout: float) -> Exclusion | None:
    """It has asked a former coordinator for that long, which a handover explains only for a while."""
    if seconds < FADING * peer_timeout:
        return None
    detail = f"it has no connection to the coordinator, {coordinator}"
    return exclude(member.contact, Phase.MATCHMAKING, Reason.UNREACHABLE, detail)


def path_stalls_connection(lifetime: float, peer_timeout: float) -> bool:
    """A connection that a large message has stalled is replaced. Any sooner, and that wasn't for silence."""
    return lifetime > peer_timeout / 2


def has_tried_enough(passed: int, failed: int, *, aside: bool) -> bool:
    return max(passed, failed) >= ENOUGH_WITNESSES if aside else passed > 0 or failed >= MOST_WITNESSES


def stands_aside(passed: int, failed: int, *, aside: bool) -> bool:
    """The counts are of peers that answer, and with which large packets did or didn't pass."""
    return failed > passed if aside else failed >= ENOUGH_WITNESSES and not passed


# Before a round: rules 5 and 6


def mismatches(live: Sequence[Standing]) -> dict[int, Exclusion]:
    """By mailbox, the members whose schema gives way."""
    camps: dict[bytes, list[Standing]] = {}
    for each in live:
        if each.schema:
            camps.setdefault(each.schema.digest, []).append(each)
    refused = {}
    if len(camps) > 1:
        model = max(camps.values(), key=_strength)[0]
        for odd in (each for camp in camps.values() if camp[0] is not model for each in camp):
            if odd.schema and model.schema:
                difference = odd.schema.first_difference(str(odd.member), model.schema, str(model.member))
                refused[odd.member.mailbox] = _mismatch(odd, difference)
    return refused


def _strength(camp: Sequence[Standing]) -> tuple[int, int, int]:
    stake = max(each.presence.stake if each.presence else 0 for each in camp)
    votes = sum(not _was_refused(each) for each in camp)  # one that has raised may stay alive, as in a notebook
    return stake, votes, max(each.applied.number if each.applied else 0 for each in camp)


def _was_refused(standing: Standing) -> bool:
    return standing.resting and standing.gave_up is not None and standing.gave_up.reason is Reason.SCHEMA_MISMATCH


def _mismatch(odd: Standing, detail: str) -> Exclusion:
    return exclude(odd.member.contact, Phase.MATCHMAKING, Reason.SCHEMA_MISMATCH, detail)


def mismatches_stand_at(live: Sequence[Standing], odd: Mapping[int, Exclusion]) -> float:
    """When to refuse their joins if no group closes. While members are arriving, a minority may become the majority."""
    joins = [each.join for each in live if each.join and each.member.mailbox in odd]
    if not joins:
        return math.inf
    settled = max(each.added for each in live) + max(join.terms.min_time for join in joins)
    return min([settled, *(join.deadline for join in joins if join.deadline is not None)])


def new_mismatches(live: Sequence[Standing], odd: Mapping[int, Exclusion]) -> list[Exclusion]:
    """Those for a round to name. A trainer that has raised isn't named again."""
    told = {each.member.mailbox for each in live if each.presence and _was_refused(each)}
    return [why for mailbox, why in odd.items() if mailbox not in told]


def unfit(live: Sequence[Standing]) -> dict[int, Exclusion]:
    """By mailbox, the joins to refuse at once."""
    joins = [each.join for each in live if each.join]
    offenders, refused = repeat_offenders(joins), {}
    last_named = {exclusion.peer_id: exclusion for join in joins for exclusion in join.excluded}
    holders: dict[PeerID, Standing] = {}
    for each in live:
        contact = each.member.contact
        if each.join is None:
            continue
        if each.join.comeback and contact.peer_id in offenders:  # a new step, or a restart, begins afresh
            refused[each.member.mailbox] = last_named[contact.peer_id]
        elif (holder := holders.setdefault(contact.peer_id, each)) is not each:
            detail = f"its identity is in use by {holder.member}"
            refused[each.member.mailbox] = exclude(contact, Phase.MATCHMAKING, Reason.UNREACHABLE, detail)
    return refused


def overweight(members: Sequence[Standing]) -> dict[int, Exclusion]:
    """By mailbox, the member with the most `gather` data, if the group's is more than one message can carry."""
    sizes = [len(each.join.gather) if each.join else 0 for each in members]
    if sum(sizes) <= MAX_GATHER_TOTAL:
        return {}
    largest = members[sizes.index(max(sizes))]
    detail = f"the group's gather data is over its limit of {MAX_GATHER_TOTAL} bytes, and its {max(sizes)} are the most"
    return {largest.member.mailbox: _mismatch(largest, detail)}


def absence(standing: Standing) -> Exclusion:
    """The name for a live member that hasn't come."""
    contact = standing.member.contact
    if standing.excuse:
        return standing.excuse
    if standing.schema is None:
        reason = Reason.UNREACHABLE if standing.silent else Reason.STRAGGLER  # or it is only just starting
        return exclude(contact, Phase.MATCHMAKING, reason, "it hasn't answered the coordinator yet")
    detail = "it didn't trigger its step in time" if standing.join else "it didn't call step in time"
    if standing.faded:
        detail = "it called step, but then fell silent"
    elif standing.silent:
        detail += "; it is silent, so it may be frozen"
    elif standing.caller.elsewhere:
        detail += f"; it was waiting under {standing.caller.elsewhere!r}"
    return exclude(contact, Phase.MATCHMAKING, Reason.STRAGGLER, detail)


def retirement(standing: Standing) -> Exclusion:
    """The name for a trainer of the last round that no longer wants to be awaited."""
    return exclude(standing.member.contact, Phase.MATCHMAKING, Reason.LEFT, "its training has finished, or failed")


def left_out(members: Sequence[Standing], causes: Iterable[Exclusion]) -> tuple[Exclusion, ...]:
    """One cause for each peer that a round goes without. The later it stands, the closer it is to the event."""
    carried = [exclusion for each in members if each.join for exclusion in each.join.excluded]
    seated = {each.peer_id for each in members}
    excluded = {each.peer_id: each for each in (*causes, *carried) if each.peer_id not in seated}
    return tuple(excluded.values())[:MAX_EXCLUSIONS]


def unexplained(
    round_: Round, previous: RoundMark | None, account_for: Callable[[int], Exclusion | None]
) -> list[Exclusion]:
    """A member's own account of those in its `previous` round that are gone, and that a new coordinator never knew."""
    if previous is None or previous.id != round_.parent:
        return []
    known = {*(seat.member.contact.peer_id for seat in round_.seats), *(each.peer_id for each in round_.excluded)}
    losses = map(account_for, sorted(previous.nonces.keys() - round_.mark.nonces.keys()))
    return [each for each in losses if each and each.peer_id not in known]


# In a round: rules 7 and 8


def accuse(accuser: Member, accused: Member, detail: str) -> ExchangeError:
    """From a lane's end a dead peer and a dead link look alike. The coordinator tells them apart."""
    return ExchangeError(exclude(accused.contact, Phase.ALLREDUCE, Reason.UNREACHABLE, f"{accuser} {detail}"))


def culprits(round_: Round, witnesses: Mapping[int, Witness], age: float, peer_timeout: float) -> tuple[Exclusion, ...]:
    """Those for whom to abort a round that began `age` seconds ago."""
    overdue = age > 2 * peer_timeout + round_.delivery_time
    faults = [_fault_of(seat, round_, witnesses[seat.member.mailbox], overdue) for seat in round_.seats]
    if any(faults):
        return tuple(filter(None, faults))
    for seat in round_.seats:
        status = witnesses[seat.member.mailbox].status
        if status and status.round_id == round_.id and status.failure:
            return _weigh(seat, status.failure, round_, witnesses)
    return ()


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


# After an abort: rules 9 to 11


class FailedLanes:
    """The members to which this one's lanes have failed lately."""

    def __init__(self, own: PeerID, timeouts: Timeouts) -> None:
        self._own, self._timeouts = own, timeouts
        self._avoided: dict[int, tuple[int, float]] = {}  # by mailbox: since which round, until when

    def avoided(self, now: float) -> dict[int, int]:
        """By mailbox, the number of the last round in which a lane to that member failed."""
        self._avoided = {mailbox: entry for mailbox, entry in self._avoided.items() if entry[1] > now}
        return {mailbox: round_number for mailbox, (round_number, _) in self._avoided.items()}

    def on_abort(
        self,
        round_: Round,
        named: Sequence[Exclusion],
        accused: PeerID | None,
        silences: Mapping[int, float],
        now: float,
    ) -> None:
        """`accused` is by this member. `silences` are of its lanes when the round ended, by their owner's mailbox."""
        if not (ends := cut_ends(named)):
            return
        timeouts = self._timeouts
        mailboxes = {seat.member.contact.peer_id: seat.member.mailbox for seat in round_.seats}
        failed = [mailbox for mailbox, seconds in silences.items() if seconds > timeouts.reducer / 2]
        # One whose part didn't come may still be a fine owner, if the lane to it was lively.
        lively = min(3 * timeouts.keepalive, timeouts.sender / 2)
        if accused and accused in ends and silences.get(mailboxes[accused], lively) >= lively:
            failed.append(mailboxes[accused])
        if not failed and named[0].peer_id == self._own:  # its data doesn't reach an accuser that it hears
            failed = [mailboxes[each] for each in sorted(ends - {self._own}) if each in mailboxes]
        self._avoided |= dict.fromkeys(failed, (round_.number, now + AVOID_SECONDS))


def cut_ends(named: Iterable[Exclusion]) -> set[PeerID]:
    """The ends of the lane for which a round was aborted. Each of them doubts its own path."""
    return {each.peer_id for each in named if each.reason is Reason.UNREACHABLE}


def least_troubled(joins: Sequence[tuple[Member, Join]], willing: Sequence[int]) -> list[int]:
    """Of these indices, the ones to own shares: those that all have reached, and whose trouble may have mended."""
    mailboxes = [member.mailbox for member, _ in joins]
    # The last round in which a lane failed to each member, and from it.
    inward, outward = dict.fromkeys(mailboxes, _NEVER), dict.fromkeys(mailboxes, _NEVER)
    for member, join in joins:
        for target, number in join.unreachable:
            if target in inward:
                inward[target] = max(inward[target], number)
                outward[member.mailbox] = max(outward[member.mailbox], number)
    trouble = [(inward[each] > _NEVER, max(inward[each], outward[each]), inward[each]) for each in mailboxes]
    least = min((trouble[index] for index in willing), default=None)
    return [index for index in willing if trouble[index] == least]


def at_fault(joins: Iterable[Join]) -> set[PeerID]:
    """The peers that these steps' aborts have named. Two members that had no lane between them are both fine."""
    return {each.peer_id for join in joins for each in join.excluded if each.reason is not Reason.UNREACHABLE}


def repeat_offenders(joins: Iterable[Join]) -> set[PeerID]:
    """The peers that `MAX_ABORTS` aborts of one step have named."""
    counts: Counter[PeerID] = Counter()
    for join in joins:
        if join.excluded:
            counts |= Counter(each.peer_id for each in join.excluded)
    return {peer_id for peer_id, count in counts.items() if count >= MAX_ABORTS}


def without_old_blame(standing: Standing, live: Sequence[Standing]) -> Standing:
    """One that was cut off blames those who went on without it. They aren't regrouping, and must be awaited."""
    if (join := standing.join) is None or not join.comeback:
        return standing
    later = {mark.id: mark for each in live if (mark := each.applied) and mark.number >= join.aborted}
    seated = {mailbox for mark in later.values() for mailbox in mark.nonces}.intersection(join.comeback)
    if not seated:
        return standing
    moved_on = {each.peer_id for each in live if each.member.mailbox in seated}
    # Each only once: as a repeat offender, it or another latecomer would sit out for as long as this step lasts.
    excluded = {each.peer_id: each for each in join.excluded if each.peer_id not in moved_on}
    return dataclasses.replace(standing, join=replace(join, comeback=(), excluded=tuple(excluded.values())))
