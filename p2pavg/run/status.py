"""What a trainer and a seed tell an observer of a run. Pure: it reads the events and the orders, and changes nothing.

The network thread outlives a hung trainer, so it can say for how long the trainer has been away, beside how long it
usually is. The observer judges that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import MAX_FINITE, printable
from p2pavg.run import events as e
from p2pavg.run.keeping.messages import Served
from p2pavg.run.ledger import OTHERS, Ledger
from p2pavg.run.lineage import MAX_COUNT
from p2pavg.run.orders import RunOrders
from p2pavg.run.position import Position
from p2pavg.run.record import Record
from p2pavg.run.report import EpochReport
from p2pavg.run.run import Rules
from p2pavg.run.step_times import Place, StepTimes
from p2pavg.run.warnings import Conduct
from p2pavg.status.messages import (
    MAX_AMOUNT,
    MAX_CREDITS,
    MAX_LISTED,
    MAX_METRIC_NAME,
    MAX_TIME,
    Card,
    Credit,
    Kept,
    Rollback,
    Snapshot,
    StepStatus,
    TrainerStatus,
)

ROUNDS_KEPT = 16
SNAPSHOT_METRICS = 4


class _Epoch(NamedTuple):
    """This peer's part in an epoch's rounds."""

    own: int = 0
    total: int = 0
    weights: tuple[float, ...] = ()  # how much of that each update kept
    agreement: float | None = None
    fault: str = ""  # why an update had no weight
    outweighs: bool = False
    twins: tuple[PeerID, ...] = ()


class Progress:
    def __init__(self, rules: Rules, own: PeerID, now: float) -> None:
        self._run_id, self._cadence, self._own = printable(rules.run_id), rules.cadence, own
        self._intent: e.Intent | None = None  # of the call that the trainer is in
        self._asking = self._finished = False
        self._error = ""
        self._free_since, self._own_samples = now, 0
        self._stepped: float | None = None
        self._times = StepTimes()
        self._rounds: deque[tuple[str, int, int]] = deque(maxlen=ROUNDS_KEPT)  # id, number and epoch
        self._open, self._last, self._dropped_epochs = _Epoch(), _Epoch(), 0
        self._conduct = Conduct(rules.cadence.fragments)
        self._report: EpochReport | None = None
        self._undone: EpochReport | None = None  # of a state that it has given up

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
                self._on_commit(event)

    def on_order(self, order: e.Order, now: float) -> None:
        self._asking, self._free_since = False, now
        if isinstance(order, e.Fail):
            self._intent, self._error = None, printable(str(order.error))
        elif isinstance(order, e.Adopt):
            self._open, self._undone = _Epoch(), self._report
        elif isinstance(order, e.Proceed):
            self._finished |= self._intent is e.Intent.FINISH
            self._intent, self._report = None, order.report

    def _on_position(self, old: Position, position: Position, now: float) -> None:
        if self._intent or not (old.lineage and position.lineage) or position.step <= old.step:
            return
        if self._stepped is None or self._finished:
            self._times.on_first_step(now)
        else:
            work = position.done - old.done
            self._times.on_steps(self._place(old), work.steps or 1, max(work.samples, 0), now - self._free_since, now)
        self._free_since = self._stepped = now
        self._finished, self._error = False, ""

    def _place(self, position: Position) -> Place:
        return Place(position.done.steps, self._cadence.global_step(position.lineage, position.step))

    def _on_commit(self, event: e.Committed) -> None:
        weighing, child, own, so_far = event.weighing, event.advance.child, self._own, self._open
        self._rounds.append((event.report.round_id or "", child.rounds, child.epoch + bool(child.fragment)))
        if event.mean is not None or weighing.is_closing:  # it only attended, or there were no updates
            return
        self._conduct.add(weighing)
        counted, fault = weighing.counted.get(own), (weighing.spoiled | weighing.opposed).get(own, "")
        if not counted and not fault and weighing.counted:
            fault = "none of its steps counted, as when a GradScaler finds a NaN or an infinity in all its gradients"
        samples = counted.uncounted.samples if counted else 0
        update = weighing.contributions[own].update
        signs = update.signs if update else None
        self._own_samples = min(self._own_samples + samples, MAX_COUNT)
        self._open = _Epoch(
            own=so_far.own + samples,
            total=so_far.total + weighing.work.samples,
            weights=(*so_far.weights, 0.0 if fault else weighing.factors.get(own, 1.0))[-self._cadence.fragments :],
            agreement=(signs.agreement or None) if signs and len(weighing.current) > 1 else None,
            fault=fault or so_far.fault,
            outweighs=bool(weighing.outweighed_by(own)),
            twins=tuple(each for each in weighing.twins_with(own) if each != own),
        )
        if child.fragment == 0:
            self._last, self._open = self._open, _Epoch()
            self._dropped_epochs = self._dropped_epochs + 1 if self._last.fault else 0

    @property
    def metrics(self) -> dict[str, float]:
        """The means of the last epoch that this peer took part in, if that led to its state."""
        return dict(self._report.metrics) if self._report and self._report is not self._undone else {}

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
        samples = position.lineage.samples if position.lineage else 0
        return Card(self._run_id, position.epoch, samples, self._own_samples, self._finished)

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
        times, slowed, place = self._times, self._times.slowed, self._place(position)
        return TrainerStatus(
            optimizer="Optimizer" if self._cadence.steps is None else "DiLoCoOptimizer",
            epoch=card.epoch,
            samples=card.samples,
            global_step=place.global_step,
            streams=self._cadence.streams,
            stepped_ago=None if self._stepped is None else now - self._stepped,
            away=None if self._asking else now - self._free_since,
            usual_step=times.pace,
            earlier_step=slowed.earlier_pace if slowed else None,
            slowed_ago=now - slowed.since if slowed else None,
            awaited_steps=0 if self._cadence.calls_in else self._cadence.steps or 0,
            longest_pause=times.due_pause(place),
            paused=paused,
            finished=self._finished,
            benched=benched and self._stepped is not None and not (self._finished or self._error),
            error=self._error,
            samples_per_second=min(times.speed(now), MAX_AMOUNT),
            share=min(last.own / last.total, 1.0) if last.total else None,
            computing=report.compute_seconds / spent if report and spent else None,
            agreement=last.agreement,
            weight=sum(last.weights) / len(last.weights) if last.weights else None,
            dropped_epochs=self._dropped_epochs,
            drop_reason=last.fault,
            clipped=self._conduct.describe(self._own),
            outweighs=last.outweighs,
            twins=tuple(map(str, last.twins[:MAX_LISTED])),
            metrics=_shown(metrics.items()),
            generation=position.lineage.generation if position.lineage else 0,
            own_samples=self._own_samples,
            ledger=_credits(position.ledger),
        )


def describe_kept(record: Record, orders: RunOrders, states: Sequence[Served], ledger: Ledger | None) -> Kept:
    """With the snapshots that can be asked for: each epoch's first, and the final one. A rollback's start is none."""
    best, final = record.finished or record.lineage, record.finished.head if record.finished else None
    rollbacks = [orders.rollbacks[era] for era in sorted(orders.rollbacks)]
    starts, firsts = {each.start.head for each in rollbacks}, dict[object, Served]()
    for each in (each for each in states if each.latest.birth == best.birth):
        if each.lineage.head == final or each.lineage.head not in starts:
            firsts.setdefault((each.lineage.era, each.lineage.epoch, each.lineage.head == final), each)
    snapshots = [
        Snapshot(
            epoch=each.lineage.epoch,
            samples=each.lineage.samples,
            generation=each.lineage.generation,
            saved=_time(each.saved),
            bytes=each.size,
            final=each.lineage.head == final,
            current=orders.leads_to(each.lineage, best.era),
            metrics=_shown(sorted(each.metrics.items(), key=lambda it: "loss" not in it[0])[:SNAPSHOT_METRICS]),
        )
        for each in list(firsts.values())[-MAX_LISTED:]
    ]
    returns = [
        Rollback(it.start.generation, it.target.epoch, it.target.generation, _time(it.saved)) for it in rollbacks
    ]
    return Kept(
        run_id=printable(record.run_id),
        epoch=best.epoch,
        samples=best.samples,
        generation=best.generation,
        finished=record.finished is not None,
        ledger=_credits(ledger) if ledger else (),
        snapshots=tuple(snapshots),
        rollbacks=tuple(returns[-MAX_LISTED:]),
    )


def _credits(ledger: Ledger) -> tuple[Credit, ...]:
    ranked = sorted(ledger.names, key=lambda each: (each[0] == OTHERS, -each[1]))
    rest = min(sum(samples for _, samples in ranked[MAX_CREDITS:]), MAX_COUNT)
    return tuple(Credit(name, samples) for name, samples in [*ranked[:MAX_CREDITS], (OTHERS, rest)] if samples)


def _shown(metrics: Iterable[tuple[str, float]]) -> dict[str, float | None]:
    """A seed repeats others' here, and one that is out of bounds would void its whole status."""
    return {printable(name)[:MAX_METRIC_NAME]: value if abs(value) <= MAX_FINITE else None for name, value in metrics}


def _time(of_day: float) -> float:
    return min(max(of_day, 0.0), MAX_TIME)
