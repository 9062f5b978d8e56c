"""What the peers of a framework agree on as they train: where the run ends, and learning rates that follow a metric.

Each is a few integers in a companion. A peer reads its own write at once, and the others read it when its round lands.
So a decision names the step from which it holds: one by which every peer has heard, or the present one for a lone peer.
Of several in one round, all peers get the same.

The run's length:

1. It is that of the peer whose state the others took.
2. A peer that resumes keeps it, unless its own has changed since its checkpoint. It then sets it, but doesn't shorten a
   run that others have trained on meanwhile.
3. Any other peer follows those who are training, and sets it if nobody is, or if the run is at its end.
4. A rollback doesn't change it.

An early stop binds the peers that trained together before it, and none that starts at its step or later.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.engine.stepper import Stepper
from p2pavg.optim.site.variable import Variable
from p2pavg.run.messages import Activity
from p2pavg.run.peers import Peer

logger = logging.getLogger(__name__)

ENDLESS = 2**62
MAX_GROUPS = 512  # of parameters, whose rates are shared


def _heard_by(stepper: Stepper) -> int:
    """The step by which a write of now has landed."""
    cadence = stepper.cadence
    ahead = cadence.overlap if cadence.streams else -stepper.position.step
    return stepper.global_step + (cadence.steps or 0) + ahead


def _holds_from(stepper: Stepper) -> int:
    """Only the first rank knows of other peers."""
    return _heard_by(stepper) if stepper.others.peers else stepper.global_step


def further_on(stepper: Stepper) -> list[Peer]:
    """The peers that are at a later step than this one."""
    others, step_at = stepper.others, stepper.cadence.global_step
    return [each for each in others.peers if step_at(each.lineage, others.step_of(each)) > stepper.global_step]


class End:
    """`asked` is the number of steps that this trainer would take by itself. Every rank makes the same calls."""

    def __init__(self, optimizer: DiLoCoOptimizer, asked: float) -> None:
        self._stepper, self._run_id = optimizer._stepper, optimizer.run_id
        self._asked = self._known = int(min(asked, ENDLESS))
        self._length = Variable(optimizer._model, "length", [self._asked, 0])  # the count makes every write travel
        self._stop = Variable(optimizer._model, "stop", [0])
        self._unheard_until = 0  # the step by which this peer's length has landed
        self._start = self._adoptions = self._rollbacks = 0
        self._has_had_company = False

    @property
    def length(self) -> float:
        return math.inf if self._known == ENDLESS else self._known

    @property
    def last_step(self) -> float:
        (stop,) = self._stop.read()
        return min(self.length, stop) if stop > self._start else self.length

    def save(self) -> dict[str, Any]:
        return {"asked": self._asked, "length": self._known, "is_unheard": bool(self._unheard_until)}

    def enter(self, saved: Mapping[str, Any] | None) -> None:
        """Once the peer has the run's state. `saved` is from its checkpoint, and empty if that has nothing of this."""
        stepper = self._stepper
        if (length := stepper.site.run(lambda: self._choose(saved))) is not None:
            self._set(length)
        elif not (stepper.position.current.samples or stepper.adoptions):
            self._length.write([self._asked, 1])  # a seed keeps only what has changed
        self._start, self._adoptions, self._rollbacks = stepper.global_step, stepper.adoptions, stepper.rollbacks
        self.follow()

    def _choose(self, saved: Mapping[str, Any] | None) -> int | None:
        """The length to set, if any."""
        stepper, asked, (length, _) = self._stepper, self._asked, self._length.read()
        step, is_live = stepper.global_step, any(each.activity is not Activity.IDLE for each in stepper.others.peers)
        if saved is None:
            is_new = not stepper.position.current.samples
            follows = step < length and (is_live or is_new or asked <= step)
            return None if follows or asked == length else asked
        if saved and saved["asked"] == asked:
            is_lost = saved["length"] != length and (stepper.rollbacks or not stepper.adoptions)
            return int(saved["length"]) if is_lost or saved["is_unheard"] else None
        if saved and saved["asked"] < asked <= step:  # it has been following a longer run, and its user asks for more
            return max(length, step + asked - int(saved["asked"]))
        return None if is_live and stepper.adoptions and asked < length else asked

    def _set(self, length: int) -> None:
        self._length.write([length, self._length.read()[1] + 1])
        self._unheard_until = _heard_by(self._stepper)

    def follow(self) -> None:
        """After each call that may have landed a round or taken another's state."""
        stepper = self._stepper
        step, went_back = stepper.global_step, stepper.rollbacks != self._rollbacks
        if stepper.adoptions != self._adoptions:
            if went_back or self._unheard_until:
                self._set(self._known)
            if went_back or not self._has_had_company or self._stop.read()[0] < step:
                self._start = step
        elif step >= self._unheard_until:
            self._unheard_until = 0
        self._adoptions, self._rollbacks = stepper.adoptions, stepper.rollbacks
        self._has_had_company |= bool(stepper.report and stepper.report.num_peers > 1)
        known, self._known = self._known, self._length.read()[0]
        if known != self._known and stepper.site.is_first_rank:
            logger.warning(
                "Run %r ends at step %s, so this trainer does too, and not at step %s. All peers have one end and one "
                "schedule. To choose it, give every peer the same max_steps",
                self._run_id,
                self.length,
                math.inf if known == ENDLESS else known,
            )

    def vote_to_stop(self) -> None:
        stepper = self._stepper
        if self._stop.read()[0] > self._start:
            return
        step = stepper.site.run(lambda: _holds_from(stepper)) or 0
        self._stop.write([step])
        self._start = min(self._start, step - 1)
        if stepper.global_step < step < self.length and stepper.site.is_first_rank:
            logger.warning("Run %r stops early at step %d, by which all its peers will have heard", self._run_id, step)


