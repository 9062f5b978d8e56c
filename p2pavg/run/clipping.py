"""How much of its weight an update keeps, where three or more peers have moved their own models. Pure functions.

An update's *size* is its norm over the lower median of all. Beside each other peer it is allowed more in proportion to
its steps, and by the square root of a smaller batch. An update of very few values is allowed more too, since its norm
is a matter of chance. Each member also declares two cosines, in its `Signs`.

1. An update of at most `LIMIT` counts in full.
2. One that *yields* may have `YIELDING_LIMIT`: more as far as it only cancels the others, and less as far as it repeats
   them, which overshoots. A peer with other data settles where its update balances all of theirs, so it is both large
   and opposed. But unlike one that climbs its loss, it asks for less of what the shared parameters were just given.
3. One whose size has doubled has *surged*, and doesn't yield, whatever it has shown before. That is how a climb begins,
   and a climber that went on counting would settle where it can't be told from an honest peer.
4. An update over its limit is *clipped*: its weight falls with the square of its size, as that of a noisy estimate
   should. In proportion, it would still push as hard as the limit allows, however wrong it is.
5. One over `LIMIT` that is *opposed*, and known not to yield, gets weight 0 and a *ban* of one epoch's rounds. Under a
   ban, weight 0 goes to every update that doesn't yield, opposed or not: the others stop pulling against a peer that
   doesn't count. A large update renews the ban. Its last round is of the same fragment, and there a small one counts.
6. Bans hold only while fewer than half have one, so some update always counts.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

from p2pavg.run.lineage import Tally
from p2pavg.run.messages import Signs

K = TypeVar("K")

MAJORITY = 3  # updates; among fewer, nobody can tell which is wrong
LIMIT, YIELDING_LIMIT = 1.5, 2.5
FEW_VALUES = 32  # so many are allowed twice as much
YIELDS, OPPOSED = 0.1, -0.1  # a response over the one, and an agreement under the other


class Claim(NamedTuple):
    norm: float  # over 0
    work: Tally  # with some samples
    signs: Signs


class Cut(NamedTuple):
    factor: float  # of its weight
    size: float
    why: str


def find_cuts(claims: Mapping[K, Claim]) -> dict[K, Cut]:
    if len(claims) < MAJORITY:
        return {}
    median = statistics.median_low(each.norm for each in claims.values())
    bans_hold = 2 * sum(each.signs.ban > 0 for each in claims.values()) < len(claims)
    cuts = {
        key: _cut(own, claims.values(), own.signs.ban if bans_hold else 0)
        for key, own in claims.items()
        if own.norm > LIMIT * median or own.signs.ban  # no allowance is under 1, so the rest needn't be looked at
    }
    return {key: cut for key, cut in cuts.items() if cut}


def size_of(own: Claim, claims: Collection[Claim]) -> float:
    usual = statistics.median_low(_allowed(own, each) for each in claims)
    return own.norm / usual / (1 + FEW_VALUES / own.signs.values)


def has_surged(size: float, peak: float | None) -> bool:
    return peak is not None and size > max(2 * peak, LIMIT)


def next_ban(cut: Cut | None, ban: int, fragments: int) -> int:
    return fragments if cut and not cut.factor and cut.size > LIMIT else max(min(ban, fragments) - 1, 0)


def _allowed(own: Claim, other: Claim) -> float:
    more_steps = max(own.work.steps / max(other.work.steps, 1), 1.0)
    return other.norm * more_steps * math.sqrt(max(other.work.batch / own.work.batch, 1.0))


def _cut(own: Claim, claims: Collection[Claim], ban: int) -> Cut | None:
    size, signs, limit = size_of(own, claims), own.signs, LIMIT
    large = f"its update is {size:.3g} times as large as is usual"
    if signs.response is not None and signs.response > YIELDS and not has_surged(size, signs.peak):
        others = sum(each.work.samples for each in claims) / own.work.samples - 1
        limit = max(YIELDING_LIMIT - others * signs.agreement, LIMIT)
    elif signs.response is not None and size > LIMIT and (signs.agreement < OPPOSED or ban):
        return Cut(0.0, size, f"{large} and works against the others, so its weight is 0")
    elif ban > 1:
        return Cut(0.0, size, "its update of another fragment was too large and opposed, so its weight is 0")
    factor = (limit / size) * (limit / size) if size > limit else 1.0  # `**` may round otherwise on another machine
    return Cut(factor, size, f"{large}, so it keeps {factor:.0%} of its weight") if factor < 1 else None
