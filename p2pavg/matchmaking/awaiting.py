"""Who is awaited, for how long, and so when a group closes. Pure: a decision returns its reason.

A group:

1. A roster that fits in one group has one sequence of rounds. No group closes while another is at work, or without a
   *current* member while one is left: one of the newest round or, among trainers, one with the leading key.
   Of two rounds with one number, as after a cut, the newest is the one that more members have applied.
2. A group needs `min_size` members and one that can own a share. Peers that have found no route to each other don't
   make one of several groups by themselves. While no live member has applied a round, a group also awaits `expected`
   members in the roster, for `expected_timeout` from the first trigger or until the earliest deadline. Those who have
   come by then are awaited as stragglers, with that timeout.
3. Enough triggered joins for `target_size` close it at once.
4. Otherwise the absent are awaited, and the roster must have been stable for `min_time`. The earliest deadline of a
   join cuts both short. Newcomers prolong the second for `straggler_timeout` at most, and among trainers neither. Once
   trainers have had a round there is no second wait, since a newcomer has to download their state first.
5. The group is then *assembled*. A missing trigger is awaited as a straggler, but for only one round.
   A retry awaits neither a stable roster nor the trigger of one that wasn't in the aborted round.

An absent member, by the first rule that fits. A *straggler* has `straggler_timeout` from the first trigger of a current
member, and at least `min_time` from the join that made a group possible. The lost aren't awaited (`blame`, rule 1).

6. One that an abort has named isn't awaited. While enough of that round are left, only they are, and of them none that
   has given up. Nor is a silent one, unless the abort named nobody: a handover's new coordinator may just have been cut
   off, and be about to hear it again.
7. One that is silent, and has missed a round already, isn't awaited. A join doesn't count while its member is fading.
8. An averager that has given up its step is excused from one round, unless it timed out or others that gave up are
   back. A member of the newest round, or of an expected first one, is a straggler. Any other has `min_time`, or until
   the scheduled time, unless it is silent. One that hasn't answered the coordinator yet has `ANSWER_SECONDS` for that.
9. Two callers that block under different prefixes, each for the other, would wait in vain. One of them gives way.
10. A trainer is awaited as it declares in its presence. But after the first round, a newcomer with nothing to bring
    isn't: one that has declared nothing yet, has neither stepped nor the leading key, or is silent as it catches up.

What a trainer declares, as its `Bench` finds. Its network thread says so, since that outlives a hung trainer.

11. While it catches up, or if it is auxiliary, always. Once it has failed or finished, never.
12. Until it has stepped, briefly, and only until one round has gone by.
13. From then on, while it has the leading key. So after a round has gone without it, it is *benched* until it steps
    again and catches up.
14. After two such rounds in a row it stays benched, until it comes in time unaided: it is in a round, or it has stepped
    through a whole one's time with no gap that the others wouldn't have waited out.
15. One that missed a round and is too slow for the next comes when it is called, with the steps that it has.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from p2pavg.errors import Reason
from p2pavg.matchmaking import blame
from p2pavg.matchmaking.messages import Awaited, Join, RoundMark, Terms, Waiting
from p2pavg.matchmaking.paths import remoteness
from p2pavg.matchmaking.report import Exclusion
from p2pavg.matchmaking.standing import Standing
from p2pavg.net.identity import PeerID
from p2pavg.reminders import listed

ANSWER_SECONDS = 3.0  # for a member to find its coordinator
STUCK_SECONDS = 2.0  # of a wait, after which the peer's other prefixes hear of it
STRIKES = 2
NOT_AT_ALL = -math.inf


@dataclass(frozen=True)
class Close:
    members: list[Standing]
    absent: list[Exclusion]
    previous: RoundMark | None  # only where there is one sequence of rounds
    too_few: str = ""  # how many have come, if more were expected


@dataclass(frozen=True)
class Wait:
    reason: str
    until: float = math.inf  # when the decision changes even if nothing happens
    assembled: bool = False
    absent: Sequence[Standing] = ()
    settling: bool = False


def review(standing: Standing, now: float, lease: float) -> Standing:
    """What still counts of a member's last word. A cancel is for the round that was forming, not for one long after."""
    if standing.join and standing.fading:
        return dataclasses.replace(standing, join=None, faded=True)
    if standing.resting and not standing.passed_over and now - standing.arrived < lease:
        return dataclasses.replace(standing, excuse=standing.gave_up)
    return standing


