"""What the demo knows of its trainers, and shows: a line a round, and on a terminal a live table below them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from p2pavg.cli.demo.messages import Averaged, CaughtUp, Event, Failed, Job, Logged, Started, Stepped, trainer_name


@dataclass
class TrainerRow:
    name: str
    pid: int
    stepped: Stepped | None = None
    averaged: Averaged | CaughtUp | None = None
    failure: str | None = None
    waiting: bool = False  # to be started later
    sacrificed: bool = False  # the demo killed it


class Standings:
    """The last word of each trainer, and whether the run was a success."""

    def __init__(self, pids: Sequence[int]) -> None:
        self.replicas = [TrainerRow(trainer_name(rank), pid) for rank, pid in enumerate(pids)]

    def record(self, rank: int, event: Event) -> None:
        replica = self.replicas[rank]
        match event:
            case Stepped():
                replica.stepped = event
            case Averaged() | CaughtUp():
                replica.averaged = event
            case Failed():
                replica.failure = replica.failure or event.reason

    @property
    def stillborn(self) -> bool:
        """The first round waits for every trainer, so it can't begin once one has gone."""
        return any(each.failure for each in self.replicas) and not any(each.averaged for each in self.replicas)

    @property
    def started(self) -> list[TrainerRow]:
        return [each for each in self.replicas if not each.waiting]

    @property
    def present(self) -> list[TrainerRow]:
        return [each for each in self.started if not (each.failure or each.sacrificed)]

    def have_reached(self, round_: int) -> bool:
        return all(each.averaged and each.averaged.round >= round_ for each in self.present)

    @property
    def survivors(self) -> list[Averaged | CaughtUp]:
        return [each.averaged for each in self.present if each.averaged]

    @property
    def identical(self) -> bool:
        return len({each.digest for each in self.survivors}) == 1

    def problem(self) -> str | None:
        problems = [f"{each.name} {each.failure}" for each in self.replicas if each.failure and not each.sacrificed]
        if self.survivors and not self.identical:
            problems.append("the replicas differ")
        return "; ".join(problems) or None


class Display:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._first: Started | None = None
        self._rounds_shown = 0

    def introduce(self) -> None:
        job, corpus = self._job, self._job.corpus
        self.say(f"Text: {corpus.source}, {len(corpus.train):,} bytes and {len(corpus.held_out):,} held out")
        self.say(f"{job.trainers} trainers, each on its own part: {job.rounds} rounds of {job.inner_steps} local steps")
        self.say("The model travels in 4-bit fragments while they compute")

    def live(self, standings: Standings) -> Live:
        return Live(console=self._console, get_renderable=lambda: self._table(standings), transient=True)

    def update(self, rank: int, event: Event) -> None:
        match event:
            case Started() if self._first is None:
                self._first = event
                self.say(f"Model: a transformer of {event.parameters:,} parameters. Native kernel: {event.kernel}")
            case Averaged() if event.round > self._rounds_shown:
                self._rounds_shown = event.round
                self.say(
                    f"round {event.round:>2}/{self._job.rounds}  held-out loss {event.held_out_loss:.3f}  "
                    f"{event.members} averaged, {event.computing:.0%} of the time computing"
                )
            case CaughtUp():
                self.say(
                    f"{trainer_name(rank)} has downloaded the state of round {event.round}: "
                    f"held-out loss {event.held_out_loss:.3f}",
                    "cyan",
                )
            case Logged():
                self.say(f"{trainer_name(rank)}: {event.line}", "yellow")
            case Failed():
                self.say(f"{trainer_name(rank)} {event.reason}", "red")

    def conclude(self, standings: Standings, seconds: float) -> None:
        if not (self._first and standings.survivors):
            return
        before, after = self._first.held_out_loss, standings.survivors[0].held_out_loss
        self.say(f"\nHeld-out loss: {before:.3f} -> {after:.3f} nats a byte, in {seconds:.0f} s")
        for each in standings.started:
            self.say(f"  {each.name}  {each.failure or (each.averaged and f'sha256 {each.averaged.digest}')}")
        if standings.identical:
            self.say(f"All {len(standings.survivors)} live replicas are bit-identical.", "green")

    def _table(self, standings: Standings) -> Table:
        table = Table("", "pid", "local steps", "", "loss", "round", "computing", box=None, header_style="dim")
        for each in standings.started:
            table.add_row(each.name, str(each.pid), *self._cells(each), style="red" if each.failure else None)
        return table

    def _cells(self, replica: TrainerRow) -> tuple[ProgressBar, str, str, str, str]:
        stepped, averaged, total = replica.stepped, replica.averaged, self._job.rounds * self._job.inner_steps
        return (
            ProgressBar(total, stepped.steps if stepped else 0, width=16),
            f"{stepped.steps if stepped else 0}/{total}",
            f"{stepped.loss:.3f}" if stepped else "",
            str(averaged.round) if averaged else "",
            f"{averaged.computing:.0%}" if isinstance(averaged, Averaged) else "",
        )

    def say(self, line: str, style: str | None = None) -> None:
        self._console.print(line, style=style, soft_wrap=True)
