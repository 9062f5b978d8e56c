"""Who reduces what: the coordinator's plan, and the strips of chunks that each member derives from it."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from p2pavg.matchmaking.messages import Capacity, Join, Member, Plan

PARTS = 1 << 20
FRAME_BYTES = 1 << 20
MAX_FRAME_BYTES = 8 << 20


class Strip(NamedTuple):
    """A run of chunks that one owner reduces, with a lane of its own from every other member."""

    owner: int
    cuts: tuple[int, ...]  # batch i, which travels as one frame, is the chunks cuts[i]:cuts[i + 1]


def plan_round(joins: Sequence[tuple[Member, Join]]) -> Plan:
    fractions = balance([join.capacity for _, join in joins], _owners(joins))
    return Plan(tuple(round(fraction * PARTS) for fraction in fractions), FRAME_BYTES, 1)


def _owners(joins: Sequence[tuple[Member, Join]]) -> list[int]:
    """Every member must reach every owner, so both ends of a failed lane go without a share, while others remain."""
    mailboxes = {member.mailbox for member, _ in joins}
    unreached = {mailbox for _, join in joins for mailbox in join.unreachable}
    serving = [index for index, (member, _) in enumerate(joins) if member.serves]
    willing = [index for index in serving if joins[index][1].capacity.bandwidth != 0]
    reached = [index for index in willing if joins[index][0].mailbox not in unreached]
    sound = [index for index in reached if mailboxes.isdisjoint(joins[index][1].unreachable)]
    return sound or reached or willing or serving or [0]


def balance(capacities: Sequence[Capacity], owners: Sequence[int]) -> list[float]:
    """The fractions that minimise the slowest owner's time.

    With n members that exchange, one that owns a fraction f moves 1 + (n - 2) f payloads each way, and an auxiliary
    one n f. Time rises like a water level: an owner takes a share once the level passes what it must move anyway.
    """
    known = [capacity.bandwidth for capacity in capacities if capacity.bandwidth]
    usual = statistics.median_low(known) if known else 1.0
    exchanging = sum(not capacity.auxiliary for capacity in capacities)
    loads = {}  # owner -> speed, fixed load, load of the whole payload
    for index in owners:
        speed = min(max((capacities[index].bandwidth or usual) / usual, 1e-6), 1e6)
        loads[index] = (
            (speed, 0, max(exchanging, 1)) if capacities[index].auxiliary else (speed, 1, max(exchanging - 2, 1))
        )
    while True:
        level = (1 + sum(fixed / slope for _, fixed, slope in loads.values())) / sum(
            speed / slope for speed, _, slope in loads.values()
        )
        fractions = {index: (level * speed - fixed) / slope for index, (speed, fixed, slope) in loads.items()}
        if min(fractions.values()) >= 0:
            return [fractions.get(index, 0.0) for index in range(len(capacities))]
        loads = {index: load for index, load in loads.items() if fractions[index] >= 0}


def cut_strips(plan: Plan, offsets: Sequence[int]) -> list[Strip]:
    """Whole numbers only, so that every member gets the same strips."""
    total, weight = offsets[-1], sum(plan.parts) * plan.lanes
    ends = itertools.accumulate(part for part in plan.parts for _ in range(plan.lanes))
    bounds = [0, *(bisect.bisect_left(offsets, total * end // weight) for end in ends)]
    frame_bytes = min(plan.frame_bytes, MAX_FRAME_BYTES)
    return [
        Strip(index // plan.lanes, _batches(offsets, start, stop, frame_bytes))
        for index, (start, stop) in enumerate(itertools.pairwise(bounds))
        if start < stop
    ]


def _batches(offsets: Sequence[int], start: int, stop: int, frame_bytes: int) -> tuple[int, ...]:
    cuts = [start]
    while cuts[-1] < stop:
        fitting = bisect.bisect_right(offsets, offsets[cuts[-1]] + frame_bytes) - 1
        cuts.append(min(stop, max(fitting, cuts[-1] + 1)))
    return tuple(cuts)
