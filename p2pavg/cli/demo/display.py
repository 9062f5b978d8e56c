"""What the demo shows: a line a round, and on a terminal a live table below them."""

from __future__ import annotations

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from p2pavg.cli.demo.messages import Averaged, CaughtUp, Ended, Event, Logged, Started
from p2pavg.cli.demo.plan import ALONE, PEERS, Plan
from p2pavg.cli.demo.standings import Row, Standings

# Of warnings for the author of a training loop. The demo has chosen its random weights and its short rounds.
ADVICE = ("initial parameters aren't the run's", "exchanging takes")


class Display:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._rounds_shown, self._last_logged = 0, ""

    def introduce(self) -> None:
        plan, corpus = self._plan, self._plan.corpus
        self.say(f"Text: {corpus.source}, {len(corpus.train):,} bytes and {len(corpus.held_out):,} held out")
        self.say(f"{PEERS} trainers, each on its own part: {plan.rounds} rounds of {plan.inner_steps} local steps")
        self.say("The model travels in 4-bit fragments while they compute, so until the end")
        self.say("a round's loss is that of one trainer's copy, which has steps of its own")
        self.say(f"Beside them one machine takes {plan.steps} steps alone, on all parts")

    def live(self, standings: Standings) -> Live:
        return Live(console=self._console, get_renderable=lambda: self._table(standings), transient=True)

    def update(self, name: str, event: Event) -> None:
        match event:
            case Started():
                self.say(f"Model: a transformer of {event.parameters:,} parameters. Native kernel: {event.kernel}")
                self.say(f"round  0/{self._plan.rounds}  held-out loss {event.held_out_loss:.3f}")
            case Averaged() if event.round > self._rounds_shown:
                self._rounds_shown = event.round
                self.say(
                    f"round {event.round:>2}/{self._plan.rounds}  held-out loss {event.held_out_loss:.3f}  "
                    f"{event.members} averaged, {event.computing:.0%} of the time computing"
                )
            case CaughtUp():
                self.say(f"{name} has downloaded round {event.round}: held-out loss {event.held_out_loss:.3f}", "cyan")
            case Logged() if any(words in event.line for words in ADVICE):
                pass
            case Logged() if event.line != self._last_logged:  # all trainers report the loss of one
                self._last_logged = event.line
                self.say(f"{name}: {event.line}", "yellow")
            case Ended(has_failed=True):
                self.say(f"{name} {event.how}", "red")

    def conclude(self, standings: Standings, seconds: float) -> None:
        self.say(f"\nEnded after {seconds:.0f} s.")
        for name, result in standings.results.items():
            self.say(f"  {name}  sha256 {result.digest[:32]}")
        if not standings.identical:
            return
        self.say(f"All {len(standings.results)} live replicas are bit-identical.", "green")
        if not (alone := standings.rows[ALONE].result):
            return
        self.say("\nHeld-out loss, in nats a byte, from the same first weights:")
        run = next(iter(standings.results.values()))
        for name, result in (("the run", run), (ALONE, alone)):
            self.say(f"  {name:<11}  {result.held_out_loss:.3f} after {result.steps} steps")
        gain = round(alone.held_out_loss, 3) - round(run.held_out_loss, 3)
        if gain > 0:
            self.say(f"The run beat one machine by {gain:.3f}.", "green")
        else:
            self.say("The run didn't beat one machine.", "yellow")

    def _table(self, standings: Standings) -> Table:
        table = Table("", "pid", "local steps", "", "loss", "round", "computing", box=None, header_style="dim")
        for each in [*standings.present, standings.rows[ALONE]]:
            table.add_row(each.name, str(each.pid), *self._cells(each))
        return table

    def _cells(self, row: Row) -> tuple[ProgressBar, str, str, str, str]:
        return (
            ProgressBar(self._plan.steps, row.steps, width=16),
            f"{row.steps}/{self._plan.steps}",
            "" if row.loss is None else f"{row.loss:.3f}",
            str(row.averaged.round) if row.averaged else "",
            f"{row.averaged.computing:.0%}" if row.averaged else "",
        )

    def say(self, line: str, style: str | None = None) -> None:
        self._console.print(line, style=style, soft_wrap=not self._console.is_terminal)