def _bits(rates: Sequence[float]) -> list[int]:
    padded = [*rates, *[math.nan] * (MAX_GROUPS - len(rates))][:MAX_GROUPS]
    return torch.tensor(padded, dtype=torch.float64, device="cpu").view(torch.int64).tolist()


class SharedRates:
    """A change that `schedulers` make to the rates is undone, and proposed. One at a time: others are dropped.

    When it holds, every peer's patience starts anew, so that one plateau gives one cut. What the trainer sets by
    itself, as for a warm-up, is let be. `every_change` is for where that depends on cuts that a joiner missed.
    """

    def __init__(self, optimizer: DiLoCoOptimizer, schedulers: Sequence[Any], *, every_change: bool = False) -> None:
        self._every_change = every_change
        self._optimizer, self._stepper, self._schedulers = optimizer, optimizer._stepper, schedulers
        self._applied, self._rollbacks = self._own(), 0
        self._counts: list[int] | None = None  # the schedulers' own, when it last settled
        self._taken: tuple[object, ...] | None = None  # what was due, when it last followed
        if len(self._applied) > MAX_GROUPS:
            raise ValueError(f"{type(schedulers[0]).__name__} works with at most {MAX_GROUPS} parameter groups")
        # A step, and the rates before and after it.
        self._plan = Variable(optimizer._model, "rates", [0, *_bits(self._applied) * 2])

    def _own(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _due(self) -> list[float]:
        """A group that was added since keeps its own."""
        numbers = self._plan.numbers
        before, after = numbers[1:].view(torch.float64).view(2, MAX_GROUPS)
        rates = before if self._stepper.global_step < numbers[0] else after
        own = self._own()
        return [mine if math.isnan(rate) else rate for mine, rate in zip(own, rates[: len(own)].tolist(), strict=False)]

    def enter(self) -> None:
        """Once the peer has the run's state. A checkpoint may have a cut that no round has carried."""
        if self._stepper.adoptions:
            self._counts = [each.last_epoch for each in self._schedulers]
            self.follow()
        else:
            self._applied = self._due()
            self.settle()

    def settle(self) -> None:
        """Every rank calls it, and the first one's scheduler counts."""
        counts, self._counts = self._counts, [each.last_epoch for each in self._schedulers]
        if counts == self._counts and not self._every_change:
            self._applied = self._own()
        if proposal := self._stepper.site.run(self._propose):
            step, rates = proposal
            self._plan.write([step, *_bits(self._applied), *_bits(rates)])
            if step == self._stepper.global_step:
                self._applied = rates
        self.follow()

    def _propose(self) -> tuple[int, list[float]] | None:
        own, is_pending = self._own(), self._stepper.global_step < self._plan.numbers[0]
        return None if is_pending or own[: len(self._applied)] == self._applied else (_holds_from(self._stepper), own)

    def follow(self) -> None:
        """After each call that may have moved the step."""
        due, went_back = self._due(), self._stepper.rollbacks != self._rollbacks
        taken, self._taken = self._taken, (due, self._stepper.rollbacks)
        rates = self._applied if taken == self._taken and not self._every_change else due
        for group, rate in zip(self._optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        applied, self._applied, self._rollbacks = self._applied, self._own(), self._stepper.rollbacks
        for each in self._schedulers:
            if went_back or self._applied[: len(applied)] != applied:
                _restart_patience(each)
            if went_back and hasattr(each, "best"):
                each.best = math.inf if each.mode == "min" else -math.inf
            if hasattr(each, "get_last_lr"):  # which loggers read, and GreedyLR resumes from
                each.get_last_lr()[:] = self._applied


def _restart_patience(scheduler: Any) -> None:
    anew = {"num_bad_epochs": 0, "num_good_epochs": 0, "cooldown_counter": getattr(scheduler, "cooldown", 0)}
    vars(scheduler).update({name: value for name, value in anew.items() if hasattr(scheduler, name)})
