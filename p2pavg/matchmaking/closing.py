"""When a group closes, and with whom: a pure function of joins, roster and time, which returns its reason.

1. Enough triggered joins for `target_size` close at once.
2. Otherwise the roster must have been stable for `min_time`, and absent members are awaited: those of the previous
   round for `straggler_timeout`, others for `min_time`, those that cancelled not at all. The earliest deadline cuts
   this short. After an abort only that round's members are awaited.
3. The group is then *assembled*, and missing triggers are awaited for `straggler_timeout`.
4. A roster that fits in one group has one sequence of rounds: no group closes while another is at work, or without a
   member of the newest round while one is alive.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from p2pavg.errors import Reason
from p2pavg.matchmaking.exclusion import Exclusion, Phase, exclude
from p2pavg.matchmaking.messages import Join, Member, Progress, RoundMark, Terms
from p2pavg.matchmaking.schema import Schema
from p2pavg.net.identity import PeerID

MAX_NAMED = 8  # in one sentence
ANSWER_SECONDS = 3.0  # for a member to find its coordinator
MAX_ABORTS = 2  # that name one peer, in one step


@dataclass(eq=False)
class Standing:
    """What the coordinator knows of a live member. All times are on its own clock."""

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
    passed_over: bool = False  # a round has already gone without this very join
    progress: Progress | None = None

    @property
    def triggered(self) -> bool:
        return self.join is not None and self.join.triggered is not None


@dataclass(frozen=True)
class Close:
    members: list[Standing]
    absent: list[Exclusion]
    previous: RoundMark | None  # only where there is one sequence of rounds


@dataclass(frozen=True)
class Wait:
    reason: str
    until: float = math.inf  # when the decision changes even if nothing happens
    assembled: bool = False
    missing: Sequence[Exclusion] = ()
    settling: bool = False


def names(members: Iterable[Standing]) -> str:
    listed = [str(each.member) for each in members]
    more = f" and {len(listed) - MAX_NAMED} more" if len(listed) > MAX_NAMED else ""
    return ", ".join(listed[:MAX_NAMED]) + more


def merge_terms(joins: Iterable[Join]) -> Terms:
    """Where members disagree, the most patient one wins, and the smallest target."""
    given = [join.terms for join in joins]
    min_size = max(terms.min_size for terms in given)
    target = min((terms.target_size for terms in given if terms.target_size), default=None)
    return Terms(
        target and max(target, min_size),
        min_size,
        max(terms.min_time for terms in given),
        max(terms.straggler_timeout for terms in given),
        max((terms.expected for terms in given if terms.expected), default=None),
    )


def repeat_offenders(joins: Iterable[Join]) -> set[PeerID]:
    """The peers that `MAX_ABORTS` aborts of one step have named."""
    counts: Counter[PeerID] = Counter()
    for join in joins:
        if join.excluded:
            counts |= Counter(each.peer_id for each in join.excluded)
    return {peer_id for peer_id, count in counts.items() if count >= MAX_ABORTS}


def decide(live: Sequence[Standing], now: float, *, has_bits: bool, registered: int) -> Close | Wait:
    """`live` are the members of one group key and schema, at least one with a join; `registered` counts all."""
    return _Group(live, now, has_bits, registered).decide()


class _Group:
    def __init__(self, live: Sequence[Standing], now: float, has_bits: bool, registered: int) -> None:
        self.live, self.now, self.has_bits, self.registered = live, now, has_bits, registered
        self.joined = sorted((each for each in live if each.join), key=lambda each: each.join.since if each.join else 0)
        self.joins = [each.join for each in self.joined if each.join]
        self.terms = merge_terms(self.joins)
        # One that keeps failing and stepping anew would starve the others, so it sits out unless they need it.
        offenders = repeat_offenders(self.joins)
        sound = [each for each in self.joined if each.member.contact.peer_id not in offenders]
        if offenders and not self._shortfall(sound):
            self.joined, self.joins = sound, [each.join for each in sound if each.join]
        self.ready = [each for each in self.joined if each.triggered]
        self.single = not has_bits and len(live) <= (self.terms.target_size or math.inf)
        # Two members that had no lane between them are both fine, and are wanted back.
        self.dropped = {e.peer_id for join in self.joins for e in join.excluded if e.reason is not Reason.UNREACHABLE}
        self.dropped |= offenders
        present = {each.member.mailbox for each in self.joined}
        counted = [e for e in live if e.member.mailbox in present or e.member.contact.peer_id not in self.dropped]
        self.comeback = {mailbox for join in self.joins for mailbox in join.comeback}
        if self._shortfall([each for each in counted if each.member.mailbox in self.comeback]):
            self.comeback = set()  # too few are left of that round, so this is a search like any other
        self.newest = max((each.applied for each in live if each.applied), key=lambda m: m.recency, default=None)
        # If every member of the newest round has just failed, the others continue its sequence without them.
        self.current = [each for each in counted if not self.single or each.applied == self.newest] or counted
        self.regrouping = any(each.gave_up for each in self.joined)
        self.first_round = self.newest is None and not self.comeback and self.terms.expected is not None

    def decide(self) -> Close | Wait:
        if obstacle := self._obstacle():
            return obstacle
        target = self.terms.target_size
        if target and len(self.ready) >= target and not self._shortfall(self.ready):
            chosen = self.ready[:target]
            if self._shortfall(chosen):
                chosen[-1] = next(each for each in self.ready if each.member.serves)
            return self._close(chosen)
        if shortfall := self._shortfall(self.joined):
            absent = self._absent(self.joined)
            tail = f"; no step yet from {names(absent)}" if absent else "; no other live averager has this prefix"
            return self._wait(shortfall + tail, absent)
        if not (target and len(self.joined) >= target) and (wait := self._await_roster()):
            return wait
        return self._await_triggers() or self._close(self.ready)

    def _obstacle(self) -> Wait | None:
        if self.first_round and self.registered < (self.terms.expected or 0):
            count = f"{self.registered} of the {self.terms.expected} expected peers"
            return Wait(f"only {count} have come: {names(self.live)}")
        return self._keep_one_sequence() if self.single else None

    def _keep_one_sequence(self) -> Wait | None:
        if busy := [each for each in self.live if each.busy and not each.silent]:
            return Wait(f"a round is under way among {names(busy)}; this step enters the next one")
        if not any(each.join for each in self.current):
            reason = f"this peer missed the last round, and enters the next one of {names(self.current)}"
            return self._wait(reason, self.current)
        return None

    def _shortfall(self, members: Sequence[Standing]) -> str | None:
        if len(members) < self.terms.min_size:
            return f"{len(members)} of the {self.terms.min_size} peers that a group needs"
        if len(members) > 1 and not any(each.member.serves for each in members):
            return "a group needs one dialable peer that isn't in client mode, and has none"
        return None

    def _await_roster(self) -> Wait | None:
        terms, start = self.terms, self.joins[0].since
        # A latecomer's deadline may have passed while it waited for an earlier round.
        viable = self._viable_since()
        deadlines = [(each, each.join.deadline) for each in self.joined if each.join and each.join.deadline is not None]
        deadline = min((at for each, at in deadlines if at >= viable or each in self.current), default=math.inf)
        if self.now >= deadline:
            return None
        limits = [(self._awaited_until(each), each) for each in self._absent(self.joined)]
        if awaited := [each for until, each in limits if until > self.now]:
            until = min(deadline, *(until for until, _ in limits if until > self.now))
            return self._wait(f"no step yet from {names(awaited)}", awaited, until)
        stable = max(each.added for each in self.live) + terms.min_time
        if self.has_bits:  # members that will come to this key are still on others
            stable = max(stable, self._viable_since() + terms.min_time)
        stable = min(stable, start + max(terms.straggler_timeout, terms.min_time))  # however many keep coming
        if stable > self.now and not self.comeback:
            reason = f"all of {names(self.live)} are here, but others may be starting"
            return Wait(reason, min(stable, deadline), settling=True)
        return None

    def _awaited_until(self, absent: Standing) -> float:
        terms, mailbox = self.terms, absent.member.mailbox
        # One that timed out is likely to step again. So is any, if others that gave up are already back.
        returning = absent.declined and (absent.declined.reason is Reason.STRAGGLER or self.regrouping)
        excused = absent.declined and (self.comeback or not returning)
        if excused or absent.member.contact.peer_id in self.dropped:
            return -math.inf
        if self.comeback:
            back = min(each.arrived for each in self.joined if each.join and each.join.comeback)
            return back + terms.straggler_timeout if mailbox in self.comeback and not absent.silent else -math.inf
        if self.first_round or (self.single and self.newest and mailbox in self.newest.nonces):
            return self._straggler_limit()
        if absent.silent:
            return -math.inf
        heads = [join.lineage.head for join in self.joins if join.lineage]
        if absent.progress and absent.progress.tracking in heads:  # an optimizer that has joined since the last round
            return self._straggler_limit()
        scheduled = min((join.scheduled for join in self.joins if join.scheduled is not None), default=-math.inf)
        settling = terms.min_time if absent.schema else max(terms.min_time, ANSWER_SECONDS)
        return max(self._viable_since() + terms.min_time, absent.added + settling, scheduled)

    def _viable_since(self) -> float:
        """When the join came that made a group possible at all."""
        enough = sorted(each.arrived for each in self.joined)[self.terms.min_size - 1]
        return max(enough, min(each.arrived for each in self.current if each.join))

    def _straggler_limit(self, patience: float | None = None) -> float:
        # A latecomer's long wait doesn't count against the others, and those who come together get in together.
        first = min((_triggered_at(each) for each in self.current), default=math.inf)
        if self.first_round:
            first = max(first, *(each.added for each in self.live))
        grace = min(self.terms.min_time, self.terms.straggler_timeout)
        return max(
            first + (self.terms.straggler_timeout if patience is None else patience), self._viable_since() + grace
        )

    def _await_triggers(self) -> Wait | None:
        late = [each for each in self.joined if not each.triggered]
        if not late:
            return None
        if self.comeback and not self._shortfall(self.ready) and any(each.triggered for each in self.current):
            if not any(each.member.mailbox in self.comeback for each in late):
                return None
        reason = f"no trigger yet from {names(late)}"
        until = self._straggler_limit(self.terms.min_time if all(each.passed_over for each in late) else None)
        if self._shortfall(self.ready) or until == math.inf:
            # No group can go on without them. Past the limit it no longer counts as found, so that timeouts apply.
            until = min(map(_triggered_at, self.joined)) + self.terms.straggler_timeout
            if until <= self.now:
                return self._wait(reason, late)
        return self._wait(reason, late, until, assembled=True) if until > self.now else None

    def _absent(self, present: Sequence[Standing]) -> list[Standing]:
        mailboxes = {each.member.mailbox for each in present}
        return [each for each in self.live if each.member.mailbox not in mailboxes]

    def _wait(
        self, reason: str, missing: Sequence[Standing], until: float = math.inf, *, assembled: bool = False
    ) -> Wait:
        if silent := [each for each in missing if each.silent]:
            reason += f"; {names(silent)} may be frozen"
        if paused := [each for each in missing if each.progress and each.progress.paused]:
            reason += f"; {names(paused)} announced a pause, as for a checkpoint"
        return Wait(reason, until, assembled, [_absence(each) for each in missing])

    def _close(self, members: list[Standing]) -> Close:
        members = sorted(members, key=lambda each: (each.join and each.join.seat_key, each.member.contact.peer_id))
        if not self.single:
            return Close(members, [], None)
        # One that has been silent since before the last round was named then.
        last = self.newest.nonces if self.newest else {}
        absent = [each for each in self._absent(members) if not each.silent or each.member.mailbox in last or not last]
        return Close(members, [_absence(each) for each in absent], self.newest)


def _triggered_at(standing: Standing) -> float:
    return math.inf if standing.join is None or standing.join.triggered is None else standing.join.triggered


def _absence(standing: Standing) -> Exclusion:
    if standing.declined:
        return standing.declined
    if standing.schema is None:
        reason = Reason.UNREACHABLE if standing.silent else Reason.STRAGGLER  # or it is only just starting
        return exclude(standing.member.contact, Phase.MATCHMAKING, reason, "it hasn't answered the coordinator yet")
    detail = "it didn't trigger its step in time" if standing.join else "it didn't call step in time"
    if standing.faded:
        detail = "it called step, but then fell silent"
    frozen = "; it is silent, so it may be frozen" if standing.silent and not standing.faded else ""
    return exclude(standing.member.contact, Phase.MATCHMAKING, Reason.STRAGGLER, detail + frozen)