class Candidates:
    """Who counts towards a group, out of the live members of one group key and schema. At least one has a join."""

    def __init__(self, live: Sequence[Standing], *, has_bits: bool) -> None:
        self.live, self.has_bits = live, has_bits
        self.joined = sorted((each for each in live if each.join), key=lambda each: each.join.since if each.join else 0)
        self.terms = _merge_terms(_joins(self.joined))
        self.single = not has_bits and len(live) <= (self.terms.target_size or math.inf)  # one sequence of rounds
        offenders = blame.repeat_offenders(_joins(self.joined))
        sound = [each for each in self.joined if each.peer_id not in offenders]
        if offenders and not self.shortfall(sound):
            self.joined = sound
        self.joins = _joins(self.joined)
        self.ready = [each for each in self.joined if each.triggered]
        self.named = blame.at_fault(self.joins) | offenders
        self.has_joined = set(self.joined)
        counted = [each for each in live if each in self.has_joined or each.peer_id not in self.named]
        self.comeback = {mailbox for join in self.joins for mailbox in join.comeback}
        if self.shortfall([each for each in counted if each.member.mailbox in self.comeback]):
            self.comeback = set()  # too few are left of that round, so this is a search like any other
        self.newest = _newest([each.applied for each in live if each.applied])
        self.first_round = self.newest is None and not self.comeback and self.terms.expected is not None
        self.patience = self.terms.expected_timeout if self.first_round else self.terms.straggler_timeout
        self.ranked = any(each.presence for each in self.joined)  # they are trainers
        heard = [each.presence for each in counted if each.presence and not each.silent]
        self.key = max(heard, key=lambda each: each.rank).key if heard else None
        # If all of them have just failed, the others go on without them.
        self.current = [each for each in counted if self._is_current(each)] or counted

    def _is_current(self, standing: Standing) -> bool:
        if self.ranked:
            return standing.presence is not None and standing.presence.key == self.key
        return not self.single or (standing.applied and standing.applied.id) == (self.newest and self.newest.id)

    def was_in_newest(self, standing: Standing) -> bool:
        return self.single and self.newest is not None and standing.member.mailbox in self.newest.nonces

    def shortfall(self, members: Sequence[Standing]) -> str | None:
        if len(members) < self.terms.min_size:
            return f"{len(members)} of the {self.terms.min_size} peers that a group needs"
        if len(members) > 1 and not any(each.member.serves for each in members):
            return "a group needs one peer that all can reach and that isn't in client mode, and has none"
        if not self.single and len(members) > 1 and _lack_routes(members) and any(map(_is_open, self.live)):
            return "these peers can't be dialled and have found no route to each other, so they await one that can"
        return None

    def absent(self, present: Sequence[Standing]) -> list[Standing]:
        mailboxes = {each.member.mailbox for each in present}
        return [each for each in self.live if each.member.mailbox not in mailboxes]

    @cached_property
    def viable_since(self) -> float:
        """When the join came that made a group possible at all."""
        enough = sorted(each.arrived for each in self.joined)[self.terms.min_size - 1]
        return max(enough, min((each.arrived for each in self.current if each.join), default=enough))

    @cached_property
    def first_trigger(self) -> float:
        """A latecomer's long wait doesn't count against the others."""
        return min((each.triggered_at for each in self.current), default=math.inf)

    @cached_property
    def start(self) -> float:
        """Of the wait for stragglers."""
        if self.first_round:
            arrivals = sorted(each.added for each in self.live)
            return max(self.first_trigger, *arrivals[: self.terms.expected if self.ranked else None])
        return self.first_trigger

    @property
    def deadline(self) -> float:
        """A latecomer's may have passed while it waited for an earlier round."""
        viable, current = self.viable_since, set(self.current)
        given = [(each, each.join.deadline) for each in self.joined if each.join and each.join.deadline is not None]
        return min((at for each, at in given if at >= viable or each in current), default=math.inf)

    @cached_property
    def regrouping(self) -> tuple[float, bool]:
        """When the first came back from an abort, and whether that abort has named somebody."""
        back = min(each.arrived for each in self.joined if each.join and each.join.comeback)
        return back, any(join.comeback and join.excluded for join in self.joins)

    @cached_property
    def scheduled(self) -> float:
        return min((join.scheduled for join in self.joins if join.scheduled is not None), default=NOT_AT_ALL)


