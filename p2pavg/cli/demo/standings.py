"""The last word of each of the demo's processes, and whether the run was a success."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from p2pavg.cli.demo.messages import Averaged, Ended, Event, Finished, Listening, Stepped
from p2pavg.cli.demo.plan import ALONE, FIRST, SEED, SUCCESSORS


@dataclass
class Row:
    name: str
    pid: int
    is_started: bool = False
    steps: int = 0
    loss: float | None = None
    averaged: Averaged | None = None
    result: Finished | None = None
    end: Ended | None = None
    sacrificed: bool = False  # the demo killed it


class Standings:
    def __init__(self, pids: Mapping[str, int]) -> None:
        self.rows = {name: Row(name, pid) for name, pid in pids.items()}
        self.address = ""  # the seed's

    def start(self, names: Sequence[str]) -> None:
        for name in names:
            self.rows[name].is_started = True

    def record(self, name: str, event: Event) -> None:
        row = self.rows[name]
        match event:
            case Listening():
                self.address = event.address
            case Stepped():
                row.steps, row.loss = event.steps, event.loss
            case Averaged():
                row.averaged = event
            case Finished():
                row.result = event
            case Ended():
                row.end = row.end or event

    @property
    def present(self) -> list[Row]:
        """The run's live trainers."""
        return [each for each in self.rows.values() if each.is_started and not each.end and each.name != ALONE]

    @property
    def is_stuck(self) -> bool:
        """Trainers need the seed, and those that start together await each other for their first round."""
        crews = [[self.rows[name] for name in names if name in self.rows] for names in (FIRST, SUCCESSORS)]
        waiting = [each for crew in crews if not any(each.averaged for each in crew) for each in crew]
        return any(each.end for each in [self.rows[SEED], *waiting])

    def have_reached(self, round_: int) -> bool:
        return all(each.averaged and each.averaged.round >= round_ for each in self.present)

    @property
    def are_finished(self) -> bool:
        return all(each.result or each.end for each in [*self.present, self.rows[ALONE]])

    @property
    def results(self) -> dict[str, Finished]:
        return {each.name: each.result for each in self.present if each.result}

    @property
    def identical(self) -> bool:
        return len({each.digest for each in self.results.values()}) == 1

    def problem(self) -> str | None:
        problems = [
            f"{each.name} {each.end.how}"
            for each in self.rows.values()
            if each.end and (each.end.has_failed or each.name == SEED) and not each.sacrificed
        ]
        if self.results and not self.identical:
            problems.append("the replicas differ")
        return "; ".join(problems) or None
