"""When a group closes, and with whom: a pure function of joins, roster and time, which returns its reason.

1. Enough triggered joins for `target_size` close at once.
2. Otherwise absent members are awaited, and the roster must be stable, as `patience` says. The earliest deadline cuts
   this short.
3. The group is then *assembled*, and missing triggers are awaited for `straggler_timeout`.
4. A roster that fits in one group has one sequence of rounds: no group closes while another is at work, or without a
   current member while one is alive.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from p2pavg.matchmaking import patience
from p2pavg.matchmaking.candidates import Candidates
from p2pavg.matchmaking.messages import RoundMark
from p2pavg.matchmaking.paths import remoteness
from p2pavg.matchmaking.report import Exclusion
from p2pavg.matchmaking.standing import Standing, excuses, names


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


def decide(live: Sequence[Standing], now: float, *, has_bits: bool, registered: int) -> Close | Wait:
    """`live` are the members of one group key and schema, at least one with a join; `registered` counts all."""
    group = Candidates(live, has_bits=has_bits)
    if group.first_round and registered < (expected := group.terms.expected or 0):
        return Wait(f"only {registered} of the {expected} expected peers have come: {names(live)}")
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
        tail = f"; no step yet from {names(absent)}" if absent else "; no other live peer has this prefix or run_id"
        return _wait(shortfall + tail, absent)
    if not (target and len(group.joined) >= target) and (wait := _await_roster(group, now)):
        return wait
    return _await_triggers(group, now) or _close(group, group.ready)


def keep_one_sequence(group: Candidates) -> Wait | None:
    if busy := [each for each in group.live if each.busy and not each.silent]:
        return Wait(f"a round is under way among {names(busy)}; this step enters the next one")
    if not any(each in group.joined for each in group.current):
        reason = f"this peer missed the last round, and enters the next one of {names(group.current)}"
        return _wait(reason, group.current)
    return None


def _await_roster(group: Candidates, now: float) -> Wait | None:
    # A latecomer's deadline may have passed while it waited for an earlier round.
    viable = patience.viable_since(group)
    deadlines = [(each, each.join.deadline) for each in group.joined if each.join and each.join.deadline is not None]
    deadline = min((at for each, at in deadlines if at >= viable or each in group.current), default=math.inf)
    if now >= deadline:
        return None
    limits = {each: patience.awaited_until(group, each) for each in group.absent(group.joined)}
    if awaited := [each for each, until in limits.items() if until > now]:
        return _wait(f"no step yet from {names(awaited)}", awaited, min(deadline, *map(limits.__getitem__, awaited)))
    if (stable := patience.stable_at(group)) > now and not group.comeback:
        reason = f"all of {names(group.live)} are here, but others may be starting"
        return Wait(reason, min(stable, deadline), settling=True)
    return None


def _await_triggers(group: Candidates, now: float) -> Wait | None:
    late = [each for each in group.joined if not each.triggered]
    if not late:
        return None
    if group.comeback and not group.shortfall(group.ready) and any(each.triggered for each in group.current):
        if not any(each.member.mailbox in group.comeback for each in late):
            return None
    reason = f"no trigger yet from {names(late)}"
    until = patience.straggler_limit(group, group.terms.min_time if all(each.passed_over for each in late) else None)
    if group.shortfall(group.ready) or until == math.inf:
        # No group can go on without them. Past the limit it no longer counts as found, so that timeouts apply.
        until = min(each.triggered_at for each in group.joined) + group.terms.straggler_timeout
        if until <= now:
            return _wait(reason, late)
    return _wait(reason, late, until, assembled=True) if until > now else None


def _wait(reason: str, missing: Sequence[Standing], until: float = math.inf, *, assembled: bool = False) -> Wait:
    return Wait(reason + excuses(missing), until, assembled, [each.absence for each in missing])


def _close(group: Candidates, members: list[Standing]) -> Close:
    members = sorted(members, key=lambda each: (each.join and each.join.seat_key, each.member.contact.peer_id))
    if not group.single:
        return Close(members, [], None)
    return Close(members, [each.absence for each in group.absent(members) if _is_news(group, each)], group.newest)


def _is_news(group: Candidates, absent: Standing) -> bool:
    """One that has been silent since before the last round was named then, and so was one that isn't awaited now."""
    if absent.presence and not group.comeback and absent.member.contact.peer_id not in group.dropped:
        return patience.awaited_until(group, absent) > patience.NOT_AT_ALL
    return not absent.silent or group.was_in_newest(absent) or group.newest is None
