"""What a round means for the run. Every member works it out alike from what all of them sent. Pure functions.

1. The round belongs to the leading lineage. A member on another is *stale*, and has weight 0.
2. So has an update with a NaN or an infinity, and a *wild* one. That is one whose norm is over `max_update_ratio` times
   each of: the lower median of the others', the same for one step, and the last rounds' *usual* norms.
   Only a round's lower median raises the usual norm, so nobody raises their own limit. But any update that counts keeps
   it from falling, or a peer that has stopped learning would put its only partner out.
3. A wild update with no other to compare it to counts, and is only reported: a lone peer may have raised its rate.
   Not so if its peer's last one was wild too, or a broken peer would ruin the run as soon as its partner paused. Nor
   does any update count whose square would overflow an optimizer's state.
4. The others weigh their samples, less what `clipping.py` cuts.
5. The default outer optimizer's momentum in epoch e, from 1, is 0.9 (1 - 1/n) e / (e + 5). There n is how many equal
   peers the weights amount to. So it grows with the noise that averaging removes, and is 0 for a lone peer. With
   under 16 steps in an update it shrinks by their square root, since the inner optimizer's own momentum then spans
   epochs, and the two would swing.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from p2pavg.errors import ProtocolError, Reason
from p2pavg.matchmaking.report import ExchangeError, Exclusion, Phase
from p2pavg.net import wire
from p2pavg.net.access.key import Key, Use
from p2pavg.net.identity import PeerID
from p2pavg.run import extras, masks
from p2pavg.run.clipping import MAJORITY, Claim, find_cuts, size_of
from p2pavg.run.ledger import Ledger
from p2pavg.run.lineage import Lineage, Tally, leading
from p2pavg.run.messages import MAX_EXTRAS, Advance, Contribution, Offers
from p2pavg.run.orders import proven

NEARLY_ALL, MOST = 0.99, 0.8  # of a round's weight: beside one other peer, and beside more
TOP_MOMENTUM, WARM_UP_EPOCHS, ENOUGH_STEPS = 0.9, 5, 16
OVERFLOWING = 1e16  # a norm. Adam and Adagrad sum squares in fp32, which ends at 3e38
_REMEDY = "so its weight is 0 and it takes the shared parameters"


def read_contributions(
    gathered: Mapping[PeerID, Any], fragments: int, key: Key, run_id: str, check: Callable[[Offers], None]
) -> dict[PeerID, Contribution]:
    """With the names and generations that they prove. Raises ExchangeError, which names one that is no optimizer's.

    `check` raises ProtocolError for extras that this peer can't hold.
    """
    contributions = {}
    for peer_id, data in gathered.items():
        try:
            if not isinstance(data, bytes):
                raise ProtocolError("it is not an optimizer")
            each = wire.decode(data, Contribution)
            if each.lineage and each.lineage.fragment >= fragments:
                raise ProtocolError(f"it is at fragment {each.lineage.fragment} of {fragments}")
            if each.update:
                if sum(masks.count(mask) for _, mask in each.update.extras) > MAX_EXTRAS:
                    raise ProtocolError(f"it offers over {MAX_EXTRAS:,} buffers")
                check(each.update.extras)
            if not key.verifies(each.signature, Use.CREDIT, peer_id):
                raise ProtocolError("it is signed by neither an owner nor a guest")
            if guest := each.signature.guest:
                each = replace(each, name=guest, credit=guest)
            contributions[peer_id] = replace(each, lineage=each.lineage and proven(key, run_id, each.lineage))
        except ProtocolError as error:
            raise ExchangeError(Exclusion(peer_id, "", Phase.ALLREDUCE, Reason.SCHEMA_MISMATCH, str(error))) from None
    return contributions


def _momentum(shares: Collection[float], epoch: int, steps: int) -> float:
    """With the same bits everywhere, which `sum` doesn't give across releases of Python."""
    concentration = math.fsum(each * each for each in shares) if shares else 1.0
    top = TOP_MOMENTUM * math.sqrt(min(steps / ENOUGH_STEPS, 1.0))
    return top * max(1 - concentration, 0.0) * epoch / (epoch + WARM_UP_EPOCHS)


def _median_of_others(ordered: Sequence[float], own: float) -> float:
    """The lower one. `own` is among them."""
    middle = (len(ordered) - 2) // 2
    return ordered[middle + (bisect.bisect_left(ordered, own) <= middle)]


