"""Where a trainer stands in its run, and at which steps its fragments leave and come back. Pure values.

With H steps to an epoch, P fragments and an overlap of D, fragment f is *launched* at step ceil((f + 1) H / P) of the
epoch, and *lands* D steps later. Its weight is the samples since it last landed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from p2pavg.run.ledger import Ledger
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.run.messages import NORMS_KEPT, TRAIL_KEPT, Advance, Norms, Trail

_NO_WORK, _NO_CREDITS = Tally(), Ledger()


@dataclass(frozen=True, kw_only=True)
class Position:
    lineage: Lineage | None = None  # of the shared state; known from the first step, or from a checkpoint
    step: int = 0  # counted from the start of that lineage's epoch
    done: Tally = _NO_WORK  # by this peer; the next three are earlier readings of it
    landed: tuple[Tally, ...]  # when each fragment last landed
    counted: Tally = _NO_WORK  # what the lineage already includes
    launched: Tally | None = None  # when the fragment that is in flight left
    norms: Norms  # the usual one, in each fragment's last rounds
    trail: Trail = ()  # tells where two lineages parted
    ledger: Ledger = _NO_CREDITS
    joining: bool = False  # it came late, and launches when the others do
    closing: int = 0  # what is in flight is only extras, for a round of so many peers
    finished: bool = False  # it hasn't stepped since `finish`
    doubtful: bool = False  # its parameters may not be its lineage's
    foreign: bool = False  # some frozen ones may not be, and it takes another's if it can

    @classmethod
    def first(cls, fragments: int) -> Position:
        return cls(landed=(_NO_WORK,) * fragments, norms=((),) * fragments)

    @property
    def epoch(self) -> int:
        return self.lineage.epoch if self.lineage else 0

    @property
    def current(self) -> Lineage:
        if self.lineage is None:
            raise RuntimeError("this peer has no lineage before its first step")
        return self.lineage

    @property
    def unsent(self) -> Tally:
        """What the next fragment's update stands for."""
        return (self.launched or self.done) - self.landed[self.lineage.fragment if self.lineage else 0]

    @property
    def uncounted(self) -> Tally:
        return self.done - self.counted

    @property
    def is_clean(self) -> bool:
        return self.launched is None and all(each == self.done for each in self.landed)

    def after_step(self, samples: int) -> Position:
        return replace(self, step=self.step + 1, done=self.done + Tally(int(samples > 0), samples), finished=False)

    def cleaned(self) -> Position:
        """Once the model has taken all the shared parameters."""
        return replace(self, landed=(self.done,) * len(self.landed), counted=self.done, launched=None, closing=0)

    def following(self, advance: Advance) -> Position:
        norms = list(self.norms)
        if advance.norm is not None:
            norms[advance.fragment] = (*norms[advance.fragment], advance.norm)[-NORMS_KEPT:]
        trail = (*self.trail, (self.current.head, self.current.samples))[-TRAIL_KEPT:]
        ledger = self.ledger + advance.credits
        return replace(self, lineage=advance.child, norms=tuple(norms), trail=trail, ledger=ledger)

    def samples_shared_with(self, other: Position) -> int | None:
        """Of the lineage. None if the two parted too long ago to tell."""
        heads = {other.current.head, *(head for head, _ in other.trail)}
        own = (*self.trail, (self.current.head, self.current.samples))
        return max((samples for head, samples in own if head in heads), default=None)


@dataclass(frozen=True, kw_only=True)
class Cadence:
    steps: int | None = None  # H; None where epochs are counted in samples, and are all that the scheduler counts
    samples: float = math.inf  # of all peers, that end such an epoch
    fragments: int = 1
    overlap: int = 0
    keep: float = 0.0  # the share of its own values that the model keeps when a fragment lands
    calls_in: bool = False  # the first peer to launch makes the others launch too

    @property
    def streams(self) -> bool:
        return self.fragments > 1 or self.overlap > 0

    def launch_step(self, fragment: int) -> int | None:
        return None if self.steps is None else -(-(fragment + 1) * self.steps // self.fragments)

    def next_stop(self, position: Position) -> float:
        """The step at which the next fragment is launched, or lands if it is in flight."""
        if (launch := self.launch_step(position.lineage.fragment if position.lineage else 0)) is None:
            return position.step if position.launched else math.inf
        return launch + self.overlap if position.launched else launch

    def is_due(self, position: Position, samples_elsewhere: int) -> bool:
        return position.step >= self.next_stop(position) or position.unsent.samples + samples_elsewhere >= self.samples

    def is_regular(self, position: Position) -> bool:
        """Whether what is in flight left at its usual step, and not early, for `finish`."""
        if position.closing:
            return False
        return position.lineage is None or position.step >= (self.launch_step(position.lineage.fragment) or 0)

    def is_at_rest(self, position: Position) -> bool:
        """Whether the model has the shared parameters, and so has every other peer at this step."""
        at_start = position.step == 0 and (position.lineage is None or not position.lineage.rounds)
        return position.finished or at_start or (position.step == 0 and not self.streams and not self.keep)

    def entry_step(self, lineage: Lineage, highest: int | None) -> int:
        """Where a peer that has taken this lineage goes on: at the others' `highest` step, if it knows one."""
        if (launch := self.launch_step(lineage.fragment)) is None:
            return 0
        return (self.launch_step(lineage.fragment - 1) or 0) if highest is None else min(highest, launch)

    def rest_step(self, position: Position) -> int | None:
        """The global step, if what is in flight is the last thing that `finish` has to send."""
        following = position.current.after(b"", position.done, self.fragments)
        step = self.rebase(position.step, position.current, following)
        if self.is_regular(position) or self.has_unsent(following, step):
            return None
        return self.global_step(position.current, position.step)

    def global_step(self, lineage: Lineage | None, step: int) -> int:
        if lineage is None or self.steps is None:
            return lineage.epoch if lineage else 0
        return max(lineage.rest_step + (lineage.epoch - lineage.rest_epoch) * self.steps + step, 0)

    def rebase(self, step: int, old: Lineage, new: Lineage) -> int:
        """The same global step, counted from the start of another lineage's epoch."""
        return 0 if self.steps is None else self.global_step(old, step) - self.global_step(new, 0)

    def has_unsent(self, lineage: Lineage, step: int) -> bool:
        """Whether peers that stop at `step` have stepped since the lineage's next fragment landed. All agree on it."""
        if self.steps is None or lineage.epoch == lineage.rest_epoch:
            return step > 0
        return step > (self.launch_step(lineage.fragment) or 0) - self.steps + self.overlap

    def land(self, position: Position, advance: Advance) -> Position:
        landed = list(position.landed)
        landed[advance.fragment] = position.done
        return replace(
            position.following(advance),
            step=self.rebase(position.step, position.current, advance.child),
            landed=tuple(landed),
            counted=position.launched or position.counted,
            launched=None,
            closing=0,
            joining=False,
            doubtful=False,
            foreign=False,
        )
