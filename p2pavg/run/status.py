"""What an optimizer tells an observer of its trainer. Pure: it reads the events and the orders, and changes nothing.

The network thread outlives a hung trainer, so it can say for how long the trainer has been away, beside how long it
usually is. The observer judges that.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import printable
from p2pavg.run import events as e
from p2pavg.run.position import Position
from p2pavg.run.report import EpochReport
from p2pavg.run.run import Rules
from p2pavg.run.warnings import Conduct
from p2pavg.status.messages import MAX_AMOUNT, MAX_LISTED, Card, StepStatus, TrainerStatus

STEPS_KEPT = 16  # for the usual pace
ROUNDS_KEPT = 16
PAUSE_SECONDS = 5.0  # a longer step is remembered, since evaluations and checkpoints recur
PAUSE_MEMORY = 86400.0
SPEED_SECONDS = 5.0  # at least, of whole epochs, that a speed is measured over
OVERDUE = 2.0  # times their length, after which the unfinished epoch says more


class _Mark(NamedTuple):
    time: float
    samples: int


class _Pause(NamedTuple):
    ended: float
    seconds: float


class _Epoch(NamedTuple):
    """This peer's part in an epoch's rounds."""

    own: int = 0
    total: int = 0
    fault: str = ""  # why an update had no weight
    outweighs: bool = False
    twins: tuple[PeerID, ...] = ()


class Progress:
    def __init__(self, rules: Rules, own: PeerID, now: float) -> None:
        self._run_id, self._cadence, self._own = printable(rules.run_id), rules.cadence, own
        self._intent: e.Intent | None = None  # of the call that the trainer is in
        self._asking = self._finished = False
        self._error = ""
        self._free_since, self._stepped = now, -math.inf
        self._samples = 0
        self._gaps: deque[float] = deque(maxlen=STEPS_KEPT)
        self._pauses: deque[_Pause] = deque(maxlen=STEPS_KEPT)  # ever shorter, so the first is the longest
        self._marks: deque[_Mark] = deque(maxlen=2)
        self._rounds: deque[tuple[str, int, int]] = deque(maxlen=ROUNDS_KEPT)  # id, number and epoch
        self._open, self._last, self._dropped_epochs = _Epoch(), _Epoch(), 0
        self._conduct = Conduct(rules.cadence.fragments)
        self._report: EpochReport | None = None

    def on_event(self, event: e.Event, before: Position, now: float) -> None:
        match event:
            case e.Moved(position):
                self._on_position(before, position, now)
            case e.Asked(position, intent):
                self._on_position(before, position, now)
                self._intent, self._asking = intent, True
            case e.Interrupted() if self._intent:
                self._intent, self._asking, self._free_since = None, False, now
            case e.Committed():
                self._on_commit(event, now)

    def on_order(self, order: e.Order, now: float) -> None:
        self._asking, self._free_since = False, now
        if isinstance(order, e.Fail):
            self._intent, self._error = None, printable(str(order.error))
        elif isinstance(order, e.Adopt):
            self._open = _Epoch()
            self._mark(now)
        elif isinstance(order, e.Proceed):
            self._finished |= self._intent is e.Intent.FINISH
            self._intent, self._report = None, order.report

    def _on_position(self, old: Position, position: Position, now: float) -> None:
        if self._intent or not (old.lineage and position.lineage) or position.step <= old.step:
            return
        self._samples += max(position.done.samples - old.done.samples, 0)
        if self._marks and not self._finished:
            self._on_gap(now - self._free_since, now)
        else:
            self._marks.clear()
            self._marks.append(_Mark(now, self._samples))
        self._free_since = self._stepped = now
        self._finished, self._error = False, ""

    def _on_gap(self, seconds: float, now: float) -> None:
        self._gaps.append(seconds)
        if seconds >= PAUSE_SECONDS:
            while self._pauses and self._pauses[-1].seconds <= seconds:
                self._pauses.pop()
            self._pauses.append(_Pause(now, seconds))

    def _mark(self, now: float) -> None:
        if self._marks and now - self._marks[-1].time >= SPEED_SECONDS:
            self._marks.append(_Mark(now, self._samples))

    def _on_commit(self, event: e.Committed, now: float) -> None:
        weighing, child, own, so_far = event.weighing, event.advance.child, self._own, self._open
        self._rounds.append((event.report.round_id or "", child.rounds, child.epoch + bool(child.fragment)))
        if event.mean is not None or weighing.is_closing:  # it only attended, or there were no updates
            return
        self._conduct.add(weighing)
        counted, fault = weighing.counted.get(own), (weighing.spoiled | weighing.opposed).get(own, "")
        if not counted and not fault and weighing.counted:
            fault = "none of its steps counted, as when a GradScaler finds a NaN or an infinity in all its gradients"
        self._open = _Epoch(
            own=so_far.own + (counted.uncounted.samples if counted else 0),
            total=so_far.total + weighing.work.samples,
            fault=fault or so_far.fault,
            outweighs=bool(weighing.outweighed_by(own)),
            twins=tuple(each for each in weighing.twins_with(own) if each != own),
        )
        if child.fragment == 0:
            self._last, self._open = self._open, _Epoch()
            self._dropped_epochs = self._dropped_epochs + 1 if self._last.fault else 0
            self._mark(now)

    def _speed(self, now: float) -> float:
        """Over whole epochs, so that it includes their waits and doesn't swing with them."""
        if not self._marks:
            return 0.0
        start, end = self._marks[0], self._marks[-1]
        if now - end.time >= OVERDUE * (end.time - start.time):
            start, end = end, _Mark(now, self._samples)
        return min((end.samples - start.samples) / max(end.time - start.time, 1e-3), MAX_AMOUNT)

    @property
    def metrics(self) -> dict[str, float]:
        """The means of the last epoch that this peer took part in."""
        return dict(self._report.metrics) if self._report else {}

    @property
    def _epoch_seconds(self) -> float:
        """Of the last one, or 0."""
        report = self._report
        return report.compute_seconds + report.wait_seconds + report.exchange_seconds if report else 0.0

    @property
    def exposure(self) -> float | None:
        """The seconds of computing that a second of another's download can cost, judged by the last epoch.

        At worst it stalls the exchanges that it runs beside. Only part of that time would have gone to computing.
        """
        report, spent = self._report, self._epoch_seconds
        if not (report and spent):
            return None
        exchanging = min((report.exchange_seconds + report.hidden_seconds) / spent, 1.0)
        return exchanging * report.compute_seconds / spent

    def card(self, position: Position) -> Card:
        lineage = position.lineage
        return Card(self._run_id, position.epoch, lineage.samples if lineage else 0, self._finished)

    def renumber(self, steps: Iterable[StepStatus]) -> tuple[StepStatus, ...]:
        """Rounds get the run's numbers, which a resumed peer carries on, in place of matchmaking's."""
        numbers = {round_id[:16]: (number, epoch) for round_id, number, epoch in self._rounds}

        def numbered(step: StepStatus) -> StepStatus:
            number, epoch = numbers.get(step.round_id or "", (step.number, None))
            return replace(step, number=number, epoch=epoch)

        return tuple(map(numbered, steps))

    def describe(
        self, position: Position, now: float, metrics: Mapping[str, float], *, paused: bool, benched: bool
    ) -> TrainerStatus:
        card, last, report, spent = self.card(position), self._last, self._report, self._epoch_seconds
        return TrainerStatus(
            optimizer="Optimizer" if self._cadence.steps is None else "DiLoCoOptimizer",
            epoch=card.epoch,
            samples=card.samples,
            global_step=self._cadence.global_step(position.lineage, position.step),
            streams=self._cadence.streams,
            stepped_ago=now - self._stepped if self._marks else None,
            away=None if self._asking else now - self._free_since,
            usual_step=statistics.median(self._gaps) if self._gaps else 0.0,
            longest_pause=next((each.seconds for each in self._pauses if now - each.ended < PAUSE_MEMORY), 0.0),
            paused=paused,
            finished=self._finished,
            benched=benched and bool(self._marks) and not (self._finished or self._error),
            error=self._error,
            samples_per_second=self._speed(now),
            share=min(last.own / last.total, 1.0) if last.total else None,
            computing=report.compute_seconds / spent if report and spent else None,
            dropped_epochs=self._dropped_epochs,
            drop_reason=last.fault,
            clipped=self._conduct.describe(self._own),
            outweighs=last.outweighs,
            twins=tuple(map(str, last.twins[:MAX_LISTED])),
            metrics={printable(name): value if math.isfinite(value) else None for name, value in metrics.items()},
        )