class Weighing:
    def __init__(self, contributions: Mapping[PeerID, Contribution]) -> None:
        self.contributions = dict(sorted(contributions.items(), key=lambda item: item[0]))
        self.parent = leading(each.lineage for each in contributions.values())  # None if all are auxiliary
        self.current = {id_: each for id_, each in self.contributions.items() if self._is_current(each.lineage)}
        self._norms = {
            id_: each.update.norm
            for id_, each in self.current.items()
            if each.update and each.update.norm is not None and each.unsent.samples
        }
        self.recent_norm = max((each.recent_norm for each in self.current.values()), default=0.0)
        # Where members disagree, the strictest wins: the check is there to protect the others.
        self._ratio = min((each.max_ratio for each in self.current.values() if each.max_ratio), default=None)
        self._ordered = sorted(norm for norm in self._norms.values() if norm)
        self._ordered_steps = sorted(norm / self._steps(id_) for id_, norm in self._norms.items() if norm)
        self.spoiled = {id_: why for id_ in self.current if (why := self._find_fault(id_))}
        sound = {id_: self.current[id_] for id_ in self._norms if id_ not in self.spoiled}
        self._claims = {
            id_: Claim(self._norms[id_], each.unsent, each.update.signs)
            for id_, each in sound.items()
            if each.update and each.update.signs and self._norms[id_]
        }
        self.cuts = find_cuts(self._claims) if self._ratio else {}
        self.opposed = {id_: cut.why for id_, cut in self.cuts.items() if not cut.factor}
        self.counted = {id_: each for id_, each in sound.items() if id_ not in self.opposed}
        self.factors = {id_: cut.factor for id_, cut in self.cuts.items()}
        weights = {id_: each.unsent.samples * self.factors.get(id_, 1.0) for id_, each in self.counted.items()}
        total = math.fsum(weights.values())
        self._shares = {id_: weight / total for id_, weight in weights.items()}
        closers = {id_: each for id_, each in self.current.items() if each.closing and each.update}
        self.is_closing = bool(closers) and all(id_ in closers for id_, each in self.current.items() if each.update)
        self.is_void = self.is_closing and any(each.closing > len(closers) for each in closers.values())
        if self.is_closing and not self.is_void:
            self.extras = extras.plan(closers, dict.fromkeys(closers, 1 / len(closers)))
        else:
            self.extras = extras.plan(self.counted, self._shares)
        if not (self.is_closing and self.extras):
            self.factors |= dict.fromkeys(closers, 0.0)

    def _is_current(self, lineage: Lineage | None) -> bool:
        return lineage is not None and self.parent is not None and lineage.head == self.parent.head

    def _find_fault(self, peer_id: PeerID) -> str | None:
        if (update := self.current[peer_id].update) and update.norm is None:
            return f"its update has a NaN or an infinity, {_REMEDY}"
        if (norm := self._norms.get(peer_id, 0.0)) > OVERFLOWING:
            return f"its update has a norm of {norm:.3g}, which is as bad as an infinity, {_REMEDY}"
        if self._ratio is None or not norm:
            return None
        if len(self._ordered) < 2:
            if not (self.current[peer_id].was_wild and norm > self._ratio * self.recent_norm > 0):
                return None
            return (
                f"its update is wild again, with a norm of {norm:.3g} beside a usual {self.recent_norm:.3g}, {_REMEDY}"
            )
        usual = _median_of_others(self._ordered, norm)
        usual_step = _median_of_others(self._ordered_steps, norm / self._steps(peer_id))
        if norm <= self._ratio * max(usual, usual_step * self._steps(peer_id), self.recent_norm):
            return None
        sizes = f"its update has a norm of {norm:.3g} beside the others' {usual:.3g}"
        return f"{sizes}, which is over max_update_ratio={self._ratio:g}, {_REMEDY}"

    def _steps(self, peer_id: PeerID) -> int:
        return max(self.current[peer_id].unsent.steps, 1)

    @property
    def unweighted(self) -> list[Exclusion]:
        stale = [
            self._exclude(id_, Phase.MATCHMAKING, Reason.STALE, f"it is at {each.lineage} and the others at {parent}")
            for id_, each in self.contributions.items()
            if (parent := self.parent) and each.lineage and id_ not in self.current
        ]
        spoiled = [self._exclude(id_, Phase.ALLREDUCE, Reason.NON_FINITE, why) for id_, why in self.spoiled.items()]
        opposed = [self._exclude(id_, Phase.ALLREDUCE, Reason.OPPOSED, why) for id_, why in self.opposed.items()]
        return [*stale, *spoiled, *opposed]

    def _exclude(self, peer_id: PeerID, phase: Phase, reason: Reason, detail: str) -> Exclusion:
        ending = ", so its weight is 0" if reason is Reason.STALE else ""
        return Exclusion(peer_id, self.contributions[peer_id].name, phase, reason, detail + ending)

    @property
    def num_peers(self) -> int:
        return sum(each.lineage is not None for each in self.contributions.values())

    @property
    def work(self) -> Tally:
        return sum((each.uncounted for each in self.counted.values()), Tally())

    def advance(self, round_id: str, fragments: int) -> Advance | None:
        if self.parent is None:
            return None
        child, moved = (
            self.parent.after(round_id.encode(), self.work, fragments),
            masks.of(each.number for each in self.extras),
        )
        if self.is_closing:
            child = replace(child, epoch=self.parent.epoch, fragment=self.parent.fragment)
            return Advance(self.parent.head, self.parent.fragment, child, None, extras=moved)
        rests = {each.rest_step for each in self.current.values() if each.update}
        if len(rests) == 1 and (rest_step := rests.pop()) is not None:
            child = child.at_rest(rest_step)
        norm = self._usual_norm([self._norms[id_] for id_ in self.counted]) if self.counted else None
        unused = masks.common(each.update.unused for each in self.counted.values() if each.update)
        steps = max(map(self._steps, self.counted), default=0)
        momentum = _momentum(self._shares.values(), self.parent.epoch + 1, steps)
        return Advance(self.parent.head, self.parent.fragment, child, norm, unused, momentum, self._credits(), moved)

    def _credits(self) -> Ledger:
        slots = ((each.slot, each.uncounted.samples) for each in self.current.values() if each.slot is not None)
        return Ledger.of(((each.credit, each.uncounted.samples) for each in self.counted.values()), slots)

    def _usual_norm(self, norms: Collection[float]) -> float:
        median = statistics.median_low([each for each in norms if each] or [0.0])
        return max(median, min(max(norms), self.recent_norm))

    def size(self, peer_id: PeerID) -> float | None:
        """As clipping sees it. None where there is no majority."""
        claims = self._claims
        return size_of(claims[peer_id], claims.values()) if peer_id in claims and len(claims) >= MAJORITY else None

    def share(self, peer_id: PeerID) -> float:
        """Its part in the mean."""
        return self._shares.get(peer_id, 0.0)

    def camps(self) -> list[list[PeerID]]:
        """Members of one lineage by the bits of their parameters. The first camp's bits are the run's."""
        camps: dict[bytes, list[PeerID]] = defaultdict(list)
        for peer_id, each in self.current.items():
            if each.update and each.update.digest:
                camps[each.update.digest].append(peer_id)
        sound = {id_ for id_, each in self.current.items() if id_ not in self.spoiled and not each.doubtful}
        return sorted(camps.values(), key=lambda camp: -len(sound.intersection(camp)))

    def twins_with(self, own: PeerID) -> list[PeerID]:
        """That member and those with the same update, as when peers train on the same data. Empty if there are none."""
        marks = {
            id_: (each.update.fingerprint, self._norms[id_])
            for id_, each in self.counted.items()
            if each.update and self._norms[id_]
        }
        alike = [id_ for id_, mark in marks.items() if mark == marks.get(own)]
        return alike if len(alike) > 1 else []

    def outweighed_by(self, peer_id: PeerID) -> list[Contribution]:
        """The others, if that member has most of the weight. A joiner's first update is small anyway."""
        if (share := self.share(peer_id)) <= MOST:
            return []
        others = [each for id_, each in self.counted.items() if id_ != peer_id and not each.joining]
        return others if share >= NEARLY_ALL or len(others) + 1 >= MAJORITY else []

    def wild_but_alone(self) -> dict[PeerID, float]:
        """The norm of an update that counts only because there is no other."""
        limit = (self._ratio or 0.0) * self.recent_norm
        alone = self.counted if len(self._norms) == 1 else {}
        return {id_: self._norms[id_] for id_ in alone if self._norms[id_] > limit > 0}

    def is_wild(self, peer_id: PeerID) -> bool | None:
        """None if it has brought no finite update."""
        return peer_id in self.spoiled if self._norms.get(peer_id) else None

    def label(self, peer_id: PeerID) -> str:
        return wire.label(self.contributions[peer_id].name, peer_id)
