"""The coordinator's plan for a round: each member's share, the size of a frame, and the number of lanes.

It is a pure function of the joins, so a new coordinator plans as the old one did.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from p2pavg.matchmaking.blame import least_troubled
from p2pavg.matchmaking.messages import Capacity, Join, Member, Plan
from p2pavg.matchmaking.paths import cheapest

PARTS = 1 << 20
SLACK = 1.1  # measured rates that differ by less count as equal
WORTHWHILE_SECONDS = 0.05  # measured rates make shares uneven only to save more than this
CAPS_TRIED = 8
SLOWEST, FASTEST = 1.0, 1e12  # bytes a second; a claim beyond them counts as the bound
LANE_BYTES = 4 << 10  # that a link moves in the time that a round spends on one more lane
FEWEST_OWNERS = 4

SMALLEST_FRAME, LARGEST_FRAME = 16 << 10, 256 << 10  # larger ones are no faster, and take more memory
FRAMES_A_SHARE = 256  # the last frame's trip overlaps with nothing, so it must be a small part of the whole
SHORTEST_FRAME_SECONDS, LONGEST_FRAME_SECONDS = 0.004, 0.25
BRIEF_SECONDS = 0.1  # so brief a round measures its own overhead, which smaller frames would only add to

LONG_RTT = 0.02
# What one lane can be relied on to keep in flight where 0.1% of the packets are lost. With BBR only the sockets'
# buffers limit that, and it gets no more lanes than it needs, since each has a rate of its own to find.
BBR_WINDOW, YIELDING_WINDOW = 2 << 20, 64 << 10
USUAL_SPEED = 125e6  # until one is known
HOME_SPEED = 4e6  # the same, for the frames on a long link, where large ones would hold up the first means
MOST_LANES, MOST_BBR_LANES = 16, 8
LANES_A_MEMBER = 24  # lanes to different peers also fill a link together
FIRST_LANES_A_MEMBER = 9  # before any rate is known. With 24, a first round on 10 Mbit/s takes five times as long


def plan_round(joins: Sequence[tuple[Member, Join]]) -> Plan:
    capacities, owners = [join.capacity for _, join in joins], _owners(joins)
    known = [min(max(each.bandwidth, SLOWEST), FASTEST) for each in capacities if each.bandwidth]
    usual = statistics.median_low(known) if known else USUAL_SPEED
    speeds = [min(max(each.bandwidth or usual, SLOWEST), FASTEST) for each in capacities]
    size = max(each.size for each in capacities)
    fractions = _evenest_shares(capacities, speeds, owners, size)
    if len(owners) > (most := _most_owners(len(joins), size)):
        owners = _steadiest([member for member, _ in joins], owners, fractions)[:most]
        fractions = _evenest_shares(capacities, speeds, owners, size)
    sharing = sum(fraction > 0 for fraction in fractions)
    rtt = max(each.rtt or 0 for each in capacities)
    slowest = min(known, default=HOME_SPEED if rtt >= LONG_RTT else None)
    return Plan(
        tuple(round(fraction * PARTS) for fraction in fractions),
        _frame_bytes(slowest, size, sharing) if slowest else LARGEST_FRAME,
        _lanes(capacities, rtt, min(speeds), size / sharing),
        all(each.rtt is not None and each.rtt < LONG_RTT for each in capacities),
    )


def _owners(joins: Sequence[tuple[Member, Join]]) -> list[int]:
    serving = [index for index, (member, _) in enumerate(joins) if member.serves]
    willing = [index for index in serving if joins[index][1].capacity.bandwidth != 0]
    return cheapest(joins, least_troubled(joins, willing) or serving or [0])


def _most_owners(members: int, size: int) -> int:
    """Each of k owners has n + k lanes, which cost `size` / k + `LANE_BYTES` each. This k makes that least."""
    return max(math.isqrt(members * size // LANE_BYTES), FEWEST_OWNERS)


def _steadiest(members: Sequence[Member], owners: Sequence[int], fractions: Sequence[float]) -> list[int]:
    """The fastest first, and then the oldest, so that lanes serve many rounds. But the very oldest coordinates."""
    oldest, *others = sorted(owners, key=lambda index: members[index].seniority)
    return sorted([*others, oldest], key=lambda index: -fractions[index])


def _evenest_shares(
    capacities: Sequence[Capacity], speeds: Sequence[float], owners: Sequence[int], size: int
) -> list[float]:
    """Measured rates are noisy, so all above a cap count as the cap, and the cap is the lowest that costs little time.

    They are also only lower bounds: a member with no share receives no faster than the others reduce. So each is
    trusted with a little more than it has shown, or one bad round could cost it its share for good.
    """
    measured = sorted(speed for speed, each in zip(speeds, capacities, strict=True) if not each.declared)
    caps = dict.fromkeys([*measured[:: math.ceil(len(measured) / CAPS_TRIED) or 1], *measured[-1:]]) or [FASTEST]
    candidates = []
    for cap in caps:
        trusted = [s if each.declared else min(SLACK * s, cap) for s, each in zip(speeds, capacities, strict=True)]
        fractions = balance(capacities, trusted, owners)
        candidates.append((size * slowest_time(capacities, speeds, fractions), fractions))
    enough = SLACK * candidates[-1][0] + WORTHWHILE_SECONDS
    return next(fractions for seconds, fractions in candidates if seconds <= enough)


def _loads(capacities: Sequence[Capacity]) -> list[tuple[int, int]]:
    """The payloads that each member moves each way with no share, and how many more the whole share would add.

    With n members that exchange, one that owns a fraction f moves 1 + (n - 2) f, and an auxiliary one n f.
    """
    exchanging = sum(not each.auxiliary for each in capacities)
    return [(0, exchanging) if each.auxiliary else (1, max(exchanging - 2, 0)) for each in capacities]


def slowest_time(capacities: Sequence[Capacity], speeds: Sequence[float], fractions: Sequence[float]) -> float:
    """Seconds for each byte of the payload."""
    members = zip(_loads(capacities), speeds, fractions, strict=True)
    return max((fixed + slope * fraction) / speed for (fixed, slope), speed, fraction in members)


def balance(capacities: Sequence[Capacity], speeds: Sequence[float], owners: Sequence[int]) -> list[float]:
    """The fractions that minimise the slowest owner's time.

    Time rises like a water level: an owner takes a share once the level passes what it must move anyway.
    """
    every = _loads(capacities)
    loads = {index: (speeds[index], every[index][0], max(every[index][1], 1)) for index in owners}
    while True:
        level = (1 + sum(fixed / slope for _, fixed, slope in loads.values())) / sum(
            speed / slope for speed, _, slope in loads.values()
        )
        fractions = {index: (level * speed - fixed) / slope for index, (speed, fixed, slope) in loads.items()}
        if min(fractions.values()) >= 0:
            return [fractions.get(index, 0.0) for index in range(len(capacities))]
        loads = {index: load for index, load in loads.items() if fractions[index] >= 0}


def _frame_bytes(speed: float, size: int, owners: int) -> int:
    least = LARGEST_FRAME if size < speed * BRIEF_SECONDS else size / owners / FRAMES_A_SHARE
    wanted = min(max(least, speed * SHORTEST_FRAME_SECONDS), speed * LONGEST_FRAME_SECONDS)
    return 1 << round(math.log2(min(max(wanted, SMALLEST_FRAME), LARGEST_FRAME)))


def _lanes(capacities: Sequence[Capacity], rtt: float, speed: float, share: float) -> int:
    """Enough for twice the measured rate, since too few lanes may be what limited it."""
    if rtt < LONG_RTT:
        return 1
    others = max(len(capacities) - 1, 1)
    # The lanes of a first round are new, and many get through their slow start sooner than few.
    yields, is_first = any(each.yields_to_loss for each in capacities), all(each.is_new for each in capacities)
    window = YIELDING_WINDOW if yields or is_first else BBR_WINDOW
    most = MOST_LANES if yields and not is_first else MOST_BBR_LANES
    in_flight = min(2 * speed * rtt / others, share)
    in_all = FIRST_LANES_A_MEMBER if is_first else LANES_A_MEMBER
    return max(min(math.ceil(in_flight / window), most, in_all // others), 1)