def _newest(applied: Sequence[RoundMark]) -> RoundMark | None:
    votes = Counter(mark.id for mark in applied)
    return max(applied, key=lambda mark: (mark.number, votes[mark.id], len(mark.nonces), mark.id), default=None)


def _joins(members: Iterable[Standing]) -> list[Join]:
    return [each.join for each in members if each.join]


def _merge_terms(joins: Iterable[Join]) -> Terms:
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
        max(terms.expected_timeout for terms in given),
    )


def _is_open(standing: Standing) -> bool:
    return standing.member.serves and standing.member.contact.dialable


def _lack_routes(members: Sequence[Standing]) -> bool:
    """All who could own a share are behind NAT, and a lane to each has lately failed."""
    failed = {mailbox for join in _joins(members) for mailbox, _ in join.unreachable}
    return all(each.member.mailbox in failed and not _is_open(each) for each in members if each.member.serves)


# A group: rules 1 to 5


def decide(live: Sequence[Standing], now: float, *, has_bits: bool, registered: int) -> Close | Wait:
    """`live` are the members of one group key and schema, at least one with a join; `registered` counts all."""
    group = Candidates(live, has_bits=has_bits)
    if not group.first_round or registered >= (expected := group.terms.expected or 0):
        return _decide(group, now)
    too_few = f"only {registered} of the {expected} expected peers have come"
    until = min(group.first_trigger + group.patience, math.inf if group.shortfall(group.joined) else group.deadline)
    if now < until:
        return Wait(f"{too_few}: {_names(live)}", until)
    decision = _decide(group, now)
    return dataclasses.replace(decision, too_few=too_few) if isinstance(decision, Close) else decision


def _decide(group: Candidates, now: float) -> Close | Wait:
    if group.single and (wait := keep_one_sequence(group)):
        return wait
    target = group.terms.target_size
    if target and len(group.ready) >= target and not group.shortfall(group.ready):
        chosen = group.ready[:target]
        if group.shortfall(chosen):
            serving = (each for each in group.ready[target:] if each.member.serves)
            chosen[-1] = min(serving, key=lambda each: remoteness(each.member))
        return _close(group, chosen)
    if shortfall := group.shortfall(group.joined):
        absent = group.absent(group.joined)
        tail = f"; no step yet from {_names(absent)}" if absent else "; no other live peer has this prefix or run_id"
        return _wait(shortfall + tail, absent)
    if not (target and len(group.joined) >= target) and (wait := _await_roster(group, now)):
        return wait
    return _await_triggers(group, now) or _close(group, group.ready)


def keep_one_sequence(group: Candidates) -> Wait | None:
    if busy := [each for each in group.live if each.busy and not each.silent]:
        return Wait(f"a round is under way among {_names(busy)}; this step enters the next one")
    if not any(each in group.has_joined for each in group.current):
        reason = f"this peer missed the last round, and enters the next one of {_names(group.current)}"
        return _wait(reason, group.current)
    return None


def _await_roster(group: Candidates, now: float) -> Wait | None:
    if now >= (deadline := group.deadline):
        return None
    limits = {each: awaited_until(group, each) for each in group.absent(group.joined)}
    if awaited := [each for each, until in limits.items() if until > now]:
        return _wait(f"no step yet from {_names(awaited)}", awaited, min(deadline, *map(limits.__getitem__, awaited)))
    if not group.comeback and (stable := stable_at(group)) > now:
        reason = f"all of {_names(group.live)} are here, but others may be starting"
        return Wait(reason, min(stable, deadline), settling=True)
    return None


def stable_at(group: Candidates) -> float:
    terms = group.terms
    stable = max(each.added for each in group.live) + terms.min_time
    if group.ranked:
        return NOT_AT_ALL if group.newest else min(stable, group.start + terms.min_time)
    if group.has_bits:  # members that will come to this key are still on others
        stable = max(stable, group.viable_since + terms.min_time)
    return min(stable, group.joins[0].since + max(terms.straggler_timeout, terms.min_time))


def _await_triggers(group: Candidates, now: float) -> Wait | None:
    late = [each for each in group.joined if not each.triggered]
    if not late:
        return None
    if group.comeback and not group.shortfall(group.ready) and any(each.triggered for each in group.current):
        if not any(each.member.mailbox in group.comeback for each in late):
            return None
    reason = f"no trigger yet from {_names(late)}"
    until = _straggler_limit(group, group.terms.min_time if all(each.passed_over for each in late) else None)
    if group.shortfall(group.ready) or until == math.inf:
        # No group can go on without them. Past the limit it no longer counts as found, so that timeouts apply.
        until = min(each.triggered_at for each in group.joined) + group.terms.straggler_timeout
        if until <= now:
            return _wait(reason, late)
    return _wait(reason, late, until, assembled=True) if until > now else None


def _close(group: Candidates, members: list[Standing]) -> Close:
    members = sorted(members, key=lambda each: (each.join and each.join.seat_key, each.peer_id))
    if not group.single:
        return Close(members, [], None)
    return Close(members, [why for each in group.absent(members) if (why := _news_of(group, each))], group.newest)


def _news_of(group: Candidates, absent: Standing) -> Exclusion | None:
    """One that has been silent since before the last round was named then, and so was a trainer that is benched."""
    if _is_long_silent(group, absent):
        return None
    if absent.presence and group.was_in_newest(absent):
        return blame.retirement(absent) if absent.presence.awaited is Awaited.RETIRED else blame.absence(absent)
    is_news = not (absent.presence or group.ranked) or group.comeback or awaited_until(group, absent) > NOT_AT_ALL
    return blame.absence(absent) if is_news else None


def _wait(reason: str, missing: Sequence[Standing], until: float = math.inf, *, assembled: bool = False) -> Wait:
    """`reason` names the missing. What is known of why they haven't come follows it."""
    if silent := [each for each in missing if each.silent]:
        reason += f"; {_names(silent)} may be frozen"
    if paused := [each for each in missing if each.presence and each.presence.paused]:
        reason += f"; {_names(paused)} announced a pause, as for a checkpoint"
    if stuck := [each for each in missing if each.caller.elsewhere and not each.silent]:
        waits = listed(f"{each.member} is itself waiting under {each.caller.elsewhere!r}" for each in stuck)
        reason += (
            f"; {waits}. If one loop makes both calls, peers have reached them in different orders, and wait for each "
            "other until a timeout"
        )
    return Wait(reason, until, assembled, missing)


def _names(members: Iterable[Standing]) -> str:
    return listed(each.member for each in members)


# An absent member: rules 6 to 10


def awaited_until(group: Candidates, absent: Standing) -> float:
    if absent.peer_id in group.named:
        return NOT_AT_ALL
    if group.comeback:
        back, has_culprit = group.regrouping
        suspect = absent.silent and has_culprit
        expected_back = absent.member.mailbox in group.comeback and not (suspect or absent.excuse)
        return back + group.terms.straggler_timeout if expected_back else NOT_AT_ALL
    if _is_long_silent(group, absent):
        return NOT_AT_ALL
    return _await_trainer(group, absent) if group.ranked else _await_averager(group, absent)


def _is_long_silent(group: Candidates, absent: Standing) -> bool:
    return absent.silent and group.newest is not None and not group.was_in_newest(absent)


def _straggler_limit(group: Candidates, seconds: float | None = None) -> float:
    terms = group.terms
    grace = min(terms.min_time, terms.straggler_timeout)  # those who come together get in together
    return max(group.start + (group.patience if seconds is None else seconds), group.viable_since + grace)


def _await_averager(group: Candidates, absent: Standing) -> float:
    # One that timed out is likely to step again. So is any, if others that gave up are already back.
    if absent.excuse and absent.excuse.reason is not Reason.STRAGGLER:
        if not any(each.gave_up for each in group.joined):
            return NOT_AT_ALL
    if group.first_round or group.was_in_newest(absent):
        return _straggler_limit(group)
    if absent.silent:
        return NOT_AT_ALL
    answered = NOT_AT_ALL if absent.schema else absent.added + ANSWER_SECONDS
    return max(max(group.viable_since, absent.added) + group.terms.min_time, answered, group.scheduled)


def _await_trainer(group: Candidates, absent: Standing) -> float:
    terms, presence, seated = group.terms, absent.presence, group.was_in_newest(absent)
    if group.first_round and len(group.joined) < (terms.expected or 0):
        return _straggler_limit(group)
    if is_deadlocked(group, absent):
        return group.start
    if presence is None:  # it is starting, or is still turning to this coordinator
        answered = min(absent.added, group.start) + max(terms.min_time, ANSWER_SECONDS)
        return _straggler_limit(group) if seated else NOT_AT_ALL if group.newest else answered
    match presence.awaited:
        case Awaited.ALWAYS if group.newest and absent.silent and presence.key != group.key:
            return group.start
        case Awaited.ALWAYS:
            return _straggler_limit(group)
        # A member of the last round may not have announced its new key yet. Before the first, keys are still settling.
        case Awaited.AT_KEY if presence.key == group.key or seated or group.newest is None:
            return _straggler_limit(group)
        case Awaited.BRIEFLY if presence.key == group.key or group.newest is None:
            starting = min(ANSWER_SECONDS, terms.straggler_timeout) if group.newest is None else 0.0
            return group.start + max(terms.min_time, starting)
    return NOT_AT_ALL


def stuck_on(join: Join | None, waiting: Waiting | None, now: float) -> tuple[PeerID, ...]:
    """Those for whom a member's own step has been waiting a while."""
    if join and waiting and join.triggered is not None and now - join.triggered >= STUCK_SECONDS:
        return tuple(each.peer_id for each in waiting.missing)
    return ()


def yields_to(prefix: str, blocking: Mapping[str, tuple[PeerID, ...]]) -> tuple[PeerID, ...]:
    """Whom a caller is stuck on under a later prefix. So in a circle of waits some, and never all, give way."""
    return next((peers for other, peers in blocking.items() if other > prefix), ())


def is_deadlocked(group: Candidates, absent: Standing) -> bool:
    awaited = absent.caller.yields_to
    return bool(awaited) and any(each.caller.blocked and each.peer_id in awaited for each in group.ready)


# What a trainer declares: rules 11 to 15


class Bench:
    def __init__(self, patience: float) -> None:
        self.has_stepped = False
        self.lagging = False  # it has missed a round, and hasn't reached a launch by its own count since
        self._patience = patience
        self._passed_by = False
        self._misses = 0
        self._in_step = False  # it has been up to date since it last fell behind
        self._resumed = -math.inf  # when the trainer last went back to computing
        self._longest_gap = 0.0
        self._step_seconds = 0.0

    def declare(self, *, catching_up: bool, failed: bool, idle: bool) -> Awaited:
        if catching_up:
            return Awaited.ALWAYS
        if failed or (idle and self.has_stepped):
            return Awaited.RETIRED
        if not self.has_stepped:
            return Awaited.NEVER if self._passed_by else Awaited.BRIEFLY
        return Awaited.NEVER if self._misses >= STRIKES else Awaited.AT_KEY

    def on_round_elsewhere(self) -> None:
        self._passed_by = True

    def on_steps(self, count: int, now: float) -> None:
        if self.has_stepped and count > 0:
            self._step_seconds = (now - self._resumed) / count
            self._longest_gap = max(self._longest_gap, self._step_seconds)
        self.has_stepped, self._resumed = True, now

    def on_proceed(self, now: float) -> None:
        self._in_step, self._resumed = self.has_stepped, now

    def on_fell_behind(self) -> None:
        if self._in_step:
            steady = self._misses >= STRIKES and self._longest_gap < self._patience
            self._misses, self.lagging = STRIKES - 1 if steady else self._misses + 1, True
        self._in_step, self._longest_gap = False, 0.0

    def on_launch(self, *, called: bool) -> None:
        self.lagging &= called

    def on_own_round(self) -> None:
        self._misses, self._longest_gap = 0, 0.0

    def would_be_late(self, steps_left: float) -> bool:
        return self.lagging and steps_left * self._step_seconds > self._patience / 2
